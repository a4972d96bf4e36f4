"""Locks that the kernel frees when their owner dies, and that hold between machines or are refused."""

import errno
import fcntl
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from recaption.shards import mounts
from recaption.shards.errors import LockedError, WriteError

TRUST_VARIABLE = "RECAPTION_TRUST_LOCKS"

_POLL_SECONDS = 0.2  # Hundreds of workers may be asking one file server.
_LOST = (errno.EIO, errno.ESTALE, errno.ESHUTDOWN)  # The last is Lustre's, after an eviction.
_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)
_WHOLE_FILE = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)  # Linux's `struct flock`.


def require_locks(path: Path) -> mounts.Mount:
    """Raise WriteError if a lock there would pass for one, and keep only this machine's processes out."""
    mount = mounts.mount_of(path)
    if os.environ.get(TRUST_VARIABLE) != "1" and (fault := mount.lock_fault):
        raise WriteError(
            f"{fault}: remount it, or write elsewhere with --save_dir, "
            f"or set {TRUST_VARIABLE}=1 if only one machine writes there"
        )
    return mount


def refresh(*folders: Path) -> None:
    """NFS remembers for up to a minute which names a folder has. Opening it makes the client ask again."""
    for folder in dict.fromkeys(folders):
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


class Lock:
    """Held once it is made. Raises LockedError if another has it after `wait_seconds`."""

    def __init__(self, path: Path, wait_seconds: float = 0) -> None:
        self._path, self._mount = path, require_locks(path.parent)
        self._descriptor, self._signature = -1, b""
        self._held = FileLock(path, fallback_to_soft=False, on_acquired=self._take)
        try:
            self._held.acquire(wait_seconds, _POLL_SECONDS)
        except (Timeout, BlockingIOError):
            raise LockedError(f"{self._owner() or 'another process'} holds {path}") from None
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                raise WriteError(
                    f"{self._mount.point} has no working locks ({error.strerror}): mount Lustre with flock, "
                    "or start NFS's lock service, or write elsewhere with --save_dir"
                ) from error
            raise WriteError(f"cannot lock {path}: {error.strerror or error}") from error
        self.refresh(path.parent)

    def refresh(self, *folders: Path) -> None:
        """See in these folders what the last owner did, from whichever machine."""
        if self._mount.is_shared:
            refresh(*folders)

    def confirm(self) -> None:
        """Raise LockedError if a file server has taken the lock away, as it does from a client that is away.

        Nothing tells the owner. But the next owner signs, and NFS 4 fails a write under a lost lock.
        """
        if not self._signature:
            return
        if (owner := self._owner()) and owner != os.fsdecode(self._signature).strip():
            raise LockedError(f"lost {self._path} to {owner}")
        try:
            if self._mount.is_shared:
                self._sign(self._signature)
        except OSError as error:
            if error.errno in _LOST:
                raise LockedError(f"lost {self._path} ({error.strerror})") from error

    def release(self) -> None:
        self._signature = b""
        with suppress(OSError):  # One that was lost cannot be unlocked.
            self._held.release()

    def _take(self, descriptor: int) -> None:
        self._descriptor = descriptor
        if self._mount.kind == "gpfs":  # There, flock stays on its node, and only record locks go further.
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _WHOLE_FILE)
        with suppress(OSError):  # On a full disk, the lock holds without it.
            self._sign(signature := os.fsencode(f"process {os.getpid()} on {socket.gethostname()}\n"))
            self._signature = signature

    def _sign(self, signature: bytes) -> None:
        os.ftruncate(self._descriptor, os.pwrite(self._descriptor, signature, 0))
        if self._mount.is_shared:
            os.fsync(self._descriptor)

    def _owner(self) -> str:
        with suppress(OSError):
            return os.fsdecode(self._path.read_bytes()).strip()
        return ""
