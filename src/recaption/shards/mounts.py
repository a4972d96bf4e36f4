"""What the mount table says of a file system: whether other machines share it, and see our locks."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath

BEEGFS_CLIENTS = Path("/proc/fs/beegfs")

_NFS = ("nolock", "local_lock=all", "local_lock=flock")
_LOCAL_LOCK_OPTIONS = {
    "nfs": _NFS,
    "nfs4": _NFS,
    "lustre": ("localflock",),
    "cifs": ("nobrl",),
    "smb3": ("nobrl",),
    "gfs2": ("localflocks",),
    "ocfs2": ("localflocks",),
}
_SHARED = (*_LOCAL_LOCK_OPTIONS, "beegfs", "ceph", "gpfs", "wekafs")
# The kernel keeps a FUSE file system's locks to itself unless the daemon takes them, which no table shows.
_FUSE_THAT_LOCKS = ("fuse.juicefs",)
_FUSE_OF_ONE_MACHINE = ("fuse.fuse-overlayfs", "fuse.grpcfuse", "fuse.osxfs")


@dataclass(frozen=True)
class Mount:
    point: str = "/"
    kind: str = ""
    options: tuple[str, ...] = ()

    @property
    def is_shared(self) -> bool:
        return self.kind in _SHARED or self._is_remote_fuse

    @property
    def lock_fault(self) -> str | None:
        """Why a lock here may not keep other machines out."""
        for option in _LOCAL_LOCK_OPTIONS.get(self.kind, ()):
            if option in self.options:
                return f"{self._name} is mounted with {option}, so other machines do not see its locks"
        if self.kind.startswith("nfs") and "nocto" in self.options:
            return f"{self._name} is mounted with nocto, so a lock's owner may read stale files"
        if self.kind == "beegfs" and not _beegfs_locks_are_global():
            return f"{self._name} lacks tuneUseGlobalFileLocks, so other machines do not see its locks"
        if self._is_remote_fuse and self.kind not in _FUSE_THAT_LOCKS:
            return f"{self._name} is a FUSE file system, whose locks other machines may not see"
        return None

    @property
    def _name(self) -> str:
        return f"{self.point} ({self.kind})"

    @property
    def _is_remote_fuse(self) -> bool:
        return self.kind.partition(".")[0] == "fuse" and self.kind not in _FUSE_OF_ONE_MACHINE


_by_device: dict[int, Mount] = {}


def mount_of(path: Path) -> Mount:
    """Of the path, or of the nearest folder above it that is there."""
    for place in (path, *path.absolute().parents):
        with suppress(OSError):
            if (device := place.stat().st_dev) not in _by_device:
                _by_device[device] = innermost(_table(), os.path.realpath(place))
            return _by_device[device]
    return Mount()


def innermost(table: Iterable[Mount], path: str) -> Mount:
    """Of two mounts on one point, the later hides the earlier, as NFS hides its automounter."""
    above = [mount for mount in table if PurePath(path).is_relative_to(mount.point)]
    return max(reversed(above), key=lambda mount: len(mount.point), default=Mount())


def _table() -> list[Mount]:
    import psutil

    mounted = psutil.disk_partitions(all=True)
    return [Mount(each.mountpoint, each.fstype, tuple(each.opts.split(","))) for each in mounted]


def _beegfs_locks_are_global() -> bool:
    """It is a setting of the client, not a mount option, and is off by default."""
    with suppress(OSError):
        configs = [path.read_text().splitlines() for path in BEEGFS_CLIENTS.glob("*/config")]
        return bool(configs) and all("tuneUseGlobalFileLocks = 1" in lines for lines in configs)
    return False
