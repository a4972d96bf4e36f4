"""Whose item starts next: that of the request with the fewest running, and among equals, by turns."""

from collections import OrderedDict
from typing import Any

from recaption.server.jobs import Item, Job


class Turns:
    def __init__(self) -> None:
        self.unstarted = 0
        self._line: OrderedDict[Job[Any], None] = OrderedDict()

    def add(self, job: Job[Any]) -> None:
        self._line[job] = None
        self.unstarted += job.size

    def remove(self, job: Job[Any]) -> None:
        if job in self._line:
            del self._line[job]
            self.unstarted -= job.size - job.started

    def next(self) -> Job[Any] | None:
        """None if no request has an item to start."""
        best = None
        for job in self._line:
            if not job.is_paused and (best is None or len(job.running) < len(best.running)):
                best = job
                if not job.running:
                    break
        return best

    def take(self, job: Job[Any]) -> Item:
        """Mark its next item as running."""
        item = Item(job, job.started)
        job.running.add(job.started)
        job.started += 1
        self.unstarted -= 1
        self._line.move_to_end(job)
        if job.started == job.size:
            self.remove(job)
        return item
