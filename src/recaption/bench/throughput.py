"""The bare engine's speed on random tokens, over batch sizes and lengths."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from recaption.bench import machine
from recaption.bench.clock import now
from recaption.bench.meter import Meter, Work
from recaption.engine import EngineArgs, SamplingParams
from recaption.engine.llm_engine import LLMEngine
from recaption.errors import InputError, RecaptionError
from recaption.models import files
from recaption.models.config import DecoderConfig

logger = logging.getLogger("recaption")


@dataclass(frozen=True)
class Run:
    seconds: float
    work: Work
    first_token_seconds: float
    """The median, from when the whole batch was submitted."""
    peak_bytes: int


@dataclass
class Point:
    batch: int
    input_tokens: int
    output_tokens: int
    runs: list[Run] = field(default_factory=list)
    error: str | None = None

    @property
    def lengths(self) -> str:
        return f"{self.input_tokens:,} in, {self.output_tokens:,} out"

    @property
    def length(self) -> int:
        return self.input_tokens + self.output_tokens


class Sweep:
    """If `run` is interrupted, `points` has what was measured."""

    def __init__(self, args: EngineArgs, points: Sequence[Point], repeats: int) -> None:
        args.check()
        folder = files.locate(str(args.model), args.revision, args.download_dir, weights=False)
        context = args.max_model_len or DecoderConfig.read(folder).context_length
        for point in points:
            if point.length > context:
                point.error = f"{point.length:,} tokens do not fit the context of {context:,}"
        if not (fitting := [point.length for point in points if not point.error]):
            raise InputError(f"{points[0].error}: give shorter --lengths")
        # A context of 128,000 tokens that no point uses should not keep the model from loading.
        self.args = replace(args, max_model_len=args.max_model_len or max(fitting), ifb_mode=True)
        self.points, self.repeats = points, repeats
        self.engine = LLMEngine(self.args)
        self.device = self.engine.backend.device
        self.engine.profiling_mode = (
            True  # No text, and no drafts, which random weights' loops would flatter.
        )

    def run(self) -> None:
        """Repeats go round all the points, so that a slow minute does not land on one of them."""
        points = [point for point in self.points if not point.error]
        if self.device.type == "cpu":
            self._time(Point(2, points[0].input_tokens, min(2, points[0].output_tokens)))
        for repeat in range(self.repeats):
            for point in (point for point in points if not point.error):
                try:
                    if repeat == 0 and self.device.type != "cpu":  # Each point compiles and captures its own.
                        self._time(point)
                    point.runs.append(run := self._time(point))
                except _RequestError as error:
                    point.error = str(error)
                else:
                    rate = point.batch * point.output_tokens / run.seconds
                    about = f"repeat {repeat + 1} of {self.repeats}, batch {point.batch:,}, {point.lengths}"
                    logger.info("%s: %s output tokens/s", about, f"{rate:,.1f}")

    def _time(self, point: Point) -> Run:
        random, vocabulary = np.random.default_rng(len(point.runs)), self.engine.model_config.vocab_size
        prompts = random.integers(vocabulary, size=(point.batch, point.input_tokens)).tolist()
        params = SamplingParams(temperature=0, max_tokens=point.output_tokens, ignore_eos=True)
        meter = Meter(self.engine)
        machine.reset_peak_memory(self.device)
        start = now(self.device)
        for key, prompt in enumerate(prompts):
            meter.add_request(key, None, params, prompt)
        while self.engine.has_unfinished_requests():
            meter.step()
        seconds = now(self.device) - start
        if error := next((trace.error for trace in meter.traces if trace.error), None):
            raise _RequestError(error)
        waits = (trace.first_token - start for trace in meter.traces if trace.first_token)
        return Run(seconds, meter.work, statistics.median(waits), machine.peak_memory(self.device))


class _RequestError(RecaptionError):
    """A request ended early, so the point's time would flatter it."""
