"""Try a job on a few rows and estimate the whole of it, writing nothing."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from recaption.errors import InputError
from recaption.rewrite import Result
from recaption.rewrite.checks import Failure
from recaption.shards.errors import ShardError
from recaption.worker.plan import Plan
from recaption.worker.status import read_ledger, survey

logger = logging.getLogger("recaption")

SHARDS_COUNTED = 16


@dataclass(frozen=True)
class Preview:
    prompt: str
    rows: list[tuple[str, str, Result]]  # Where the row is, its source, and what became of it.
    rows_per_second: float
    pending: int
    pending_is_exact: bool


def preview(plan: Plan, count: int) -> Preview:
    sample = dict(islice(_usable_rows(plan), count))
    if not sample:
        raise InputError(f"no row has a usable caption in field {plan.goal.source_field!r}")
    prompt = plan.rewriter.render(next(iter(sample.values())))
    start = time.perf_counter()
    results = {result.key: result for result in plan.rewriter.rewrite(sample)}
    rate = len(set(sample.values())) / (time.perf_counter() - start)

    counted = plan.shards[:: -(-len(plan.shards) // SHARDS_COUNTED)]
    pending = survey(counted, plan.goal).tally.pending * len(plan.shards) // len(counted)
    rows = [(place, source, results[place]) for place, source in sample.items()]
    return Preview(prompt, rows, rate, pending, len(counted) == len(plan.shards))


def _usable_rows(plan: Plan) -> Iterator[tuple[str, str]]:
    """The first rows, done or not, so that two previews can be compared."""
    for shard in plan.shards:
        try:
            ledger, _ = read_ledger(shard, plan.goal)
            for key in ledger.document.rows:
                if not isinstance(plan.rewriter.recipe.read(source := ledger.task(key).source), Failure):
                    yield f"{shard.name} {key!r}", str(source)
        except ShardError as error:
            logger.error("%s: %s", shard.name, error)
