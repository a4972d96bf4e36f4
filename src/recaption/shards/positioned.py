"""Files on a descriptor, as libraries want them."""

import io
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer


class Positioned(io.RawIOBase):
    """Reads from a position of its own, so that several can share a descriptor. Never closes it."""

    def __init__(self, descriptor: int, write: Callable[[int, memoryview], int] | None = None) -> None:
        self._descriptor, self._write, self._position = descriptor, write, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def writable(self) -> bool:
        return self._write is not None

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += os.fstat(self._descriptor).st_size
        self._position = offset + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        count = os.preadv(self._descriptor, [buffer], self._position)
        self._position += count
        return count

    def write(self, data: "ReadableBuffer") -> int:
        assert self._write
        os.lseek(self._descriptor, self._position, os.SEEK_SET)
        count = self._write(self._descriptor, memoryview(data))
        self._position += count
        return count

    def truncate(self, size: int | None = None) -> int:
        size = self._position if size is None else size
        os.ftruncate(self._descriptor, size)
        return size
