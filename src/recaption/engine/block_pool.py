"""KV blocks: who holds them, what they contain, and which to give out next."""

import hashlib
from array import array
from collections import OrderedDict
from typing import NamedTuple

ROOT_KEY = b""


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """A digest of a full block's tokens and of all that precedes them."""
    return hashlib.sha256(parent + array("q", tokens).tobytes()).digest()


def common_length(first: list[int], second: list[int]) -> int:
    """For how many tokens two lists start alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (one, other) in pairs if one != other), min(len(first), len(second)))


class _Contents(NamedTuple):
    key: bytes
    parent: bytes
    tokens: list[int]


class BlockPool:
    """A block is held by sequences, idle (free, but still cached), empty, or as yet untouched.

    Past `idle_limit` idle blocks, the oldest is reused before a new one is touched. Otherwise a long job
    would fill the whole pool, and so the machine's memory, with captions that never come again.
    """

    def __init__(self, size: int, idle_limit: int) -> None:
        self.size = size
        self._idle_limit = idle_limit
        self._holders: list[int] = []
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._contents: dict[int, _Contents] = {}
        self._by_key: dict[bytes, int] = {}
        self._latest_by_start: dict[tuple[bytes, int], int] = {}

    @property
    def touched(self) -> int:
        return len(self._holders)

    @property
    def free(self) -> int:
        return self.size - self.touched + len(self._empty) + len(self._idle)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self.touched < self.size and len(self._idle) <= self._idle_limit:
            block = self.touched
            self._holders.append(0)
        else:
            block, _ = self._idle.popitem(last=False)
            self._forget(block)
        self._holders[block] = 1
        return block

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] += 1

    def release(self, blocks: list[int]) -> None:
        # Tail first, so that shared prefixes outlive private endings.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._contents:
                self._idle[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, key: bytes, parent: bytes, tokens: list[int]) -> None:
        """Offer a full, computed block to later sequences. It is never written again."""
        if key not in self._by_key:
            self._contents[block] = _Contents(key, parent, tokens)
            self._by_key[key] = self._latest_by_start[parent, tokens[0]] = block

    def find(self, key: bytes) -> int | None:
        return self._by_key.get(key)

    def find_start(self, parent: bytes, tokens: list[int]) -> tuple[int, int] | None:
        """A block after `parent` that begins as `tokens` do, and for how many tokens."""
        block = self._latest_by_start.get((parent, tokens[0])) if tokens else None
        if block is None:
            return None
        return block, common_length(tokens, self._contents[block].tokens)

    def forget_idle(self) -> None:
        while self._idle:
            block, _ = self._idle.popitem()
            self._forget(block)
            self._empty.append(block)

    def _forget(self, block: int) -> None:
        key, parent, tokens = self._contents.pop(block)
        del self._by_key[key]
        if self._latest_by_start.get((parent, tokens[0])) == block:
            del self._latest_by_start[parent, tokens[0]]
