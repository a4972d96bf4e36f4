"""An arm that is our own engine."""

import hashlib
import json
import logging
import logging.handlers
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import cast

import psutil
import torch

from recaption.bench import fidelity, machine
from recaption.bench.arm import Divergence, Facts, HostMemory, Lap, Outcome, Passage, Row
from recaption.bench.clock import now
from recaption.bench.meter import Meter, Trace
from recaption.engine.args import EngineArgs
from recaption.engine.llm_engine import LLMEngine
from recaption.errors import RecaptionError
from recaption.kernels.host import free_memory
from recaption.rewrite import Recipe, Rewriter
from recaption.rewrite.local import LocalGenerator

SCORED_TOKENS = 64
"""Of each answer. A token's logits take up to a megabyte on disk."""
_HOST = torch.device("cpu")
_CPU_WARM_UP_ROWS = 2


class LocalArm:
    def __init__(self, args: EngineArgs, recipe: Recipe, max_attempts: int) -> None:
        self._recipe, self._max_attempts = recipe, max_attempts
        recipe.checks.budget.load()
        logger, log = logging.getLogger("recaption"), logging.handlers.BufferingHandler(capacity=1000)
        log.setLevel(logging.WARNING)
        logger.addHandler(log)
        start = time.perf_counter()
        try:
            self._generator = LocalGenerator(args)
        finally:
            logger.removeHandler(log)
        self._engine, self._device = self._generator.engine, self._generator.engine.backend.device
        self._load_seconds, self._load_peak = now(self._device) - start, machine.peak_memory(_HOST)
        self._warnings = [record.getMessage() for record in log.buffer]
        self._first_attempts: list[Trace | None] = []

    def facts(self) -> Facts:
        model, cache = self._engine.model_config, self._engine.cache_config
        vocabulary = json.dumps([model.vocab_size, self._engine.tokenizer.get_vocab()], sort_keys=True)
        return Facts(
            model.precision,
            model.kernels,
            machine.card_name(self._device),
            cache.num_blocks * cache.block_size,
            cache.num_blocks * cache.block_bytes,
            hashlib.sha256(vocabulary.encode()).hexdigest()[:16],
            self._load_seconds,
            self._warnings,
        )

    def warm_up(self, rows: Sequence[Row]) -> None:
        """A card compiles kernels for each size of batch that it meets."""
        self.run(rows[:_CPU_WARM_UP_ROWS] if self._device.type == "cpu" else rows)

    def run(self, rows: Sequence[Row]) -> Lap:
        meter = Meter(self._engine)
        self._generator.engine = cast(LLMEngine, meter)
        rewriter = Rewriter(self._generator, recipe=self._recipe, max_attempts=self._max_attempts)
        submitted: list[tuple[float, int]] = []
        outcomes: dict[int, Outcome] = {}
        self._first_attempts = [None] * len(rows)

        def feed() -> Iterator[Mapping[str, object]]:
            for row in rows:
                submitted.append((time.perf_counter(), len(meter.traces)))
                yield row.sources

        machine.reset_peak_memory(self._device)
        start = now(self._device)
        for result in rewriter.rewrite(feed()):
            since, request = submitted[result.key]
            trace = self._first_attempts[result.key] = meter.traces[request] if result.new_tokens else None
            wait = trace.first_token - since if trace and trace.first_token else None
            outcomes[result.key] = Outcome.of(result, wait, time.perf_counter() - since)
        seconds, peak = now(self._device) - start, machine.peak_memory(self._device)
        return Lap(seconds, meter.work, peak, [outcomes[index] for index in range(len(rows))])

    def host_memory(self) -> HostMemory:
        needed = max(self._load_peak, machine.peak_memory(_HOST))
        return HostMemory(needed, free_memory() + psutil.Process().memory_info().rss)

    def record(self, logits: Path) -> list[Passage]:
        """Store the logits along the last lap's first answers, and return one passage a row."""
        passages = [
            Passage(trace.prompt, trace.answer[:SCORED_TOKENS]) if trace else Passage([], [])
            for trace in self._first_attempts
        ]
        fidelity.record(self._engine, passages, logits)
        return passages

    def score(self, passages: Sequence[Passage], logits: Path) -> list[Divergence] | str:
        """Compare with the stored logits, or say why it cannot."""
        longest = max(len(each.prompt) + len(each.answer) for each in passages)
        if longest > (context := self._engine.model_config.max_model_len):
            return f"its context of {context:,} tokens cannot hold a prompt and answer of {longest:,}"
        try:
            return fidelity.score(self._engine, passages, logits)
        except RecaptionError as error:
            return str(error)

    def close(self) -> None:
        self._engine.close()
