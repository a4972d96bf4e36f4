"""A pool whose event loop has a thread of its own, so that requests go on while the caller writes files."""

import asyncio
import gc
import os
import resource
import threading
import time
import weakref
from collections.abc import Coroutine
from concurrent import futures
from typing import Any, TypeVar

from recaption.errors import InputError
from recaption.rewrite.remote.pool import Pool
from recaption.rewrite.remote_args import RemoteArgs

POLL_SECONDS = 0.1
_STRAGGLER_SECONDS, _CLOSING_SECONDS = 2.0, 2.0
_OTHER_FILES = 512  # A worker may hold 100 shards open.
_YOUNG_OBJECTS = 50_000

T = TypeVar("T")


class Session:
    """It exists once a server is up, and closes itself when it is dropped or the program ends."""

    def __init__(self, args: RemoteArgs) -> None:
        _allow_connections(args.concurrency + 2 * len(args.urls))
        _collect_garbage_seldom()
        self.pool, self._loop = Pool(args), asyncio.new_event_loop()
        thread = threading.Thread(target=_serve, args=[self._loop, self.pool], name="remote", daemon=True)
        thread.start()
        self.close = weakref.finalize(self, _stop, self._loop, thread, os.getpid())
        try:
            self.start(self.pool.start())
            self._wait_for_a_server()
        except BaseException:
            self.close()
            raise

    def start(self, work: Coroutine[Any, Any, T]) -> "futures.Future[T]":
        """Cancelling the future drops the connection, at which a server stops generating."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for the result, or raise what `Pool.check` does."""
        future = self.start(work)
        try:
            while not futures.wait([future], POLL_SECONDS).done:
                self.pool.check()
            return future.result()
        finally:
            future.cancel()

    def _wait_for_a_server(self) -> None:
        """And briefly for the others, so that a mistake in any of them shows before work begins."""
        servers, patience = self.pool.servers, time.monotonic() + _STRAGGLER_SECONDS
        while True:
            self.pool.check()
            all_heard = all(server.is_up or server.trouble for server in servers)
            if any(server.is_up for server in servers) and (all_heard or time.monotonic() > patience):
                return
            time.sleep(0.01)


def _serve(loop: asyncio.AbstractEventLoop, pool: Pool) -> None:
    try:
        loop.run_forever()
        loop.run_until_complete(pool.close())
        loop.run_until_complete(loop.shutdown_asyncgens())
    finally:
        loop.close()


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has no such thread.
        loop.call_soon_threadsafe(loop.stop)
        if thread is not threading.current_thread():  # The garbage collector runs in any.
            thread.join(_CLOSING_SECONDS)


def _allow_connections(count: int) -> None:
    """The usual soft limit, 1,024 open files, is too low for a few servers."""
    needed, (soft, hard) = count + _OTHER_FILES, resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        except (ValueError, OSError):
            raise InputError(
                f"{count:,} connections need {needed:,} open files, and `ulimit -Hn` allows {hard:,}: "
                "lower --max_concurrency"
            ) from None


def _collect_garbage_seldom() -> None:
    """Requests leave no cycles, but those in flight are walked over and over, for a fifth of our time."""
    if 0 < gc.get_threshold()[0] < _YOUNG_OBJECTS:
        gc.set_threshold(_YOUNG_OBJECTS)
