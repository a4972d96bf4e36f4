"""Count rows without a lock and without writing, also while workers run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from recaption.shards import disk
from recaption.shards.disk import Stamp
from recaption.shards.document import is_text
from recaption.shards.errors import ShardError
from recaption.shards.history import History
from recaption.shards.ledger import Ledger
from recaption.shards.records import Goal, Record, Tally
from recaption.shards.shard import Shard
from recaption.worker.report import Report, ShardReport


@dataclass(frozen=True)
class FailedRow:
    shard: str
    key: str
    record: Record


def standing_goal(history: History) -> Goal:
    """The goal of the field's latest worker. For a field that we never wrote, any text is done."""
    if (settings := history.settings) is None:
        return Goal(history.field)
    return Goal(history.field, settings.source_field, settings.id, history.overwriting)


def survey(shards: Sequence[Shard], goal: Goal) -> Report:
    return Report([_count(shard, goal) for shard in shards])


def survey_untouched(shards: Sequence[Shard]) -> tuple[Report, Counter[str]]:
    """With no field to ask about, every row is pending. Also count the rows that have text in each field."""
    report, with_text = Report(), Counter[str]()
    for shard in shards:
        try:
            snapshot = shard.read(or_backup=True)
        except ShardError as error:
            report.shards.append(ShardReport(shard.name, error=str(error)))
            continue
        document = snapshot.document
        for key in document.rows:
            with_text.update(name for name, value in document.fields(key).items() if is_text(value))
        tally = Tally(pending=len(document.rows))
        report.shards.append(ShardReport(shard.name, tally, broken=snapshot.from_backup))
    return report, with_text


def failed_rows(shards: Sequence[Shard], goal: Goal, report: Report) -> Iterator[FailedRow]:
    for shard, counted in zip(shards, report.shards, strict=True):
        if counted.tally.failed:
            with suppress(ShardError):  # It broke a moment ago, and the next survey will say so.
                ledger, _ = read_ledger(shard, goal)
                yield from (FailedRow(shard.name, key, record) for key, record in ledger.failures())


def read_ledger(shard: Shard, goal: Goal) -> tuple[Ledger, bool]:
    """A shard's ledger, and whether it is that of its backup."""
    files = shard.files(goal.field)

    def commit_stage() -> object:
        return Stamp.of(shard.path), disk.exists(files.journal), disk.exists(files.next_manifest)

    for _ in range(3):  # A commit between our reads would pair files from before and after it.
        stage = commit_stage()
        snapshot = shard.read(or_backup=True)
        ledger = shard.ledger(snapshot, goal)
        if commit_stage() == stage:
            break
    return ledger, snapshot.from_backup


def _count(shard: Shard, goal: Goal) -> ShardReport:
    try:
        if tally := shard.stored_tally(goal):
            return ShardReport(shard.name, tally)
        ledger, from_backup = read_ledger(shard, goal)
    except ShardError as error:
        return ShardReport(shard.name, error=str(error))
    return ShardReport(shard.name, ledger.tally(), broken=from_backup)
