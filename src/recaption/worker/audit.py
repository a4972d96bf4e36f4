"""One field over a whole data set: why rows failed, which runs made them, and what the captions are like."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from recaption.rewrite.structured import texts_in
from recaption.shards.errors import ShardError, StaleReadError
from recaption.shards.history import History, Run
from recaption.shards.ledger import RowLedger
from recaption.shards.shard import Shard
from recaption.shards.snapshot import Snapshot
from recaption.worker.audit_check import Checker
from recaption.worker.audit_text import Duplicates, Lengths, Repeated
from recaption.worker.report import ExitCode, Report, ShardReport
from recaption.worker.status import FailedRow, count_shard

logger = logging.getLogger("recaption")

_INHERITED_RUN = 0
_MOST_REPEATED = 10


@dataclass
class ShardAudit:
    reasons: Counter[str] = field(default_factory=Counter)
    rejected: Counter[str] = field(default_factory=Counter)
    """Done rows that fail the checks, by reason."""
    by_run: Counter[int] = field(default_factory=Counter)
    """Rows that hold a caption, by the run that made it."""


class RunShare(NamedTuple):
    rows: int
    differences: str
    """From the field's present settings."""


@dataclass(frozen=True)
class FieldAudit:
    shards: dict[str, ShardAudit]
    total: ShardAudit
    runs: dict[int, RunShare]
    inherited: int
    is_mixed: bool
    words: dict[str, float] | None
    duplicates: int
    duplicates_are_exact: bool
    most_repeated: list[Repeated]
    checked_with: str | None

    def of_shard(self, name: str) -> ShardAudit:
        return self.shards.get(name) or ShardAudit()


class FieldStatus(NamedTuple):
    history: History
    report: Report
    audit: FieldAudit | None

    def exit_code(self, max_failed: float) -> ExitCode:
        """Stored text that fails the checks counts as failed."""
        tally, rejected = self.report.tally, self.audit.total.rejected.total() if self.audit else 0
        too_many = rejected and (tally.failed + rejected) / tally.rows > max_failed
        return max(self.report.exit_code(max_failed), ExitCode.FAILED if too_many else ExitCode.DONE)


class Auditor:
    """Reads every row, in memory that grows only with the number of shards."""

    def __init__(
        self, history: History, checker: Checker | None, on_failure: Callable[[FailedRow], None] | None
    ) -> None:
        self._history, self._goal, self._checker, self._on_failure = (
            history,
            history.goal,
            checker,
            on_failure,
        )
        self._extra = tuple(checker.sources.values()) if checker else ()
        self._lengths, self._duplicates = Lengths(), Duplicates()
        self._shards: dict[str, ShardAudit] = {}
        self.rows_read = 0

    def run(self, shards: Iterable[Shard]) -> tuple[Report, FieldAudit]:
        return Report([self._read(shard) for shard in shards]), self._summary()

    def _read(self, shard: Shard) -> ShardReport:
        audit, broken = ShardAudit(), False
        try:
            if not (snapshot := self._open_if_sound(shard)):
                # It may prove broken only at its end, and what the sketches have seen cannot be taken back.
                counted = count_shard(shard, self._goal)
                if counted.error:
                    return counted
                broken = counted.broken
                snapshot = Snapshot(shard, self._goal, extra=self._extra, from_backup=broken)
            with snapshot:
                for row in snapshot.rows():
                    self._add(row, shard, audit)
        except StaleReadError:
            logger.warning("%s was rewritten as we read it: it is counted, but not audited", shard.name)
            return count_shard(shard, self._goal)
        except ShardError as error:
            return ShardReport(shard.name, error=str(error))
        self._shards[shard.name] = audit
        return ShardReport(shard.name, snapshot.tally, broken=broken)

    def _open_if_sound(self, shard: Shard) -> Snapshot | None:
        with suppress(ShardError), ExitStack() as guard:
            snapshot = guard.enter_context(Snapshot(shard, self._goal, extra=self._extra))
            if snapshot.is_as_committed():
                guard.pop_all()
                return snapshot
        return None

    def _add(self, row: RowLedger, shard: Shard, audit: ShardAudit) -> None:
        self.rows_read += 1
        if row.fresh and not row.fresh.reason:  # Also a caption that --overwrite has yet to redo.
            audit.by_run[row.fresh.run] += 1
        if (record := row.record) is None:
            return
        if record.reason:
            audit.reasons[record.reason] += 1
            self._tell(FailedRow(shard.name, row.key, record))
            return
        text = _text_of(row.output)
        self._lengths.add(text)
        self._duplicates.add(text)
        if self._checker and (failure := self._checker.check(row)):
            audit.rejected[failure.reason] += 1
            why = record._replace(reason=failure.reason, detail=failure.detail, last_text=text)
            self._tell(FailedRow(shard.name, row.key, why, is_stored=True))

    def _tell(self, row: FailedRow) -> None:
        if self._on_failure:
            self._on_failure(row)

    def _summary(self) -> FieldAudit:
        total, duplicates = ShardAudit(), self._duplicates
        for audit in self._shards.values():
            for name, counter in vars(total).items():
                counter.update(getattr(audit, name))
        runs, inherited = self._history.runs, total.by_run[_INHERITED_RUN]
        settings = {run.settings.id for run in runs if total.by_run[run.number]}
        return FieldAudit(
            self._shards,
            total,
            {run.number: RunShare(total.by_run[run.number], self._differences(run)) for run in runs},
            inherited,
            len(settings) + bool(inherited) > 1,
            self._lengths.summary(),
            duplicates.rows,
            duplicates.exact,
            duplicates.most_repeated(_MOST_REPEATED),
            self._checker.recipe.name if self._checker else None,
        )

    def _differences(self, run: Run) -> str:
        present = self._history.settings
        return (
            run.settings.differences(present, run.model_name) if present and present != run.settings else ""
        )


def _text_of(output: object) -> str:
    if isinstance(output, str):
        return output.strip()
    with suppress(ValueError):  # It is nested too deeply to be a caption.
        return "\n".join(texts_in(output))
    return ""
