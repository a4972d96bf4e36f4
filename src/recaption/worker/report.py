"""Where a field stands, shard by shard, and the exit code that says so."""

import enum
from dataclasses import dataclass, field

from recaption.shards.records import Tally


class ExitCode(enum.IntEnum):
    DONE = 0
    FAULT = 1
    BAD_INPUT = 2
    FAILED = 3
    WORK_REMAINS = 75


@dataclass(frozen=True)
class ShardReport:
    name: str
    tally: Tally = field(default_factory=Tally)
    error: str | None = None
    broken: bool = False  # Its rows were counted in its backup, from which a run will restore it.


@dataclass
class Report:
    shards: list[ShardReport] = field(default_factory=list)
    unreached: int = 0  # Shards left uncounted by a stop, or because others held them.
    escaped: int = 0  # New captions that a spreadsheet would have taken for a formula.
    alarm: str | None = None  # Why the job gave up.

    @property
    def tally(self) -> Tally:
        return sum((shard.tally for shard in self.shards), Tally())

    @property
    def failed_shards(self) -> list[ShardReport]:
        return [shard for shard in self.shards if shard.error]

    @property
    def work_remains(self) -> bool:
        """Journalled rows are done, but whoever reads the shards next would miss them."""
        unfinished = (shard.tally.pending or shard.tally.journalled or shard.broken for shard in self.shards)
        return bool(self.unreached or any(unfinished))

    def exit_code(self, max_failed: float) -> ExitCode:
        if self.alarm:  # Running it again would only fail more rows.
            return ExitCode.FAILED
        if self.work_remains:
            return ExitCode.WORK_REMAINS
        tally = self.tally
        if self.failed_shards or (tally.failed and tally.failed / tally.rows > max_failed):
            return ExitCode.FAILED
        return ExitCode.DONE
