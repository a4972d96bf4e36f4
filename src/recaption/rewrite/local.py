"""The local engine as a `Generator`."""

import dataclasses
import logging
from collections.abc import Hashable, Iterable

from recaption.conv_templates.prompts import ChatPrompts, Turns
from recaption.engine import EngineArgs, SamplingParams
from recaption.engine.llm_engine import LLMEngine
from recaption.errors import InputError
from recaption.rewrite.generator import ChatRequest, Completion, Message
from recaption.rewrite.steering import OneSentence, Vocabulary

# No token is longer, so a prompt of more characters than this a position is refused without tokenizing it.
_MAX_TOKEN_CHARACTERS = 256


class LocalGenerator:
    def __init__(self, args: EngineArgs) -> None:
        self._engine = LLMEngine(dataclasses.replace(args, ifb_mode=True, omit_prompt=True))
        self._prompts = ChatPrompts(str(args.model), self._engine.tokenizer)
        if name := self._prompts.built_in_name:
            logging.getLogger("recaption").warning("%s has no chat template; using %s", args.model, name)
        ends = [*self._prompts.stop_token_ids, self._engine.tokenizer.eos_token_id]
        self._vocabulary = Vocabulary(self._engine.tokenizer, ends[0])
        self._max_num_seqs = args.max_num_seqs
        self._prompt_tokens: dict[Hashable, int] = {}
        self._refused: list[Completion] = []

    @property
    def capacity(self) -> int:
        return 2 * self._max_num_seqs

    def describe(self) -> str:
        return self._engine.describe()

    def render(self, request: ChatRequest) -> str:
        if request.raw:
            return "".join(message.content for message in request.messages)
        return self._prompts.text(_turns(request.messages))

    def fits(self, request: ChatRequest, max_prompt_tokens: int | None) -> bool:
        context = self._engine.model_config.max_model_len
        limit = min(context - min(request.max_new_tokens, context // 2), max_prompt_tokens or context)
        return _characters(request) <= limit * _MAX_TOKEN_CHARACTERS and len(self._tokens(request)) <= limit

    def submit(self, key: Hashable, request: ChatRequest) -> None:
        limit = self._engine.model_config.max_model_len
        if (characters := _characters(request)) > limit * _MAX_TOKEN_CHARACTERS:
            detail = f"the prompt has {characters:,} characters, and the context holds {limit:,} tokens"
            self._refused.append(Completion(key, "", "too_long", detail=detail))
            return
        tokens = self._tokens(request)
        try:
            queued = self._engine.add_request(key, None, self._params(request), tokens)
        except InputError as error:
            self._refused.append(Completion(key, "", "error", detail=str(error)))
            return
        if queued:
            self._prompt_tokens[key] = len(tokens)
        else:
            detail = f"the prompt has {len(tokens):,} tokens, and the context holds {limit:,}"
            self._refused.append(Completion(key, "", "too_long", detail=detail))

    def poll(self) -> list[Completion]:
        if self._refused:
            refused, self._refused = self._refused, []
            return refused
        return [
            Completion(
                output["key"],
                output["text"],
                output["finish_reason"],
                self._prompt_tokens.pop(output["key"]),
                len(output["token_ids"]),
                output.get("error", ""),
            )
            for output in self._engine.step()
            if output["finished"]
        ]

    def abort(self, keys: Iterable[Hashable]) -> None:
        gone = set(keys)
        self._engine.abort_request(gone)
        self._refused = [completion for completion in self._refused if completion.key not in gone]
        for key in gone:
            self._prompt_tokens.pop(key, None)

    def _tokens(self, request: ChatRequest) -> list[int]:
        encode = self._prompts.raw_tokens if request.raw else self._prompts.tokens
        return encode(_turns(request.messages))

    def _params(self, request: ChatRequest) -> SamplingParams:
        budget, turn_end = request.one_sentence_within, None if request.raw else self._prompts.stop
        return SamplingParams(
            temperature=request.temperature,
            top_p=request.top_p,
            repetition_penalty=request.repetition_penalty,
            num_beams=request.num_beams,
            max_tokens=request.max_new_tokens,
            seed=request.seed,
            stop=[*request.stop, *filter(None, [turn_end])],
            stop_token_ids=self._prompts.stop_token_ids,
            logits_processors=None if budget is None else [OneSentence(budget, self._vocabulary)],
        )


def _characters(request: ChatRequest) -> int:
    return sum(len(message.content) for message in request.messages)


def _turns(messages: tuple[Message, ...]) -> Turns:
    return ((message.role, message.content) for message in messages)
