"""Many processes on one cold cache. The hub's client makes each file appear whole, but not a model's files.

A chat template that has yet to arrive looks like none, and would give other prompts and another fingerprint.
"""

import hashlib
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

logger = logging.getLogger("recaption")

_POLL_SECONDS = 0.5


def hub_cache(given: str | None = None) -> Path:
    from huggingface_hub import constants

    return Path(given or constants.HF_HUB_CACHE).expanduser().absolute()


class Downloads:
    """The mark keeps a half-fetched model from use, even where locks do not hold. The lock saves requests."""

    def __init__(self, name: str, revision: str | None, cache: str | None) -> None:
        self._name = name
        self._folder = hub_cache(cache) / ".locks" / f"models--{name.replace('/', '--')}"
        which = hashlib.sha256((revision or "main").encode(errors="replace")).hexdigest()[:12]
        self._mark = self._folder / f"recaption-{which}.unfinished"

    def is_unfinished(self) -> bool:
        """Whether a download is under way, or was killed."""
        with suppress(OSError):
            return self._mark.exists()
        return False

    def in_turn(self, cached: Callable[[], Path | None], download: Callable[[], Path]) -> Path:
        """Download, unless another process has done so by the time it is our turn."""
        with ExitStack() as held:
            with suppress(OSError):  # A cache may be read-only, or have no locks.
                self._folder.mkdir(parents=True, exist_ok=True)
                lock = FileLock(self._folder / "recaption.lock", fallback_to_soft=False)
                try:
                    held.enter_context(lock.acquire(blocking=False))
                except Timeout:
                    logger.info("waiting for another process to download %s", self._name)
                    held.enter_context(lock.acquire(poll_interval=_POLL_SECONDS))
            if folder := cached():
                return folder
            with suppress(OSError):
                self._mark.touch()
            folder = download()
            with suppress(OSError):
                self._mark.unlink()
            return folder
