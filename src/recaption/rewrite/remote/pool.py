"""Shares requests out among servers, and tries them again. All but `check` runs in one event loop."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from recaption.errors import InputError, UnavailableError
from recaption.rewrite.remote.client import Client
from recaption.rewrite.remote.faults import Redactor, Refusal, Setback
from recaption.rewrite.remote.server import Server, backoff
from recaption.rewrite.remote_args import RemoteArgs

SUSPECT_AT, GIVE_UP_AT = 4, 8
"""In blame. A request that crashes a server takes others with it, so a server gets one suspect at a time."""

T = TypeVar("T")


@dataclass(eq=False)
class _Request:
    blame: int = 0
    setbacks: Counter[Server] = field(default_factory=Counter)

    @property
    def is_suspect(self) -> bool:
        return self.blame >= SUSPECT_AT


_Turn = tuple[_Request, "asyncio.Future[Server]"]


class Pool:
    def __init__(self, args: RemoteArgs) -> None:
        self._room, self._server_wait = args.concurrency, args.server_wait
        share, redact = -(-args.concurrency // len(args.urls)), Redactor(args.api_keys)
        self.servers = [
            Server(Client(url, key, args.request_timeout, redact), args.model, share, self._dispatch)
            for url, key in zip(args.urls, args.api_keys, strict=True)
        ]
        self._in_turn = deque(self.servers)
        self._waiting: deque[_Turn] = deque()
        self._suspects: deque[_Turn] = deque()

    async def start(self) -> None:
        for server in self.servers:
            server.start()

    async def close(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        for server in self.servers:
            await server.client.aclose()

    def check(self) -> None:
        """Raise if waiting on is of no use. Any thread may ask, and the requests stay where they are."""
        if mistake := next((server.mistake for server in self.servers if server.mistake), None):
            raise mistake
        troubles = [
            trouble for server in self.servers if (trouble := server.trouble) and not server.in_flight
        ]
        if len(troubles) == len(self.servers) and time.monotonic() - max(troubles)[0] >= self._server_wait:
            others = f", and {len(troubles) - 1} more are down or busy" * (len(troubles) > 1)
            raise UnavailableError(
                f"no server has answered for {self._server_wait:g} s (--server-wait): "
                f"{self.servers[0].url} {troubles[0][1]}{others}"
            )

    async def ask(self, route: str, send: Callable[[Server], Awaitable[T]]) -> T:
        """What `send` returns on some server, or Refusal. While all are down, it waits."""
        request = _Request()
        while True:
            server, sent_at = await self._take_seat(request), time.monotonic()
            blame = 0
            try:
                result = await send(server)
                server.note_answer()
                return result
            except InputError as mistake:
                server.mistake = mistake
            except Setback as setback:
                server.note_setback(setback, route, sent_at)
                request.setbacks[server] += 1
                if request.blame + (blame := setback.blame) >= GIVE_UP_AT:
                    tries = request.setbacks.total()
                    raise Refusal(f"it failed {tries} times; the last time, {server.url} {setback}") from None
            finally:
                self._leave(server, request)
            request.blame += blame
            await asyncio.sleep(backoff(request.setbacks.total() - 1))

    async def _take_seat(self, request: _Request) -> Server:
        seat: asyncio.Future[Server] = asyncio.get_running_loop().create_future()
        if request.is_suspect:
            self._suspects.append((request, seat))
        elif request.setbacks:  # First, or its shard would stay open while the whole queue passes.
            self._waiting.appendleft((request, seat))
        else:
            self._waiting.append((request, seat))
        self._dispatch()
        try:
            return await seat
        except asyncio.CancelledError:
            if seat.done() and not seat.cancelled():
                self._leave(seat.result(), request)
            raise

    def _leave(self, server: Server, request: _Request) -> None:
        self._room += 1
        server.in_flight -= 1
        server.has_suspect &= not request.is_suspect
        self._dispatch()

    def _dispatch(self) -> None:
        if any(server.mistake for server in self.servers):
            return
        for queue in (self._suspects, self._waiting):
            while queue and self._room:
                request, seat = queue[0]
                if not seat.cancelled():
                    if not (server := self._choose(request)):
                        break
                    self._room -= 1
                    server.in_flight += 1
                    server.has_suspect |= request.is_suspect
                    self._in_turn.remove(server)
                    self._in_turn.append(server)
                    seat.set_result(server)
                queue.popleft()

    def _choose(self, request: _Request) -> Server | None:
        """Where it has failed least, then the least loaded, then the next in turn."""
        servers = [server for server in self._in_turn if server.is_open]
        if request.is_suspect:  # It waits for such a server, so that one bad server cannot fail it.
            fewest = min((request.setbacks[server] for server in servers), default=0)
            servers = [each for each in servers if request.setbacks[each] == fewest and not each.has_suspect]
        with_room = (server for server in servers if server.has_room)
        return min(with_room, key=lambda server: (request.setbacks[server], server.in_flight), default=None)
