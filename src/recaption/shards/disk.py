"""Every change that we make to the file system. Each is durable when it returns, or raises WriteError."""

import errno
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from filelock import BaseFileLock, FileLock, Timeout

from recaption.shards.errors import LockedError, ShardError, WriteError


class Stamp(NamedTuple):
    """Tells whether a file has changed, without reading it. A rename keeps it."""

    size: int
    mtime_ns: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        with reading(path):
            status = path.stat()
        return cls(status.st_size, status.st_mtime_ns)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardError(f"cannot read {path}: {error.strerror or error}") from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error


def exists(path: Path) -> bool:
    """Unlike `Path.exists`, never takes an I/O error for absence: recovery depends on the answer."""
    with reading(path), suppress(FileNotFoundError, NotADirectoryError):
        path.lstat()
        return True
    return False


def read(path: Path) -> bytes | None:
    with reading(path), suppress(FileNotFoundError, NotADirectoryError):
        return path.read_bytes()
    return None


def make_folder(path: Path) -> None:
    if path.is_dir():
        return
    make_folder(path.parent)
    with writing(path), suppress(FileExistsError):
        os.mkdir(path)  # noqa: PTH102
        _sync_folder(path.parent)


def create(path: Path, data: bytes, like: Path | None = None) -> None:
    """Write a new file, with the owner and permissions of `like`. Not atomic: see `replace`."""
    with writing(path):
        _write_new(path, data, like)
        _sync_folder(path.parent)


def replace(path: Path, data: bytes, *, via: Path, like: Path | None = None) -> None:
    """Give `path` this content in one step, through the temporary file `via`."""
    try:
        with writing(path):  # Nothing depends on the temporary name, so that is never synced.
            _write_new(via, data, like)
            os.replace(via, path)  # noqa: PTH105
            _sync_folder(path.parent)
    except WriteError:
        with suppress(WriteError):
            remove(via)
        raise


def move(source: Path, target: Path) -> None:
    with writing(target):
        os.replace(source, target)  # noqa: PTH105
        for folder in dict.fromkeys((target.parent, source.parent)):
            _sync_folder(folder)


def remove(path: Path) -> None:
    if exists(path):
        with writing(path):
            os.unlink(path)  # noqa: PTH108
            _sync_folder(path.parent)


def open_for_append(path: Path, like: Path) -> int:
    """Open or create a file that no one may read who may not read `like`."""
    with writing(path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, like.stat().st_mode & 0o666 | 0o600)
        try:
            _sync_folder(path.parent)
        except BaseException:
            os.close(descriptor)
            raise
    return descriptor


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def lock(path: Path, wait_seconds: float = 0) -> BaseFileLock:
    """Take a lock that the kernel frees when its owner dies, or raise LockedError."""
    make_folder(path.parent)
    held = FileLock(path, timeout=wait_seconds, fallback_to_soft=False, on_acquired=_sign)
    try:
        held.acquire()
    except Timeout:
        holder = ""
        with suppress(OSError):
            holder = path.read_text(errors="replace").strip()
        raise LockedError(f"{holder or 'another process'} holds {path}") from None
    except OSError as error:
        raise WriteError(f"cannot lock {path}: {error.strerror or error}") from error
    return held


def _sign(lock_descriptor: int) -> None:
    """Tell those who wait whom they wait for. Only a hint, so it is not synced and may fail."""
    with suppress(OSError):
        name = os.fsencode(f"process {os.getpid()} on {socket.gethostname()}\n")
        os.ftruncate(lock_descriptor, os.pwrite(lock_descriptor, name, 0))


def _write_new(path: Path, data: bytes, like: Path | None) -> None:
    remove(path)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if like else 0o666)
    try:
        write_all(descriptor, data)
        if like:
            _copy_permissions(like, descriptor)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _copy_permissions(model: Path, descriptor: int) -> None:
    status = model.stat()
    # Anyone may keep a group that they are in, but only root can keep another's ownership.
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    if hasattr(os, "listxattr"):  # Access control lists are extended attributes.
        with suppress(OSError):
            for name in os.listxattr(model):
                with suppress(OSError):
                    os.setxattr(descriptor, name, os.getxattr(model, name))
    if os.fstat(descriptor).st_mode != status.st_mode:
        os.fchmod(descriptor, stat.S_IMODE(status.st_mode))


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot.
            raise
    finally:
        os.close(descriptor)
