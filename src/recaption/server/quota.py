"""The bound on what all requests together may hold. Only the event loop changes it."""

from dataclasses import dataclass

from recaption.server.errors import RETRY_AFTER, ApiError
from recaption.server.settings import Limits


@dataclass
class Holdings:
    items: int = 0
    body: int = 0
    answer: int = 0

    def add(self, items: int, body: int, answer: int) -> None:
        self.items += items
        self.body += body
        self.answer += answer


class Ticket:
    """One request's share of the holdings, from its first byte until its answer has been sent."""

    def __init__(self, total: Holdings, limits: Limits) -> None:
        self._own, self._total, self._limits = Holdings(), total, limits

    def check(self, items: int = 0, body: int = 0, answer: int = 0) -> None:
        total, limits = self._total, self._limits
        if self._own.answer + answer > limits.max_answer_bytes:
            message = f"the answer needs over {limits.max_answer_bytes:,} bytes: stream it, or ask for less"
            raise ApiError(400, "answer_too_large", message, "stream")
        if self._own.body + body > limits.max_queued_bytes:  # Only resized pictures can add so much.
            message = f"the body and its resized pictures need over {limits.max_queued_bytes:,} bytes"
            raise ApiError(413, "body_too_large", message)
        if (
            total.items + items > limits.max_queued_items
            or total.body + body > limits.max_queued_bytes
            or total.answer + answer > limits.max_answer_bytes
        ):
            raise ApiError(429, "queue_full", "the queue is full; try again shortly", headers=RETRY_AFTER)

    def take(self, items: int = 0, body: int = 0, answer: int = 0) -> None:
        self.check(items, body, answer)
        self._own.add(items, body, answer)
        self._total.add(items, body, answer)

    def release(self) -> None:
        own, self._own = self._own, Holdings()
        self._total.add(-own.items, -own.body, -own.answer)
