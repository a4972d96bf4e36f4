"""What a shard has done to its workers. Only a crash is noted here: never a signal to stop, or a lost node.

A crash makes every open shard a suspect. A suspect is then worked on alone, so a further crash is its own.
"""

import logging
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from recaption.errors import RecaptionError
from recaption.shards import disk, stored
from recaption.shards.records import Goal, Span
from recaption.shards.shard import Shard
from recaption.worker.plan import Part
from recaption.worker.report import Report

logger = logging.getLogger("recaption")

MAX_STRIKES = 2
ROWS_TO_ACQUIT = 1000
"""A suspect that gets this far was not the cause, or has got past it."""


class Crashes(NamedTuple):
    strikes: int  # How often a worker crashed with only this shard open.
    cause: str

    @property
    def verdict(self) -> str | None:
        """Why the shard is set aside, if it is."""
        if self.strikes < MAX_STRIKES:
            return None
        return (
            f"set aside, since {self.strikes} workers crashed on it alone (the last: {self.cause}); "
            "--retry-failed tries it again"
        )


def read(part: Part, goal: Goal) -> Crashes | None:
    """None also if the shard or the settings have changed since."""
    if (data := disk.read(path := _path(part, goal))) is None:
        return None
    with stored.decoding(path):
        content = stored.decode(data, path)
        is_current = content["about"] == _about(part, goal)
        return Crashes(int(content["strikes"]), content["cause"]) if is_current else None


def verdict(part: Part, goal: Goal) -> str | None:
    with suppress(RecaptionError):  # Whoever opens the shard says what is wrong.
        return found.verdict if (found := read(part, goal)) else None
    return None


def mark_set_aside(shards: Sequence[Shard], goal: Goal, report: Report) -> None:
    """Give an error to each unfinished shard of which a part is set aside."""
    ours = re.compile(rf"{stored.field_stem(goal.field)}(?:\.(\d+)-(\d+)?)?\.crashes")
    for index, (shard, counted) in enumerate(zip(shards, report.shards, strict=True)):
        with suppress(RecaptionError):
            names = disk.names_in(shard.state) if counted.tally.pending else []
            for found in filter(None, map(ours.fullmatch, names)):
                span = Span(int(found[1] or 0), int(found[2]) if found[2] else None)
                if why := verdict(Part(shard, span), goal):
                    report.shards[index] = replace(counted, error=why)


def blame(parts: Collection[Part], goal: Goal, cause: str) -> None:
    """A worker has crashed with these open."""
    for part in parts:
        try:
            strikes = (earlier.strikes if (earlier := read(part, goal)) else 0) + (len(parts) == 1)
            content = {"about": _about(part, goal), "strikes": strikes, "cause": cause}
            path = _path(part, goal)
            disk.replace(path, stored.encode(content), via=path.with_suffix(".crashing"))
        except RecaptionError as error:
            logger.warning("%s: cannot note the crash: %s", part.shard.name, error)


def acquit(part: Part, goal: Goal) -> None:
    disk.remove(_path(part, goal))


def _path(part: Part, goal: Goal) -> Path:
    return part.shard.files(goal.field).journal(part.span).with_suffix(".crashes")


def _about(part: Part, goal: Goal) -> str:
    source = part.shard.origin or part.shard
    return stored.digest(stored.compact([source.stamp(source.view(goal)), goal.settings]))
