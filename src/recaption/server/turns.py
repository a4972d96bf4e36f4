"""Whose item starts next: the requests take turns, one item each."""

from collections import OrderedDict
from typing import Any

from recaption.server.jobs import Item, Job


class Turns:
    def __init__(self) -> None:
        self.unstarted = 0
        self._line: OrderedDict[Job[Any], None] = OrderedDict()
        self._last_served: Job[Any] | None = None

    def add(self, job: Job[Any]) -> None:
        self._line[job] = None
        self.unstarted += job.size

    def remove(self, job: Job[Any]) -> None:
        if job is self._last_served:
            self._last_served = None
        if job in self._line:
            del self._line[job]
            self.unstarted -= job.size - job.started

    def next(self) -> Item | None:
        """Mark an item as running, and return it. None if no request has one to start."""
        if self._last_served:  # Only now, so that it also goes behind those that came since.
            self._line.move_to_end(self._last_served)
        job = self._last_served = next((job for job in self._line if not job.is_paused), None)
        if job is None:
            return None
        item = Item(job, job.started)
        job.running.add(job.started)
        job.started += 1
        self.unstarted -= 1
        if job.started == job.size:
            self.remove(job)
        return item
