"""An OpenAI answer, whole or as server-sent events. Costly parts are made off the event loop."""

import time
import uuid
from functools import partial
from typing import Any

from recaption.server.json_codec import encode
from recaption.server.openai_choices import Choices
from recaption.server.openai_schemas import SamplingRequest
from recaption.server.quota import Ticket
from recaption.server.reply import Chunks, Reply
from recaption.server.schemas import usage
from recaption.server.service import Service

EVENTS = "text/event-stream"
_LARGE_WEIGHT = 2048
_BYTES_A_TOKEN, _BYTES_A_LOGPROB = 64, 512  # About what Python needs to hold one until it is sent.


class Answer:
    def __init__(self, service: Service, body: SamplingRequest, choices: Choices, ticket: Ticket) -> None:
        self._service, self._choices, self._job, self._ticket = service, choices, choices.job, ticket
        self._is_streamed = bool(body.stream)
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        # An echo is work that an event's weight does not show.
        self._echoed = max(map(len, self._job.prompts)) if getattr(body, "echo", None) else 0
        self._head = {
            "id": f"{choices.ID_PREFIX}-{uuid.uuid4().hex}",
            "object": choices.CHUNK if body.stream else choices.WHOLE,
            "created": int(time.time()),
            "model": service.settings.model_name,
        }

    def reply(self) -> Reply:
        timeout = self._service.limits.client_timeout
        return (
            Reply(self._stream(), timeout, EVENTS, _event)
            if self._is_streamed
            else Reply(self._whole(), timeout)
        )

    async def _whole(self) -> Chunks:
        job, choices, weight = self._job, self._choices, 0
        self._ticket.take(answer=4 * job.n * sum(map(len, job.prompts)) if self._echoed else 0)
        async with self._service.dispatcher.run_job(job) as batches:
            async for batch in batches:
                added = sum(job.weight(event) for _, event in batch)
                weight += added
                self._ticket.take(
                    answer=added * (_BYTES_A_TOKEN if job.params.logprobs is None else _BYTES_A_LOGPROB)
                )
                if self._echoed:
                    await self._service.off_loop(self._echoed > _LARGE_WEIGHT, partial(choices.add, batch))
                else:
                    choices.add(batch)
        large = weight + self._echoed * job.size > _LARGE_WEIGHT
        yield await self._service.off_loop(
            large,
            lambda: encode(self._head | {"choices": choices.take(False), "usage": self._usage()}, large),
        )

    async def _stream(self) -> Chunks:
        async with self._service.dispatcher.run_job(self._job) as batches:
            async for batch in batches:
                weight = sum(self._job.weight(event) for _, event in batch)
                if self._echoed or weight > len(batch):
                    large = weight + self._echoed > _LARGE_WEIGHT
                    yield await self._service.off_loop(large, partial(self._chunks, batch, large))
                else:
                    yield self._chunks(batch)
        if self._streams_usage:
            yield _event(self._head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _chunks(self, batch: list[tuple[int, dict[str, Any]]], large: bool = False) -> bytes:
        self._choices.add(batch)
        head = self._head | ({"usage": None} if self._streams_usage else {})
        return b"".join(_event(head | {"choices": [choice]}, large) for choice in self._choices.take(True))

    def _usage(self) -> dict[str, int]:
        return usage(sum(map(len, self._job.prompts)), self._choices.generated)


def _event(content: object, large: bool = False) -> bytes:
    return b"data: " + encode(content, large, one_line=True) + b"\n\n"
