"""The local engine as a `Generator`."""

import dataclasses
import logging
from collections.abc import Hashable, Iterable

from recaption.conv_templates.prompts import ChatPrompts, Turns
from recaption.engine import EngineArgs, SamplingParams
from recaption.engine.llm_engine import LLMEngine
from recaption.errors import InputError
from recaption.rewrite.generator import ChatRequest, Completion, Message

# No token is longer, so a prompt of more characters than this a position is refused without tokenizing it.
_MAX_TOKEN_CHARACTERS = 256


class LocalGenerator:
    def __init__(self, args: EngineArgs) -> None:
        self._engine = LLMEngine(dataclasses.replace(args, ifb_mode=True, omit_prompt=True))
        self._prompts = ChatPrompts(str(args.model), self._engine.tokenizer)
        if name := self._prompts.built_in_name:
            logging.getLogger("recaption").warning("%s has no chat template; using %s", args.model, name)
        self._max_num_seqs = args.max_num_seqs
        self._prompt_tokens: dict[Hashable, int] = {}
        self._refused: list[Completion] = []

    @property
    def capacity(self) -> int:
        return 2 * self._max_num_seqs

    def describe(self) -> str:
        return self._engine.describe()

    def render(self, messages: tuple[Message, ...]) -> str:
        return self._prompts.text(_turns(messages))

    def submit(self, key: Hashable, request: ChatRequest) -> None:
        limit = self._engine.model_config.max_model_len
        characters = sum(len(message.content) for message in request.messages)
        if characters > limit * _MAX_TOKEN_CHARACTERS:
            detail = f"the prompt has {characters:,} characters, and the context holds {limit:,} tokens"
            self._refused.append(Completion(key, "", "too_long", detail=detail))
            return
        tokens = self._prompts.tokens(_turns(request.messages))
        params = SamplingParams(
            temperature=request.temperature,
            max_tokens=request.max_new_tokens,
            seed=request.seed,
            stop=self._prompts.stop,
            stop_token_ids=self._prompts.stop_token_ids,
        )
        try:
            queued = self._engine.add_request(key, None, params, tokens)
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


def _turns(messages: tuple[Message, ...]) -> Turns:
    return ((message.role, message.content) for message in messages)
