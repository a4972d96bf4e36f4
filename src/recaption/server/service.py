"""What the routes share, and how a request's body gets in without holding up the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import Request

from recaption.server import json_codec
from recaption.server.dispatcher import Dispatcher
from recaption.server.errors import ApiError, invalid
from recaption.server.metrics import Metrics
from recaption.server.pictures import PictureLane
from recaption.server.quota import Holdings, Ticket
from recaption.server.settings import Settings

Body = TypeVar("Body", bound=BaseModel)
Value = TypeVar("Value")

LARGE_BYTES = 256 << 10


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.limits = settings, settings.limits
        self.started = int(time.time())
        self.held = Holdings()
        self.metrics = Metrics(self.held)
        self.dispatcher = Dispatcher(self.metrics)
        self.pictures = PictureLane()
        # Small work never queues behind large work, and one large body at a time is unpacked in memory.
        self._lanes = ThreadPoolExecutor(2, "recaption-small"), ThreadPoolExecutor(1, "recaption-large")

    async def off_loop(self, large: bool, work: Callable[[], Value]) -> Value:
        return await asyncio.get_running_loop().run_in_executor(self._lanes[large], work)

    async def read(self, request: Request, schema: type[Body], prepare: Callable[[Body], Value]) -> Value:
        """Read the body as JSON, whatever its content type, and `prepare` it in another thread."""
        self.dispatcher.ready_model()
        data = await self._receive(request)
        request.state.is_large = len(data) > LARGE_BYTES

        def unpack() -> Value:
            content = json_codec.decode(data, self.limits.max_body_bytes)
            try:
                body = schema.model_validate(content)
            except ValidationError as error:
                raise _first_problem(error) from None
            return prepare(body)

        return await self.off_loop(request.state.is_large, unpack)

    def check_items(self, param: str, count: int) -> None:
        if count > (most := self.limits.max_items):
            raise ApiError(413, "too_many_items", f"{param}: {count:,} items; the limit is {most:,}", param)

    def close(self) -> None:
        self.pictures.close()
        for lane in self._lanes:
            lane.shutdown(wait=False, cancel_futures=True)

    async def _receive(self, request: Request) -> bytearray:
        ticket: Ticket = request.state.ticket
        if request.headers.get("content-encoding", "identity").lower() != "identity":
            raise ApiError(415, "compressed_body", "the body must not be compressed")
        self._check_size(declared := int(request.headers.get("content-length", 0)))
        ticket.check(items=1, body=declared)
        data, seconds = bytearray(), self.limits.client_timeout
        try:
            async with asyncio.timeout(seconds) as timeout:
                async for chunk in request.stream():
                    self._check_size(len(data) + len(chunk))
                    ticket.take(body=len(chunk))
                    data += chunk
                    timeout.reschedule(asyncio.get_running_loop().time() + seconds)
        except TimeoutError:
            message = f"the body stopped arriving for {seconds} s"
            raise ApiError(408, "body_timeout", message, headers={"Connection": "close"}) from None
        return data

    def _check_size(self, size: int) -> None:
        if size > (most := self.limits.max_body_bytes):
            raise ApiError(413, "body_too_large", f"the body is larger than {most:,} bytes")


def _first_problem(error: ValidationError) -> ApiError:
    """It names the field, and never quotes the value."""
    problem = error.errors(include_url=False, include_input=False, include_context=False)[0]
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        message = "must be an object"
    return invalid(path.removeprefix(".") or "body", message[0].lower() + message[1:])
