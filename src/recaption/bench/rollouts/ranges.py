"""PaddleNLP's `status.txt`: a set of batch indices, written like `0-4,7,9-10`."""

import re
from collections.abc import Collection
from itertools import groupby

MOST_BATCHES = 10_000_000
_ITEM = re.compile(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?")


def parse_ranges(text: str) -> set[int]:
    """The items may come in any order, and overlap. Raises ValueError for other text."""
    indices: set[int] = set()
    for item in text.split(",") if text.strip() else ():
        if not (ends := _ITEM.fullmatch(item)):
            raise ValueError(f"{item.strip()[:40]!r} is neither a number nor a range such as 0-4")
        first, last = int(ends[1]), int(ends[2] or ends[1])
        if not first <= last < MOST_BATCHES:
            raise ValueError(f"{item.strip()!r} must ascend, and stay below {MOST_BATCHES:,}")
        indices.update(range(first, last + 1))
    return indices


def format_ranges(indices: Collection[int]) -> str:
    runs = ([index for _, index in run] for _, run in groupby(enumerate(sorted(indices)), _offset))
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _offset(numbered: tuple[int, int]) -> int:
    """The same for all of a run of consecutive indices."""
    return numbered[1] - numbered[0]
