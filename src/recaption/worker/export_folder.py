"""The folder that an export fills: which tars in it are ours and up to date, and their wids index.

A tar's marker is written before the tar takes its name, and vouches only for a file with the marker's stamp.
The index goes before any tar changes. So a kill at any point leaves nothing that vouches for a wrong file.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from recaption.errors import InputError
from recaption.shards import disk, stored
from recaption.shards.disk import Stamp
from recaption.shards.errors import WriteError

INDEX_NAME = "wids-meta.json"
_INDEX_HEAD = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "written_by": "recaption export"}
_INDEX_WAIT_SECONDS = 600


@dataclass(frozen=True)
class Marker:
    options: dict[str, str]
    inputs: list[str]
    """The input tar, then each file that its captions depend on."""
    stamps: list[list[int] | None]
    """Those files' sizes and times, or None for one that did not exist."""
    captions: str
    """A digest: a change to another field of the shard does not cost a copy of the media."""
    counts: dict[str, int]
    output: list[int]
    former_output: list[int] | None = None
    """The stamp of the export that this one replaces, which is still there after a kill."""


def stamps_of(paths: Iterable[Path]) -> list[list[int] | None]:
    return [list(Stamp.of(path)) if disk.exists(path) else None for path in paths]


class ExportFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = path / INDEX_NAME
        self._state = path / stored.STATE_FOLDER / "exports"

    def marker(self, name: str) -> Marker | None:
        path = self._state / name / "marker.json"
        if (data := disk.read(path)) is None:
            return None
        with stored.decoding(path):
            return Marker(**stored.decode(data, path))

    def intact_marker(self, name: str) -> Marker | None:
        """The marker, if the tar is just as it was written."""
        marker = self.marker(name)
        return marker if marker and marker.output == self._stamp(name) else None

    def marked_names(self) -> list[str]:
        with disk.reading(self._state):
            return sorted(path.name for path in self._state.iterdir())

    def require_room_for(self, tar: Path) -> None:
        """Raise InputError if exporting `tar` would replace anything but an earlier export of it."""
        target = self.path / tar.name
        if (stamp := self._stamp(tar.name)) is None:
            return
        marker = self.marker(tar.name)
        if not marker or target.is_symlink() or stamp not in (marker.output, marker.former_output):
            raise InputError(f"{target} is not as export left it, or not ours: move it, or change --save_dir")
        with suppress(OSError):  # The data set may have moved since.
            if not tar.samefile(marker.inputs[0]):
                raise InputError(f"{target} was exported from {marker.inputs[0]}: change --save_dir")

    def require_own_index(self) -> None:
        with disk.reading(self.index), suppress(FileNotFoundError), self.index.open("rb") as file:
            if json.dumps(_INDEX_HEAD["written_by"]).encode() not in file.read(256):
                raise InputError(f"{self.index} was not written by export: move it, or change --save_dir")

    @contextmanager
    def owning(self, name: str) -> Iterator[None]:
        """Be the only writer of one tar, or raise LockedError."""
        with _holding(self._state / name / "lock"):
            disk.remove(self._partial(name))  # Left by a kill.
            try:
                yield
            finally:
                with suppress(WriteError):
                    disk.remove(self._partial(name))

    @contextmanager
    def writing_partial(self, tar: Path) -> Iterator[Callable[[bytes], object]]:
        """The export of `tar` under a temporary name. No one may read it who may not read `tar`."""
        with disk.reading(tar):
            mode = tar.stat().st_mode & 0o666 | 0o600
        with disk.writing(self.path / tar.name):
            descriptor = os.open(self._partial(tar.name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            with closing(os.fdopen(descriptor, "wb", buffering=1 << 20)) as file:
                yield file.write
                file.flush()
                os.fsync(descriptor)

    def publish(self, name: str, marker: Marker) -> None:
        """Give the partial tar its final name."""
        partial, former = self._partial(name), self._stamp(name)
        stamp = Stamp.of(partial)
        if list(stamp) == former:  # On a coarse clock, the marker could not tell the two apart.
            with disk.writing(partial):
                os.utime(partial, ns=(stamp.mtime_ns + 2 * 10**9,) * 2)
        with self.holding_index():
            disk.remove(self.index)
            self.mark(name, replace(marker, output=list(Stamp.of(partial)), former_output=former))
            disk.move(partial, self.path / name)

    def mark(self, name: str, marker: Marker) -> None:
        folder = self._state / name
        disk.replace(folder / "marker.json", stored.encode(asdict(marker)), via=folder / "marker.partial")

    @contextmanager
    def holding_index(self) -> Iterator[None]:
        """While this lasts, no worker replaces a tar or the index."""
        with _holding(self._state.with_name("exports.lock"), _INDEX_WAIT_SECONDS):
            yield

    def write_index(self, tars: Sequence[tuple[str, Marker]]) -> None:
        shardlist: list[dict[str, Any]] = [
            {"url": name, "nsamples": marker.counts["samples"], "filesize": marker.output[0]}
            for name, marker in tars
        ]
        data = json.dumps(_INDEX_HEAD | {"shardlist": shardlist}, indent=2).encode() + b"\n"
        if disk.read(self.index) != data:
            disk.replace(self.index, data, via=self._state.with_name("exports.partial"))

    def _partial(self, name: str) -> Path:
        return self._state / name / "partial"

    def _stamp(self, name: str) -> list[int] | None:
        with disk.reading(self.path / name), suppress(FileNotFoundError):
            status = (self.path / name).lstat()
            return [status.st_size, status.st_mtime_ns]
        return None


@contextmanager
def _holding(path: Path, wait_seconds: float = 0) -> Iterator[None]:
    lock = disk.lock(path, wait_seconds)
    try:
        yield
    finally:
        lock.release()


def require_apart(save_dir: Path, input_folders: Iterable[Path]) -> None:
    """Raise InputError if `save_dir` holds any of the input, also by way of a symbolic link."""
    try:
        if not save_dir.exists():
            return
        if not save_dir.is_dir():
            raise InputError(f"--save_dir {save_dir} is not a folder")
        for folder in input_folders:
            if folder.samefile(save_dir):
                raise InputError(f"--save_dir {save_dir} holds the input, which export never writes over")
            with os.scandir(folder) as entries:
                links = [Path(entry.path) for entry in entries if entry.is_symlink()]
            for link in links:
                if link.is_file() and link.resolve().parent.samefile(save_dir):
                    raise InputError(
                        f"the input {link} is a link into --save_dir, which must be apart from it"
                    )
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
