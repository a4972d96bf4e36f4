"""Where a worker gets its shards, and whom it tells about them."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Protocol

from recaption.worker.plan import Part
from recaption.worker.report import Alarm, ShardReport


class Feed(Protocol):
    @property
    def ahead(self) -> int:
        """How many parts are sure to come."""

    @property
    def alarm(self) -> Alarm | None:
        """Why another worker of the job has given up."""

    def take(self) -> Part | None:
        """None if there is none just now."""

    def wait(self) -> bool:
        """Block until it is worth looking again. Say False if nothing more will come."""

    def expose(self, parts: Sequence[Part]) -> None:
        """A crash from now on may be the doing of one of these."""

    def settle(self, part: Part, report: ShardReport | None) -> None:
        """The worker is done with this part. Without a report, work remains in it."""


class OwnParts:
    """The feed of a worker that has its share from the start."""

    alarm = None

    def __init__(
        self, parts: Sequence[Part], on_exposure: Callable[[Sequence[Part]], None] = lambda parts: None
    ) -> None:
        self._parts, self._on_exposure = deque(parts), on_exposure

    @property
    def ahead(self) -> int:
        return len(self._parts)

    def take(self) -> Part | None:
        return self._parts.popleft() if self._parts else None

    def wait(self) -> bool:
        return bool(self._parts)

    def expose(self, parts: Sequence[Part]) -> None:
        self._on_exposure(parts)

    def settle(self, part: Part, report: ShardReport | None) -> None:
        pass
