"""Host memory for weights and caches, taken from the system only as it is touched."""

import contextlib
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_CHUNK_BYTES = 256 << 20
_CACHE_LINE = 64


def untouched_bytes(size: int) -> NDArray[np.uint8]:
    """Zeros, on huge pages where the system has them: streaming through 4 KB pages is slower."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class Arena:
    """Lays weights end to end, so that they share huge pages and leave no holes in the heap."""

    def __init__(self) -> None:
        self._rest: NDArray[np.uint8] = np.empty(0, np.uint8)

    def take(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._rest):
            self._rest = untouched_bytes(max(size, _CHUNK_BYTES))
        taken, self._rest = self._rest[:size], self._rest[size + -size % _CACHE_LINE :]
        return taken
