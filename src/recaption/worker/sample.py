"""The first rows of a data set, found as a job finds them, for trying things on. Writes nothing."""

import logging
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial

from recaption.errors import InputError
from recaption.rewrite import Recipe
from recaption.rewrite.checks import Failure
from recaption.shards.errors import ShardError
from recaption.shards.listing import Location
from recaption.shards.reading import or_backup, read_rows
from recaption.shards.records import Goal
from recaption.shards.shard import Shard
from recaption.worker.choices import choose_fields
from recaption.worker.fields import require_sources
from recaption.worker.options import Options

logger = logging.getLogger("recaption")

_UNUSED_FIELD = "recaption-sample"  # So that no earlier job's settings apply.

SampleRow = tuple[str, Mapping[str, object]]
"""Where a row is, and its sources."""


def first_different_rows(location: Location, options: Options, recipe: Recipe, count: int) -> list[SampleRow]:
    """Up to `count` usable rows. A repeated caption is left out, since a rewriter answers it from memory."""
    fields = choose_fields(location, replace(options, output_key=_UNUSED_FIELD), recipe)
    goal, found = Goal(_UNUSED_FIELD, fields.sources), dict[tuple[str, ...], SampleRow]()
    require_sources(fields.data.shards, goal, recipe, fields.data.others)

    def take(shard: Shard, from_backup: bool) -> None:
        with closing(read_rows(shard, goal, from_backup=from_backup)) as rows:
            for row in rows:
                if not isinstance(values := recipe.read(row.sources), Failure):
                    found.setdefault(tuple(values.values()), (f"{shard.name} {row.key!r}", row.sources))
                if len(found) == count:
                    return

    for shard in fields.data.shards:
        try:
            if len(found) < count:
                or_backup(shard, partial(take, shard))
        except ShardError as error:
            logger.error("%s: %s", shard.name, error)
    if not found:
        raise InputError(f"no row has a usable caption in field {', '.join(map(repr, goal.paths))}")
    return list(found.values())
