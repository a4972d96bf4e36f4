"""Every change that we make to the file system. Each is durable when it returns, or raises WriteError.

It also offers the ways of looking at files that `probe` has.
"""

import errno
import io
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, cast

from recaption.errors import RecaptionError
from recaption.shards.errors import ShardError, StaleWriteError, WriteError
from recaption.shards.locks import Lock
from recaption.shards.positioned import Positioned
from recaption.shards.probe import CHUNK
from recaption.shards.probe import OpenFile as OpenFile
from recaption.shards.probe import Stamp as Stamp
from recaption.shards.probe import afresh as afresh
from recaption.shards.probe import digest as digest
from recaption.shards.probe import exists as exists
from recaption.shards.probe import identity as identity
from recaption.shards.probe import is_unchanged as is_unchanged
from recaption.shards.probe import names_in as names_in
from recaption.shards.probe import open_if_there as open_if_there
from recaption.shards.probe import pour as pour
from recaption.shards.probe import read as read
from recaption.shards.probe import reading as reading
from recaption.shards.probe import unreadable as unreadable


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = StaleWriteError if error.errno == errno.ESTALE else WriteError
        raise kind(f"cannot write {path}: {error.strerror or error}") from error


def make_folder(path: Path) -> None:
    if path.is_dir():
        return
    make_folder(path.parent)
    with writing(path), suppress(FileExistsError):
        os.mkdir(path)  # noqa: PTH102
        _sync_folder(path.parent)


@contextmanager
def creating(
    path: Path, like: Path | None = None, *, no_wider_than: Path | None = None, sync_name: bool = True
) -> Iterator[BinaryIO]:
    """Write a new file, with the owner and permissions of `like`. Not atomic: see `replacing`."""
    remove(path)
    with writing(path):
        mode = 0o600 if like else _mode_within(no_wider_than) if no_wider_than else 0o666
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        raw = Positioned(descriptor, lambda to, data: os.write(to, data))
        try:
            yield cast(BinaryIO, file := io.BufferedRandom(raw, CHUNK))
            file.flush()
            if like:
                _copy_permissions(like, descriptor)
            os.fsync(descriptor)
        finally:
            raw.close()  # Drops what is buffered, after an error.
            os.close(descriptor)
        if sync_name:
            _sync_folder(path.parent)


@contextmanager
def replacing(
    path: Path, *, via: Path, like: Path | None = None, no_wider_than: Path | None = None
) -> Iterator[BinaryIO]:
    """Give `path` new content in one step, through the temporary file `via`."""
    try:  # Nothing depends on the temporary name, so that is never synced.
        with creating(via, like, no_wider_than=no_wider_than, sync_name=False) as file:
            yield file
        with writing(path):
            os.replace(via, path)  # noqa: PTH105
            _sync_folder(path.parent)
    except RecaptionError:
        with suppress(RecaptionError):
            remove(via)
        raise


def create(path: Path, data: bytes) -> None:
    with creating(path) as file:
        file.write(data)


def replace(path: Path, data: bytes, *, via: Path) -> None:
    with replacing(path, via=via) as file:
        file.write(data)


def copy(source: Path, target: Path, *, via: Path, like: Path | None = None) -> str:
    """Replace `target`, and return the digest of what was copied."""
    with replacing(target, via=via, like=like or source) as file:
        return pour(source, file)


def link(path: Path, target: Path) -> None:
    """Make a symbolic link, unless it is there."""
    if not exists(path):
        with writing(path):
            os.symlink(target.absolute(), path)  # noqa: PTH211
            _sync_folder(path.parent)
    elif os.path.realpath(path) != os.path.realpath(target):
        raise ShardError(f"{path} is in the way of a link to {target}: move it away")


def move(source: Path, target: Path, *, sync: bool = True) -> None:
    with writing(target):
        os.replace(source, target)  # noqa: PTH105
        for folder in dict.fromkeys((target.parent, source.parent)) if sync else ():
            _sync_folder(folder)


def remove(path: Path, *, sync: bool = True) -> None:
    """Remove a file, or a folder of files."""
    if not exists(path):
        return
    with writing(path):
        if stat.S_ISDIR(path.lstat().st_mode):
            for name in names_in(path):
                os.unlink(path / name)  # noqa: PTH108
            os.rmdir(path)  # noqa: PTH106
        else:
            os.unlink(path)  # noqa: PTH108
        if sync:
            _sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    with writing(folder):
        _sync_folder(folder)


def open_for_append(path: Path, like: Path) -> int:
    """Open or create a file that no one may read who may not read `like`."""
    with writing(path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, _mode_within(like))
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


def lock(path: Path, wait_seconds: float = 0) -> Lock:
    """Take a lock that the kernel frees when its owner dies, or raise LockedError."""
    make_folder(path.parent)
    return Lock(path, wait_seconds)


def _mode_within(model: Path) -> int:
    return model.stat().st_mode & 0o666 | 0o600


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


def is_folder(entry: os.DirEntry[str], follow_links: bool = True) -> bool:
    """A link that loops, or that we may not follow, is a file, which then fails alone."""
    try:
        return entry.is_dir(follow_symlinks=follow_links)
    except OSError:
        return False
