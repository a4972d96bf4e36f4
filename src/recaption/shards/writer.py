"""The owner of a shard: the only code that changes one.

A commit changes four files as if they were one. In this order, each step synced:

1. append the values about to be replaced to the undo file;
2. write the new shard under a staged name;
3. write the next manifest;
4. rename the staged shard into place: this is the moment of commit;
5. remove the journal;
6. rename the next manifest into place.

After a kill, a next manifest beside a staged shard means that step 4 was not reached, and both are dropped.
One without means that it was, and steps 5 and 6 are made up. That holds whatever others have since done to
the shard. Undo lines of a dropped commit are harmless: no manifest has their record.
"""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Self, TypeVar

from recaption.errors import RecaptionError
from recaption.shards import disk, manifest
from recaption.shards.disk import Stamp
from recaption.shards.errors import BrokenShardError, LockedError, ShardError, WriteError
from recaption.shards.ledger import Ledger
from recaption.shards.log import AppendLog
from recaption.shards.records import Entry, Goal, Tally
from recaption.shards.shard import Shard, Snapshot

logger = logging.getLogger("recaption")

_COMMIT_TRIES = 5
T = TypeVar("T")


class ShardLock:
    """Ownership of a shard, whatever the field. Raises LockedError instead of waiting."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        Stamp.of(shard.path)  # A shard that is not there gets no state folder.
        disk.make_folder(shard.state)
        try:
            self._lock = disk.lock(shard.target_state / "lock")
        except WriteError as error:
            if shard.target == shard.path:
                raise
            raise ShardError(str(error)) from error  # Other links may lead to folders that can be written.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._lock.release()

    def read_and_repair(self) -> Snapshot:
        """Read the shard, after bringing it back from its backup if it is broken."""
        shard = self.shard
        for folder in (shard.state, shard.target_state):
            disk.remove(folder / "tmp")
        stamp = Stamp.of(shard.target)
        snapshot = shard.read(or_backup=True)
        if not snapshot.from_backup:
            return snapshot
        broken = disk.read(shard.target) or b""
        kept = shard.backup.keep_broken_shard(broken)
        if not _is_unchanged(shard.target, broken, stamp):  # Then it is only half-written.
            raise LockedError("another program is writing it")
        disk.replace(shard.target, snapshot.data, via=shard.target_state / "tmp", like=shard.target)
        logger.warning("%s was broken: restored it from its backup, and kept it as %s", shard.name, kept)
        return shard.read()


class ShardWriter(ShardLock):
    """Journals one field's results, and commits them."""

    def __init__(self, shard: Shard, goal: Goal) -> None:
        super().__init__(shard)
        self._goal = goal
        self._files = shard.files(goal.field)
        self._journal: AppendLog | None = None

    def open(self) -> Snapshot:
        """Clear up after a killed worker, ours or QServe's, and read the shard."""
        self._settle()
        snapshot = self.read_and_repair()
        self.shard.backup.set_aside_if_foreign()
        return snapshot

    def record(self, entry: Entry) -> None:
        self._journal = self._journal or AppendLog(self._files.journal, like=self.shard.target)
        self._journal.append([entry._asdict()])

    def sync(self) -> None:
        journal, self._journal = self._journal, None
        if journal:
            journal.close()

    def commit(self, *, keep_backup: bool) -> Tally:
        """Fold the journal into the shard. If that finishes it, its backup has served."""
        tally = self._transact(lambda ledger: ledger.summary().tally(self._goal))
        if not tally.pending:
            self._release_backup(keep_backup)
        return tally

    def revert(self, runs: range) -> int:
        """Undo these runs, and count the values that change."""
        changed = self._transact(lambda ledger: ledger.revert(runs))
        self._release_backup(keep=False)
        return changed

    def close(self) -> None:
        try:
            with suppress(WriteError):  # Only after another error, which is the one to report.
                self.sync()
        finally:
            super().close()

    def _transact(self, edit: Callable[[Ledger], T]) -> T:
        self.sync()
        for _ in range(_COMMIT_TRIES):
            try:
                snapshot = self.shard.read()  # Afresh, so that other programs' changes survive.
            except BrokenShardError as error:
                raise LockedError(f"another program is writing it, or has broken it ({error})") from error
            ledger = self.shard.ledger(snapshot, self._goal)
            outcome = edit(ledger)
            try:
                committed = self._try_commit(snapshot, ledger)
            except RecaptionError:
                with suppress(RecaptionError):
                    self._settle()  # Gives a full disk its space back.
                raise
            self._settle()
            if committed:
                return outcome
        raise LockedError("another program keeps changing it")

    def _try_commit(self, snapshot: Snapshot, ledger: Ledger) -> bool:
        files, target = self._files, self.shard.target
        if ledger.changes:
            with closing(AppendLog(files.undo, like=target)) as undo:
                undo.append(change._asdict() for change in ledger.changes)
        data = ledger.document.encode()
        if changed := data != snapshot.data:
            disk.create(files.staged_shard, data, like=target)
        stamp = Stamp.of(files.staged_shard) if changed else snapshot.stamp
        next_manifest = manifest.encode(stamp, ledger.summary(), ledger.records)
        disk.replace(files.next_manifest, next_manifest, via=self.shard.state / "tmp")
        if changed:
            if not _is_unchanged(target, snapshot.data, snapshot.stamp):
                return False
            disk.move(files.staged_shard, target)
        return True

    def _settle(self) -> None:
        """Finish the last commit if it replaced the shard, or else drop it."""
        files = self._files
        if files.is_half_committed():
            disk.remove(files.journal)
            disk.move(files.next_manifest, files.manifest)
        else:
            disk.remove(files.next_manifest)  # First, or it would look committed.
            disk.remove(files.staged_shard)

    def _release_backup(self, keep: bool) -> None:
        if not self.shard.backup.is_at_rest():
            self.shard.read()  # The backup stays unless the shard reads back.
            self.shard.backup.release(keep=keep)


def _is_unchanged(path: Path, data: bytes, stamp: Stamp) -> bool:
    """The content, since some file systems keep whole seconds. Then the stamp, for a write meanwhile."""
    return disk.read(path) == data and Stamp.of(path) == stamp
