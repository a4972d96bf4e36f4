"""Seats in the batch, and the order in which owners get them: the first of each, then the second of each."""

from collections import Counter
from collections.abc import Iterable

from recaption.engine.sequence import Sequence


class Ranks(dict[Sequence, int]):
    """For each sequence, how many seats its owner takes before it. A group's members rank alike."""

    def __init__(self, sequences: Iterable[Sequence]) -> None:
        self.seats: Counter[int] = Counter()
        """By owner, which is also the rank that its next sequence would get."""
        groups: dict[int, int] = {}
        for sequence in sequences:
            if sequence.group in groups:
                self[sequence] = groups[sequence.group]
                continue
            self[sequence] = self.seats[sequence.owner]
            self.seats[sequence.owner] += sequence.seats
            if sequence.group is not None:
                groups[sequence.group] = self[sequence]


class Seats:
    """A group takes all its seats with its first member, so that a fork always finds room."""

    def __init__(self, seated: list[Sequence]) -> None:
        self.taken = 0
        self._groups: set[int] = set()
        for sequence in seated:
            self.take(sequence)

    def take(self, sequence: Sequence) -> int:
        """Return how many are now taken."""
        if sequence.group not in self._groups:
            self.taken += sequence.seats
        if sequence.group is not None:
            self._groups.add(sequence.group)
        return self.taken
