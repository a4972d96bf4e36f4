"""A shard and its stored state, as anyone may read them: without a lock, and writing nothing."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from recaption.shards import disk, manifest, stored
from recaption.shards.backup import Backup
from recaption.shards.disk import Stamp
from recaption.shards.document import Document
from recaption.shards.errors import BrokenShardError, ShardError
from recaption.shards.history import History
from recaption.shards.json_document import JsonDocument
from recaption.shards.ledger import Ledger
from recaption.shards.log import read_log
from recaption.shards.records import Change, Entry, Goal, Tally

MAX_SHARD_BYTES = 2 << 30


@dataclass(frozen=True)
class Snapshot:
    """A shard's content at one moment."""

    data: bytes
    document: Document
    stamp: Stamp
    from_backup: bool = False


@dataclass(frozen=True)
class FieldFiles:
    manifest: Path
    next_manifest: Path
    journal: Path
    undo: Path
    staged_shard: Path

    def is_half_committed(self) -> bool:
        """Whether a commit got as far as replacing the shard, and no further. See `ShardWriter`."""
        return disk.exists(self.next_manifest) and not disk.exists(self.staged_shard)


@dataclass(frozen=True)
class Shard:
    path: Path
    expected_rows: int | None = None

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def target(self) -> Path:
        """The file itself, if `path` is a link."""
        with disk.reading(self.path):
            return Path(os.path.realpath(self.path)) if self.path.is_symlink() else self.path

    @cached_property
    def state(self) -> Path:
        return _state_folder(self.path)

    @property
    def target_state(self) -> Path:
        """For the lock, which every link to a file must share, and for files that are renamed onto it."""
        return _state_folder(self.target)

    @property
    def backup(self) -> Backup:
        return Backup(self.path, self.state)

    def files(self, field: str) -> FieldFiles:
        stem = stored.field_stem(field)
        return FieldFiles(
            manifest=self.state / f"{stem}.manifest",
            next_manifest=self.state / f"{stem}.next",
            journal=self.state / f"{stem}.journal",
            undo=self.state / f"{stem}.undo",
            staged_shard=self.target_state / f"{stem}.staged",
        )

    def stored_tally(self, goal: Goal) -> Tally | None:
        """The counts from the manifest alone, or None if the shard has to be read."""
        files = self.files(goal.field)
        if disk.exists(files.journal) or disk.exists(files.next_manifest):
            return None
        stamp, header = Stamp.of(self.path), manifest.read_header(files.manifest)
        if header is None or header.stamp != stamp or header.summary.source_field != goal.source_field:
            return None
        tally = header.summary.tally(goal)
        self._check_row_count(tally.rows)
        return tally

    def read(self, *, or_backup: bool = False) -> Snapshot:
        try:
            snapshot = _read(self.target)
        except BrokenShardError as broken:
            if not or_backup or not disk.exists(self.backup.path):
                raise
            try:
                snapshot = _read(self.backup.path, from_backup=True)
            except ShardError as error:
                raise ShardError(f"{broken}; its backup is no use either: {error}") from error
        self._check_row_count(len(snapshot.document.rows))
        return snapshot

    def ledger(self, snapshot: Snapshot, goal: Goal) -> Ledger:
        """The snapshot's rows as they stand, with the journal folded into its document."""
        files = self.files(goal.field)

        def read_undo() -> Iterator[Change]:
            with stored.decoding(files.undo):
                yield from map(Change.from_json, read_log(files.undo))

        if files.is_half_committed():
            return Ledger(snapshot.document, goal, manifest.read_records(files.next_manifest), read_undo)
        ledger = Ledger(snapshot.document, goal, manifest.read_records(files.manifest), read_undo)
        with stored.decoding(files.journal):
            entries = [Entry(**line) for line in read_log(files.journal)]
        runs = History(self.path.parent, goal.field).live_runs if entries else []
        source_fields = {(run.number, run.settings.id): run.settings.source_field for run in runs}
        for entry in entries:
            if (source_field := source_fields.get((entry.run, entry.settings))) is not None:
                ledger.apply(entry, source_field)
        return ledger

    def _check_row_count(self, rows: int) -> None:
        if self.expected_rows not in (None, rows):
            raise ShardError(f"it has {rows} rows, but the info file lists {self.expected_rows} samples")


def shards_with_state(folder: Path, field: str) -> set[str]:
    """The names of the shards on which this field has been worked, also of those that are gone."""
    stored_files = (folder / stored.STATE_FOLDER).glob(f"shards/*/{stored.field_stem(field)}.*")
    return {path.parent.name for path in stored_files}


def former_names(folder: Path, field: str) -> dict[Stamp, str]:
    """The shards that have a manifest but are gone, each by the stamp that a rename would have kept."""
    names = {}
    with disk.reading(folder), suppress(FileNotFoundError):
        states = (folder / stored.STATE_FOLDER / "shards").iterdir()
        for name in {path.name for path in states} - {path.name for path in folder.iterdir()}:
            with suppress(ShardError):
                if header := manifest.read_header(Shard(folder / name).files(field).manifest):
                    names[header.stamp] = name
    return names


def _state_folder(shard: Path) -> Path:
    return shard.parent / stored.STATE_FOLDER / "shards" / shard.name


def _read(path: Path, *, from_backup: bool = False) -> Snapshot:
    with disk.reading(path):
        status = path.stat()  # Before the read, so that a write during it shows as a change.
        if not stat.S_ISREG(status.st_mode):
            raise ShardError("not a regular file")
        if status.st_size > MAX_SHARD_BYTES:
            raise ShardError(f"larger than {MAX_SHARD_BYTES >> 30} GiB: split it")
        data = path.read_bytes()
    return Snapshot(data, JsonDocument(data), Stamp(status.st_size, status.st_mtime_ns), from_backup)
