"""An engine's end of the conversation with `Session`: one line of JSON in, one out.

It may run in the peers' environment, so it imports nothing of ours.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

Json = dict[str, Any]


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    new_tokens: int


class Arm(Protocol):
    def about(self) -> Json:
        """Its `version`, and whatever else a reader needs to repeat the run."""

    def generate(self, prompts: list[str], max_tokens: int, exact: bool) -> list[Answer]:
        """Greedy, from text to text. With `exact`, the model's own stop is ignored."""

    def counters(self) -> dict[str, float]:
        """Running totals, whose growth is recorded."""
        return {}


def serve(load: Callable[[Json], Arm]) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints goes to the log.
    arm = load(json.loads(sys.stdin.readline()))
    print(json.dumps(arm.about()), file=replies, flush=True)
    for line in sys.stdin:
        job, before = json.loads(line), arm.counters()
        start = time.perf_counter()
        answers = arm.generate(**job)
        seconds = time.perf_counter() - start
        counters = {name: value - before[name] for name, value in arm.counters().items()}
        print(
            json.dumps({"seconds": seconds, "answers": answers, "counters": counters}),
            file=replies,
            flush=True,
        )
