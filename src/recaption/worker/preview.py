"""Try a job on a few rows and estimate the whole of it, writing nothing."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice

from recaption.errors import InputError
from recaption.rewrite import Result
from recaption.rewrite.checks import Failure
from recaption.shards.errors import ShardError
from recaption.shards.reading import or_backup, read_rows
from recaption.worker.plan import Part, Plan
from recaption.worker.status import count_shard

logger = logging.getLogger("recaption")

SHARDS_COUNTED = 16

_Sample = list[tuple[str, dict[str, object]]]


@dataclass(frozen=True)
class Preview:
    prompt: str
    rows: list[tuple[str, dict[str, object], Result]]  # Where the row is, its sources, and what became of it.
    rows_per_second: float
    pending: int
    pending_is_exact: bool


def preview(plan: Plan, count: int) -> Preview:
    parts = [part for part in plan.parts if not part.is_empty]
    sample: _Sample = []
    for part in parts:
        try:
            if wanted := count - len(sample):
                sample += or_backup(part.shard, partial(_first_usable, plan, part, wanted))[0]
        except ShardError as error:
            logger.error("%s: %s", part.shard.name, error)
    if not sample:
        raise InputError(f"no row has a usable caption in field {', '.join(map(repr, plan.goal.paths))}")
    prompt = plan.rewriter.render(sample[0][1])
    start = time.perf_counter()
    results = {result.key: result for result in plan.rewriter.rewrite(sources for _, sources in sample)}
    rate = len({repr(sources) for _, sources in sample}) / (time.perf_counter() - start)

    counted = parts[:: -(-len(parts) // SHARDS_COUNTED)]
    pending = sum(count_shard(shard, plan.goal, span).tally.pending for shard, span in counted)
    rows = [(place, sources, results[index]) for index, (place, sources) in enumerate(sample)]
    return Preview(prompt, rows, rate, pending * len(parts) // len(counted), len(counted) == len(parts))


def _first_usable(plan: Plan, part: Part, count: int, from_backup: bool) -> _Sample:
    """The first rows, done or not, so that two previews can be compared."""
    with closing(read_rows(part.shard, plan.goal, part.span, from_backup=from_backup)) as rows:
        named = ((f"{part.shard.name} {row.key!r}", row.sources) for row in rows)
        usable = (each for each in named if not isinstance(plan.rewriter.recipe.read(each[1]), Failure))
        return list(islice(usable, count))
