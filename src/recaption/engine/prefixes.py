"""Finds the computed blocks that a sequence can start from: cached ones, or another beam's."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from recaption.engine.block_pool import ROOT_KEY, BlockPool, block_key, common_length
from recaption.engine.sequence import Sequence

BlockName = bytes | tuple[bytes, int] | int
"""A block's key; or how it starts: its parent's key and its first token; or the group that it belongs to."""


class Prefix(NamedTuple):
    blocks: list[int]
    partial: tuple[int, int] | None
    """A block that begins with the next tokens, and how many."""
    worth_waiting_for: list[BlockName]

    def length(self, block_size: int) -> int:
        return len(self.blocks) * block_size + (self.partial[1] if self.partial else 0)


class Prefixes:
    def __init__(self, pool: BlockPool, block_size: int, cache: bool) -> None:
        self._pool, self._block_size, self._cache = pool, block_size, cache

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Cache the blocks that these computed positions have filled."""
        size = self._block_size
        for index in range(start // size, end // size if self._cache else 0):
            keys = self._keys(sequence)
            tokens = sequence.content(index * size, (index + 1) * size)
            self._pool.publish(sequence.blocks[index], keys[index], _parent(keys, index), tokens)

    def find(self, sequence: Sequence, running: Iterable[Sequence]) -> Prefix:
        """The longest start that the cache or a running sequence of the same group has."""
        best, size = self._cached(sequence), self._block_size
        if sequence.group is None:
            return best
        for other in running:
            if other.group != sequence.group:
                continue
            common = common_length(sequence.tokens[: sequence.first_wanted], other.tokens)
            if common <= best.length(size):
                continue
            if other.computed < common:
                return best._replace(worth_waiting_for=[sequence.group])
            whole, rest = divmod(common, size)
            best = Prefix(other.blocks[:whole], (other.blocks[whole], rest) if rest else None, [])
        return best

    def to_compute(self, sequence: Sequence) -> Iterator[BlockName]:
        keys, size = self._keys(sequence), self._block_size
        for index in range(sequence.computed // size, len(keys)):
            yield keys[index]
            yield _parent(keys, index), sequence.content(index * size, index * size + 1)[0]
        if sequence.group is not None:
            yield sequence.group

    def _cached(self, sequence: Sequence) -> Prefix:
        size = self._block_size
        keys = self._keys(sequence)[: sequence.first_wanted // size]
        hits: list[int] = []
        while len(hits) < len(keys) and (block := self._pool.find(keys[len(hits)])) is not None:
            hits.append(block)
        parent, start = _parent(keys, len(hits)), len(hits) * size
        rest = sequence.content(start, min(start + size, sequence.first_wanted))
        partial = self._pool.find_start(parent, rest)
        wanted: list[BlockName] = [*keys[len(hits) : len(hits) + 1]]
        if hits and rest and not partial:  # Without hits, a shared BOS would be reason enough to wait.
            wanted.append((parent, rest[0]))
        return Prefix(hits, partial, wanted)

    def _keys(self, sequence: Sequence) -> list[bytes]:
        keys, size = sequence.block_keys, self._block_size
        for index in range(len(keys), len(sequence.tokens) // size if self._cache else 0):
            keys.append(block_key(_parent(keys, index), sequence.content(index * size, (index + 1) * size)))
        return keys


def _parent(keys: list[bytes], index: int) -> bytes:
    return keys[index - 1] if index else ROOT_KEY
