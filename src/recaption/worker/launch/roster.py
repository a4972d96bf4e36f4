"""A coordinator's workers: who is running, what each has done, and how often each seat has been emptied."""

import logging
import queue
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from recaption.worker.launch.crew import Crew, Member
from recaption.worker.launch.messages import Event, Gone, Order, Progress
from recaption.worker.plan import Part

logger = logging.getLogger("recaption")

MAX_REPLACEMENTS = 5
"""In a row, in one seat, with no row finished and no shard set aside in between."""


@dataclass
class Worker:
    member: Member
    is_ready: bool = False
    has_ended: bool = False
    exposed: Sequence[Part] = ()
    finished: int = 0
    found: int = 0


class Roster:
    def __init__(self, crew: Crew) -> None:
        self._crew = crew
        self.workers: dict[int, Worker] = {}
        self.free_seats: list[int] = []  # The next is the last.
        self.events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
        self._deaths: Counter[int] = Counter()
        self.finished = self.found = 0  # Rows, of all workers so far.

    def hire(self) -> int:
        seat = self.free_seats.pop()
        self.workers[seat] = Worker(self._crew.start(seat, lambda event: self.events.put((seat, event))))
        return seat

    def note(self, seat: int, progress: Progress) -> None:
        worker = self.workers[seat]
        self.finished += progress.finished - worker.finished
        self.found += progress.found - worker.found
        worker.finished, worker.found = progress

    def bury(self, seat: int, gone: Gone, is_needed: bool, has_advanced: bool) -> None:
        worker = self.workers.pop(seat)
        worker.member.kill()
        self.found -= worker.found - worker.finished  # Its successor will find them again.
        if not is_needed:
            return
        self._deaths[seat] = 1 if worker.finished or has_advanced else self._deaths[seat] + 1
        ended = "crashed" if gone.is_crash else "failed" if gone.is_fault else "was lost"
        how = f"worker {seat} {ended} ({gone.cause})"
        if self._deaths[seat] > MAX_REPLACEMENTS:
            logger.error("%s, and after %d replacements gets no other", how, MAX_REPLACEMENTS)
        else:
            logger.warning("%s: another will resume its shards", how)
            self.free_seats.append(seat)

    def tell_all(self, order: Order) -> None:
        """Those that are still starting have nothing to save, and are dismissed."""
        for seat, worker in list(self.workers.items()):
            if worker.is_ready:
                worker.member.send(order)
            else:
                self.workers.pop(seat).member.kill()

    def close(self) -> None:
        while self.workers:
            self.workers.popitem()[1].member.kill()
