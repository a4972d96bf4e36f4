"""Undo runs on a field, and bring broken shards back from their backups."""

import logging
from dataclasses import dataclass
from pathlib import Path

from recaption.errors import InputError
from recaption.shards import disk
from recaption.shards.errors import LockedError, ShardError
from recaption.shards.history import History
from recaption.shards.listing import find_shards, first_of
from recaption.shards.records import Goal
from recaption.shards.shard import Shard, shards_with_state
from recaption.shards.writer import ShardLock, ShardWriter
from recaption.worker.report import ExitCode
from recaption.worker.stop import Stop

logger = logging.getLogger("recaption")


@dataclass
class Restored:
    history: History | None
    runs: range
    values: int = 0
    repaired: int = 0
    failed: int = 0
    remaining: int = 0

    @property
    def exit_code(self) -> ExitCode:
        return ExitCode.WORK_REMAINS if self.remaining else ExitCode.FAILED if self.failed else ExitCode.DONE


def restore(path: Path, output_key: str | None, run: int | None, *, dry_run: bool, stop: Stop) -> Restored:
    """Undo `run` and all after it. The default is the last run, even if undone: so repeating is harmless."""
    data = find_shards(path)
    history = _choose_field(History.of_all_fields(data.folder), output_key)
    restored = Restored(history, _choose_runs(history, run))
    goal = Goal(history.field, history.runs[-1].settings.source_field) if history else None
    written = shards_with_state(data.folder, history.field) if history else set()
    untreated = {name for name in written if disk.exists(data.folder / name)}
    shards = data.shards
    if path == data.folder:
        # A file that the listing leaves out can still have been rewritten, by name or through an index.
        shards = [Shard(path / name) for name in sorted(untreated | {shard.name for shard in shards})]
        if gone := sorted(written - untreated):
            logger.warning(
                "gone, and so not restored: %s (if renamed, rename its folder in %s too)",
                first_of(gone),
                shards[0].state.parent,
            )
    for index, shard in enumerate(shards):
        if stop.requested:
            restored.remaining += len(shards) - index
            return restored
        try:
            _restore_shard(shard, goal if shard.name in untreated else None, restored, dry_run)
            untreated.discard(shard.name)
        except LockedError as error:
            logger.warning("%s: %s; stop that, then restore again", shard.name, error)
            restored.remaining += 1
        except ShardError as error:
            logger.error("%s: %s", shard.name, error)
            restored.failed += 1
    if history and not untreated and not dry_run:
        history.mark_undone(restored.runs)  # The field's settings are again those of the run before.
    return restored


def _restore_shard(shard: Shard, goal: Goal | None, restored: Restored, dry_run: bool) -> None:
    if goal is None and not disk.exists(shard.backup.path):
        return
    snapshot = shard.read(or_backup=True)
    if dry_run:
        restored.values += shard.ledger(snapshot, goal).revert(restored.runs) if goal else 0
    elif goal:
        with ShardWriter(shard, goal) as writer:
            writer.open()
            restored.values += writer.revert(restored.runs)
    elif snapshot.from_backup:
        with ShardLock(shard) as lock:
            lock.read_and_repair()
    restored.repaired += snapshot.from_backup


def _choose_field(histories: list[History], output_key: str | None) -> History | None:
    names = ", ".join(repr(history.field) for history in histories)
    if output_key is None:
        if len(histories) > 1:
            raise InputError(f"several fields have been written: give --output_key one of {names}")
        return histories[0] if histories else None
    for history in histories:
        if history.field == output_key:
            return history
    raise InputError(f"no run has written the field {output_key!r}" + (f", only {names}" if names else ""))


def _choose_runs(history: History | None, first: int | None) -> range:
    last = len(history.runs) if history else 0
    if first is not None and not 1 <= first <= last:
        raise InputError(f"there is no run {first}: `recaption status` lists the runs")
    return range(first or last, last + 1)
