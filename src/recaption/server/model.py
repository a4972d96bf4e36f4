"""One engine for both kinds of work: the rewriter's requests, and the samples of the OpenAI routes."""

import dataclasses
import time
from collections.abc import Hashable, Iterable

from recaption.engine import EngineArgs
from recaption.engine.request import Output
from recaption.rewrite import ChatRequest, Completion
from recaption.rewrite.local import LocalGenerator
from recaption.server.jobs import Item, SampleJob
from recaption.server.metrics import Metrics


class SharedModel(LocalGenerator):
    """Only `step` runs the engine, so that neither kind of work waits for the other."""

    def __init__(self, args: EngineArgs, metrics: Metrics) -> None:
        super().__init__(args)
        # The first text that spells a control token copies the tokenizer, which holds up every thread.
        self.prompts.raw_tokens([("user", self.engine.tokenizer.eos_token or "")])
        self.arrival: float | None = None
        """When the item now being submitted arrived. None for a retry, whose first token is not timed."""
        self._metrics = metrics
        self._awaiting_token: dict[Hashable, float] = {}

    def submit(self, key: Hashable, request: ChatRequest) -> None:
        super().submit(key, request)
        if key in self._prompt_tokens:
            self._count(key, self._prompt_tokens[key])

    def sample(self, job: SampleJob, position: int) -> None:
        prompt, key = job.prompts[position // job.n], Item(job, position)
        self.engine.add_request(key, None, dataclasses.replace(job.params, sample=position % job.n), prompt)
        self._count(key, len(prompt))

    def step(self) -> list[Output]:
        """Return what the samples gained. What ended of the rewriter's is kept for `poll`."""
        outputs, now = self.engine.step(), time.monotonic()
        self._metrics.generated_tokens.inc(len(outputs))
        for output in outputs:
            if (arrival := self._awaiting_token.pop(output["key"], None)) is not None:
                self._metrics.time_to_first_token.observe(now - arrival)
        self._collect(output for output in outputs if not isinstance(output["key"], Item))
        return [output for output in outputs if isinstance(output["key"], Item)]

    def poll(self) -> list[Completion]:
        return self._take_ended()

    def abort(self, keys: Iterable[Hashable]) -> None:
        super().abort(keys := list(keys))
        for key in keys:
            self._awaiting_token.pop(key, None)

    def _count(self, key: Hashable, prompt_tokens: int) -> None:
        self._metrics.prompt_tokens.inc(prompt_tokens)
        if self.arrival is not None:
            self._awaiting_token[key] = self.arrival
