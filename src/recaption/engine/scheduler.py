"""Decides which positions the next forward pass computes, first come, first served."""

from collections import deque
from collections.abc import Collection, Container
from dataclasses import dataclass

from recaption.engine.block_pool import ROOT_KEY, BlockPool, block_key
from recaption.engine.sequence import Plan, Sequence, Span


@dataclass
class Counters:
    passes: int = 0
    computed_tokens: int = 0
    cached_tokens: int = 0
    preemptions: int = 0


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
        coming = {key for span in plan.spans for key in self._keys_to_compute(span.sequence)}
        deferred: list[Sequence] = []
        while self.waiting and budget and len(self.running) + len(deferred) < self._max_sequences:
            sequence = self.waiting[0]
            hits, next_key = self._cached_prefix(sequence)
            if next_key in coming:
                deferred.append(self.waiting.popleft())
                continue
            if not self._admit(sequence, hits, plan):
                break
            self.running.append(self.waiting.popleft())
            budget -= self._add_span(plan, sequence, budget)
            coming.update(self._keys_to_compute(sequence))
        self.waiting.extendleft(reversed(deferred))

    def _admit(self, sequence: Sequence, hits: list[int], plan: Plan) -> bool:
        new_blocks = max(self._blocks_for(sequence), self.reserved_blocks) - len(hits)
        idle_hits = sum(not self.pool.holders(block) for block in hits)
        # Leaving each running sequence a block to grow into spares most preemptions.
        headroom = 0 if self.reserved_blocks else len(self.running)
        if new_blocks + idle_hits + headroom > self.pool.free:
            return False
        start = len(hits) * self._block_size
        rest = sequence.tokens[start : min(start + self._block_size, sequence.first_wanted)]
        partial_hit = self.pool.find_start(_parent(sequence.block_keys, len(hits)), rest)
        for block in hits:
            self.pool.share(block)
        sequence.blocks = hits + [self.pool.allocate() for _ in range(new_blocks)]
        sequence.computed = start
        if partial_hit:  # An instruction seldom ends on a block's edge: copy the block that it ends in.
            source, length = partial_hit
            plan.copies.append((source, sequence.blocks[len(hits)]))
            sequence.computed += length
        self.counters.cached_tokens += sequence.computed
        return True

    def _cached_prefix(self, sequence: Sequence) -> tuple[list[int], bytes | None]:
        """The cached blocks that the sequence starts with, and the key of the first that is missing."""
        hits: list[int] = []
        for key in self._keys(sequence)[: sequence.first_wanted // self._block_size]:
            if (block := self.pool.find(key)) is None:
                return hits, key
            hits.append(block)
        return hits, None

    def _keys_to_compute(self, sequence: Sequence) -> list[bytes]:
        return self._keys(sequence)[sequence.computed // self._block_size :]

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
