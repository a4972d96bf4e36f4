"""QServe's `LLMEngine`: requests in, one token a sequence a step out."""

import dataclasses
import itertools
import logging
import operator
import random
from collections.abc import Hashable, Iterable
from typing import Any

from recaption.engine.args import EngineArgs
from recaption.engine.beams import BeamSearch
from recaption.engine.block_pool import BlockPool
from recaption.engine.detokenizer import TokenBytes
from recaption.engine.params import ProfilingConfig, SamplingParams, StreamParams
from recaption.engine.request import Output, OutputRules, Request
from recaption.engine.roster import Roster
from recaption.engine.scheduler import Scheduler
from recaption.engine.sequence import Plan, Sequence
from recaption.engine.startup import ModelConfig, load_model
from recaption.engine.streaming import Stream
from recaption.errors import InputError
from recaption.models.tokenizer import TextCodec

_log = logging.getLogger("recaption")


class LLMEngine:
    """Use it from one thread at a time. docs/engine.md describes the dicts that `step` returns."""

    def __init__(self, engine_args: EngineArgs) -> None:
        loaded = load_model(engine_args)
        self.ifb_mode = engine_args.ifb_mode
        self.profiling_mode = False
        self.tokenizer = loaded.tokenizer
        self.token_bytes = TokenBytes(self.tokenizer, loaded.eos_ids)
        self.model_config = config = loaded.model_config
        self.cache_config = cache = loaded.cache_config
        self.scheduler = Scheduler(
            BlockPool(cache.num_blocks, cache.idle_blocks),
            cache.block_size,
            engine_args.max_num_seqs,
            config.max_num_batched_tokens,
            prefix_cache=not engine_args.disable_prefix_cache,
        )
        self._runner = loaded.runner
        self._benchmarking = engine_args.benchmarking
        self._rules = OutputRules(
            TextCodec(self.tokenizer),
            self.token_bytes,
            loaded.eos_ids,
            config.max_model_len,
            engine_args.omit_prompt,
        )
        self._numbers = itertools.count()
        self._unfinished = Roster()
        _log.info("%s", self.describe())
        _log.info("%s", cache.describe())

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> "LLMEngine":
        return cls(engine_args)

    def describe(self) -> str:
        """One line naming the model, precision and kernels."""
        config = self.model_config
        return f"{config.model} at {config.precision}, {config.kernels}"

    def get_model_config(self) -> ModelConfig:
        return self.model_config

    def add_request(
        self,
        request_key: Hashable,
        prompt: str | None,
        sampling_params: SamplingParams,
        prompt_token_ids: Iterable[int] | None = None,
        arrival_time: float | None = None,
        prefix_pos: int | None = None,
        profiling_config: ProfilingConfig | None = None,
        pil_image: Any = None,
    ) -> bool:
        """Queue a request and return True, or return False if its prompt fills the context.

        `arrival_time` and `prefix_pos` have no effect: the order is that of the calls, and shared
        prefixes are found without help.
        """
        number = next(self._numbers)
        if pil_image is not None:
            raise InputError(f"{self.model_config.model} is a text model, and takes no image")
        if not _is_hashable(request_key):
            raise InputError(f"a request key must be hashable, and this {type(request_key).__name__} is not")
        params = dataclasses.replace(sampling_params)
        if params.num_beams > (most := self.scheduler.max_sequences):
            raise InputError(f"num_beams must be at most max_num_seqs ({most}), not {params.num_beams}")
        if profiling_config is not None:
            params = dataclasses.replace(
                params,
                max_tokens=profiling_config.generation_len,
                ignore_eos=True,
                stop=None,
                stop_token_ids=None,
            )
            if prompt is None and prompt_token_ids is None:
                vocabulary = range(self.model_config.vocab_size)
                prompt_token_ids = random.Random(number).choices(vocabulary, k=profiling_config.prompt_len)
        tokens = self._prompt_tokens(prompt, prompt_token_ids)
        if len(tokens) >= self.model_config.max_model_len:
            return False
        if isinstance(params, StreamParams):
            samples = Stream(number, request_key, tokens, params, self._rules).samples
        else:
            kind = BeamSearch if params.num_beams > 1 else Request
            samples = kind(number, request_key, tokens, params, self._rules).samples
        self._unfinished.add(samples)
        self.scheduler.waiting.extend(sample.sequence for sample in samples)
        return True

    def step(self) -> list[Output]:
        """Advance, and report each sample or beam search that gained a token. Empty only when idle."""
        outputs: list[Output] = []
        while self._unfinished and not outputs:
            outputs = self.run_pass() if self.ifb_mode else self._run_static_round()
        return outputs

    def run_pass(self) -> list[Output]:
        """For this package's own use: one pass of an in-flight step. In mid-prompt it reports nothing."""
        return self._run(self.scheduler.plan(), set())

    def abort_request(self, request_key: Hashable | Iterable[Hashable]) -> None:
        """Drop every request with this key, or with one of these keys. Nothing is reported for them."""
        found = self._unfinished.with_key(request_key) if isinstance(request_key, Hashable) else []
        # A tuple may be one key or several.
        if isinstance(request_key, Iterable) and not isinstance(request_key, str | bytes) and not found:
            keys = dict.fromkeys(request_key)
            found = [sequence for key in keys for sequence in self._unfinished.with_key(key)]
        self._drop(found)

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    def get_num_unfinished_requests(self) -> int:
        return len(self._unfinished)

    def update_init_num_blocks(self, init_num_blocks: int) -> None:
        """In static mode, set this many blocks aside for each sequence, so that none is preempted."""
        if not self.ifb_mode:
            longest = -(-self.model_config.max_model_len // self.cache_config.block_size)
            self.scheduler.reserved_blocks = min(init_num_blocks, longest)

    def _prompt_tokens(self, prompt: str | None, token_ids: Iterable[int] | None) -> list[int]:
        if token_ids is not None:
            tokens = list(map(operator.index, token_ids))
        elif not isinstance(prompt, str):
            raise InputError(f"a prompt must be text, not {type(prompt).__name__}")
        else:
            try:
                prompt.encode()
            except UnicodeEncodeError as error:
                raise InputError(f"the prompt holds a lone surrogate at character {error.start}") from None
            tokens = self._rules.codec.encode(prompt)
        if not tokens:
            raise InputError("the prompt is empty")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.model_config.vocab_size:
                raise InputError(
                    f"token id {token} is outside the vocabulary of {self.model_config.vocab_size}"
                )
        return tokens

    def _run_static_round(self) -> list[Output]:
        """Give each sequence of the frozen batch one token. A new batch forms once the last has ended."""
        forming = not self.scheduler.running
        outputs: list[Output] = []
        extended: set[Sequence] = set()
        while (plan := self.scheduler.plan(admit=forming, resting=extended)).spans:
            outputs += self._run(plan, extended)
        return outputs

    def _run(self, plan: Plan, extended: set[Sequence]) -> list[Output]:
        """Run one pass, adding the sequences that gain a token to `extended`."""
        profiling = self.profiling_mode or (self._benchmarking and not self.ifb_mode)
        wanted = [(span.sequence, position) for span in plan.spans for position in span.wanted]
        outputs: list[Output] = []
        finished: list[Sequence] = []
        searches: list[BeamSearch] = []
        for (sequence, position), logits in zip(wanted, self._runner.run(plan), strict=True):
            sample = self._unfinished[sequence]
            if position + 1 < len(sequence.tokens):
                sample.request.score_prompt(sample, position, logits)
            elif isinstance(sample.request, BeamSearch):
                if sample.request.offer(sample, logits):
                    searches.append(sample.request)
            else:
                sample.request.extend(sample, logits, profiling)
                extended.add(sequence)
                outputs += sample.request.report(sample, profiling)
                if sample.finish_reason:
                    finished.append(sequence)
        self.scheduler.commit(plan)
        self._drop(finished)
        return outputs + self._advance(searches, extended, profiling) if searches else outputs

    def _advance(self, searches: list[BeamSearch], extended: set[Sequence], profiling: bool) -> list[Output]:
        """Replace each search's beams by the next ones."""
        outputs: list[Output] = []
        forks: dict[Sequence, list[Sequence]] = {}
        for search in searches:
            children, reports = search.advance(profiling)
            forks |= children
            outputs += reports
            self._unfinished.add(search.samples)
            extended.update(beam.sequence for beam in search.samples)
        self.scheduler.fork(forks)
        self._unfinished.remove(forks)
        return outputs

    def _drop(self, sequences: list[Sequence]) -> None:
        self.scheduler.remove(sequences)
        self._unfinished.remove(sequences)


def _is_hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True
