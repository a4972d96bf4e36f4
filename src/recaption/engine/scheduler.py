"""Decides which positions the next forward pass computes, first come, first served."""

from collections import deque
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from recaption.engine.block_pool import ROOT_KEY, BlockPool, block_key
from recaption.engine.sequence import Plan, Sequence, Span


@dataclass
class Counters:
    passes: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


_BlockName = bytes | tuple[bytes, int]
"""A block's key, or how it starts: its parent's key and its first token."""


class _Prefix(NamedTuple):
    blocks: list[int]
    partial: tuple[int, int] | None
    """A block that begins with the next tokens, and how many."""
    worth_waiting_for: list[_BlockName]


class Scheduler:
    """The pool must be able to hold the longest sequence, so that the oldest one always advances."""

    def __init__(
        self, pool: BlockPool, block_size: int, max_sequences: int, token_budget: int, prefix_cache: bool
    ) -> None:
        self.pool = pool
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.counters = Counters()
        self.reserved_blocks = 0
        """The least number of blocks that a sequence is given when it is admitted."""
        self._block_size = block_size
        self._max_sequences = max_sequences
        self._token_budget = token_budget
        self._prefix_cache = prefix_cache

    def plan(self, admit: bool = True, resting: Container[Sequence] = ()) -> Plan:
        """Serve the running sequences that are not `resting`, then admit waiting ones with what is left."""
        plan, budget, preemptions = Plan(), self._token_budget, self.counters.preemptions
        for sequence in self.running:  # Growing may pop later ones off the end.
            if budget and sequence not in resting and self._grow(sequence):
                budget -= self._add_span(plan, sequence, budget)
        if admit and self.counters.preemptions == preemptions:
            self._admit_waiting(plan, budget)
        return plan

    def commit(self, plan: Plan) -> None:
        """Record that a plan has run."""
        self.counters.passes += 1
        size = self._block_size
        for span in plan.spans:
            sequence = span.sequence
            sequence.computed = span.end
            sequence.first_wanted = max(sequence.first_wanted, span.end)
            self.counters.computed_tokens += span.end - span.start
            for index in range(span.start // size, span.end // size if self._prefix_cache else 0):
                keys = self._keys(sequence)
                tokens = sequence.tokens[index * size : (index + 1) * size]
                self.pool.publish(sequence.blocks[index], keys[index], _parent(keys, index), tokens)

    def remove(self, sequences: Collection[Sequence]) -> None:
        """Drop finished or aborted sequences, and free their blocks."""
        gone, running = set(sequences), len(self.running)
        self.running = [sequence for sequence in self.running if sequence not in gone]
        if running - len(self.running) < len(gone):
            self.waiting = deque(sequence for sequence in self.waiting if sequence not in gone)
        for sequence in sequences:
            self._release(sequence)

    def _add_span(self, plan: Plan, sequence: Sequence, budget: int) -> int:
        length = min(len(sequence.tokens) - sequence.computed, budget)
        plan.spans.append(Span(sequence, sequence.computed, sequence.computed + length))
        return length

    def _grow(self, sequence: Sequence) -> bool:
        """Find room for the sequence's newest token. False if it had to give way itself."""
        if len(sequence.blocks) < self._blocks_for(sequence):
            while not self.pool.free:
                youngest = self.running.pop()
                self._release(youngest)
                self.waiting.appendleft(youngest)
                self.counters.preemptions += 1
                if youngest is sequence:
                    return False
            sequence.blocks.append(self.pool.allocate())
        return True

    def _admit_waiting(self, plan: Plan, budget: int) -> None:
        # A sequence whose next block another one is about to compute waits for it, and then shares it.
        coming = {name for span in plan.spans for name in self._blocks_to_compute(span.sequence)}
        deferred: list[Sequence] = []
        while self.waiting and budget and len(self.running) + len(deferred) < self._max_sequences:
            sequence = self.waiting[0]
            prefix = self._cached_prefix(sequence)
            if not coming.isdisjoint(prefix.worth_waiting_for):
                deferred.append(self.waiting.popleft())
                continue
            if not self._admit(sequence, prefix, plan):
                break
            self.running.append(self.waiting.popleft())
            budget -= self._add_span(plan, sequence, budget)
            coming.update(self._blocks_to_compute(sequence))
        self.waiting.extendleft(reversed(deferred))

    def _admit(self, sequence: Sequence, prefix: _Prefix, plan: Plan) -> bool:
        hits = prefix.blocks
        new_blocks = max(self._blocks_for(sequence), self.reserved_blocks) - len(hits)
        idle_hits = sum(not self.pool.holders(block) for block in hits)
        # Leaving each running sequence a block to grow into spares most preemptions.
        headroom = 0 if self.reserved_blocks else len(self.running)
        if new_blocks + idle_hits + headroom > self.pool.free:
            return False
        for block in hits:
            self.pool.share(block)
        sequence.blocks = hits + [self.pool.allocate() for _ in range(new_blocks)]
        sequence.computed = len(hits) * self._block_size
        if prefix.partial:  # An instruction seldom ends on a block's edge: copy the block that it ends in.
            source, length = prefix.partial
            plan.copies.append((source, sequence.blocks[len(hits)]))
            sequence.computed += length
        self.counters.cached_tokens += sequence.computed
        return True

    def _cached_prefix(self, sequence: Sequence) -> _Prefix:
        size = self._block_size
        keys = self._keys(sequence)[: sequence.first_wanted // size]
        hits: list[int] = []
        while len(hits) < len(keys) and (block := self.pool.find(keys[len(hits)])) is not None:
            hits.append(block)
        parent, start = _parent(keys, len(hits)), len(hits) * size
        rest = sequence.tokens[start : min(start + size, sequence.first_wanted)]
        partial = self.pool.find_start(parent, rest)
        wanted: list[_BlockName] = [*keys[len(hits) : len(hits) + 1]]
        if hits and rest and not partial:  # Without hits, a shared BOS would be reason enough to wait.
            wanted.append((parent, rest[0]))
        return _Prefix(hits, partial, wanted)

    def _blocks_to_compute(self, sequence: Sequence) -> Iterator[_BlockName]:
        keys, size = self._keys(sequence), self._block_size
        for index in range(sequence.computed // size, len(keys)):
            yield keys[index]
            yield _parent(keys, index), sequence.tokens[index * size]

    def _keys(self, sequence: Sequence) -> list[bytes]:
        keys, size = sequence.block_keys, self._block_size
        for index in range(len(keys), len(sequence.tokens) // size if self._prefix_cache else 0):
            keys.append(block_key(_parent(keys, index), sequence.tokens[index * size : (index + 1) * size]))
        return keys

    def _blocks_for(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self._block_size)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0


def _parent(keys: list[bytes], index: int) -> bytes:
    return keys[index - 1] if index else ROOT_KEY
