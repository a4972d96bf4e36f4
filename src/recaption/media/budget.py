"""Bounds the memory of pictures that are decoded side by side."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from PIL.Image import Image

T = TypeVar("T")


class PixelBudget:
    """However many threads decode, together they hold no more pixels than the largest picture has."""

    def __init__(self, pixels: int) -> None:
        self._free, self._freed, self._next = pixels, threading.Condition(), threading.Lock()

    @contextmanager
    def hold(self, pixels: int) -> Iterator[None]:
        with self._next, self._freed:  # No small picture overtakes a large one that is waiting.
            self._freed.wait_for(lambda: pixels <= self._free)
            self._free -= pixels
        try:
            yield
        finally:
            with self._freed:
                self._free += pixels
                self._freed.notify()

    def decode(self, data: bytes, use: Callable[["Image"], T]) -> T:
        """Call `use` on the upright RGB picture in a file's bytes. Its pixels are freed while they count."""
        from recaption.media.pictures import as_rgb, open_picture  # Imports Pillow.

        picture = open_picture(data)
        with self.hold(picture.width * picture.height), closing(picture):
            return use(as_rgb(picture))
