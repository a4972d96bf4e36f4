"""What a coordinator and its workers say to each other.

They are pickled, and pass only through a pipe from parent to child and through Ray's own channels.
A `Briefing` answers `Ready`, and each `Dealt` a `Want`. Orders may overtake each other; events may not.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from recaption.errors import RecaptionError
from recaption.worker.plan import Part, Plan
from recaption.worker.report import Alarm, Report, ShardReport


class Place(NamedTuple):
    local_rank: int | None
    threads: int | None


class Briefing(NamedTuple):
    plan: Plan  # Without its parts.
    place: Place


class Dealt(NamedTuple):
    ticket: int  # By which events name the part.
    part: Part


class Finish(enum.Enum):
    OVER = enum.auto()  # No part is left.
    STOP = enum.auto()  # Save, as after a signal.


class Ready(NamedTuple):
    """For a briefing."""


class Want(NamedTuple):
    """One more part."""


class Exposed(NamedTuple):
    tickets: Sequence[int]


class Settled(NamedTuple):
    ticket: int
    report: ShardReport | None
    is_cut_short: bool  # By a signal, so that another worker should go on with it.


class Progress(NamedTuple):
    finished: int
    found: int


class Log(NamedTuple):
    level: int
    text: str


class Ended(NamedTuple):
    report: Report  # Without its shards, which were settled one by one.


class Refused(NamedTuple):
    """An error that any other worker would meet too."""

    error: RecaptionError


class Gone(NamedTuple):
    """A worker's last event."""

    cause: str
    is_crash: bool = False  # Its open shards may be the cause.
    has_raised: bool = False

    @property
    def is_fault(self) -> bool:
        """As against a stop or a preemption."""
        return self.is_crash or self.has_raised


Order = Briefing | Dealt | Alarm | Finish
Event = Ready | Want | Exposed | Settled | Progress | Log | Ended | Refused | Gone
