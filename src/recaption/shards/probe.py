"""Looking at files. A failure is a ShardError, never taken for absence: recovery depends on that."""

import errno
import hashlib
import io
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, Self, TypeVar, cast

from recaption.shards.errors import ShardError, StaleReadError
from recaption.shards.positioned import Positioned
from recaption.shards.stored import DIGEST_DIGITS

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CHUNK = 1 << 18

_ABSENT = (FileNotFoundError, NotADirectoryError)
_STALE_TRIES = 3
T = TypeVar("T")


class Stamp(NamedTuple):
    """Tells whether a file has changed, without reading it. A rename keeps it."""

    size: int
    mtime_ns: int
    rest: str = ""  # Stands for the other files of a shard that has several.

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        with reading(path):
            status = path.stat()
        return cls(status.st_size, status.st_mtime_ns)


class OpenFile:
    """A regular file, for any number of readers at once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with reading(path):
            if not stat.S_ISREG(path.stat().st_mode):  # Opening a pipe would wait for ever.
                raise ShardError("not a regular file")
            self._descriptor = os.open(path, os.O_RDONLY)
            status = os.fstat(self._descriptor)
        self.stamp = Stamp(status.st_size, status.st_mtime_ns)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reader(self) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(_Reader(self._descriptor, self._path)))

    def digest(self, copy_to: BinaryIO | None = None) -> str:
        sha, reader = hashlib.sha256(), self.reader()
        while chunk := reader.read(CHUNK):
            sha.update(chunk)
            if copy_to:
                copy_to.write(chunk)
        return sha.hexdigest()[:DIGEST_DIGITS]

    def close(self) -> None:
        os.close(self._descriptor)


class _Reader(Positioned):
    """Names its file in an error, which could else be taken for one of the file being written."""

    def __init__(self, descriptor: int, path: Path) -> None:
        super().__init__(descriptor)
        self._path = path

    def readinto(self, buffer: "WriteableBuffer") -> int:
        with reading(self._path):
            return super().readinto(buffer)


def unreadable(path: Path, error: OSError) -> ShardError:
    kind = StaleReadError if error.errno == errno.ESTALE else ShardError
    return kind(f"cannot read {path}: {error.strerror or error}")


class reading:
    """A class, since a generator would cost more than the system call that it guards."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            raise unreadable(self._path, error) from error


def afresh(read: Callable[[], T]) -> T:
    """Call `read`, and again if another machine replaced a file under it."""
    for _ in range(_STALE_TRIES - 1):
        with suppress(StaleReadError):
            return read()
    return read()


def identity(path: Path) -> tuple[int, int, int] | None:
    """Changes when a file is written, replaced, made or removed."""
    with reading(path), suppress(*_ABSENT):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def exists(path: Path) -> bool:
    with reading(path), suppress(*_ABSENT):
        path.lstat()
        return True
    return False


def names_in(folder: Path) -> list[str]:
    with reading(folder), suppress(*_ABSENT):
        return sorted(os.listdir(folder))  # noqa: PTH208
    return []


def read(path: Path) -> bytes | None:
    def once() -> bytes | None:
        with reading(path), suppress(*_ABSENT):
            return path.read_bytes()
        return None

    return afresh(once)


def open_if_there(path: Path) -> BinaryIO | None:
    with reading(path), suppress(*_ABSENT):
        return path.open("rb")
    return None


def digest(path: Path) -> str:
    return pour(path, None)


def pour(path: Path, out: BinaryIO | None) -> str:
    """Write a file's content to `out`, and return its digest."""
    with OpenFile(path) as file:
        return file.digest(out)


def is_unchanged(path: Path, old_digest: str, stamp: Stamp) -> bool:
    """The content, since some file systems keep whole seconds. Then the stamp, for a write meanwhile."""
    return exists(path) and digest(path) == old_digest and Stamp.of(path) == stamp
