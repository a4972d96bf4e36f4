"""Who gets which part. Pure policy: it touches no file and no process."""

from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class Dealer(Generic[Item]):
    """Gives the next item to whoever asks, but to none more than its fair share of what is left.

    An engine asks until its queue is full, so the first to load would otherwise take all of a small job.
    """

    def __init__(self) -> None:
        self.queue: deque[Item] = deque()
        self._hands: dict[int, dict[Item, None]] = {}  # By seat, in the order of dealing.
        self._asking: dict[int, None] = {}
        self.held = 0

    def seat(self, seat: int) -> None:
        self._hands[seat] = {}

    def ask(self, seat: int) -> None:
        self._asking[seat] = None

    def give_back(self, seat: int, item: Item) -> None:
        if item in self._hands[seat]:
            del self._hands[seat][item]
            self.held -= 1

    def unseat(self, seat: int) -> Iterable[Item]:
        """Return what it still held."""
        self._asking.pop(seat, None)
        hand = self._hands.pop(seat)
        self.held -= len(hand)
        return hand

    def deal(self, to_come: int) -> Iterator[tuple[int, Item]]:
        """`to_come` is how many more may yet join the queue."""
        left = to_come + len(self.queue) + self.held
        for seat in list(self._asking) if self.queue else ():
            if self.queue and len(self._hands[seat]) * len(self._hands) < left:
                item = self.queue.popleft()
                del self._asking[seat]
                self._hands[seat][item] = None
                self.held += 1
                yield seat, item
