"""`Rewriter`: keyed captions in, keyed results out."""

import os
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from recaption.engine.args import DEFAULT_MODEL, EngineArgs
from recaption.rewrite.checks import check_answer, check_source
from recaption.rewrite.generator import ChatRequest, Completion, Generator
from recaption.rewrite.recipe import DEFAULT_MAX_NEW_TOKENS, DEFAULT_PROMPT, Recipe

REMEMBERED_PROMPTS = 16_384
_KEYS_PER_REQUEST = 16  # Bounds memory when a long stream repeats one caption.


@dataclass(frozen=True)
class Result:
    """A caption's rewrite, or the reason why it has none."""

    key: Any
    text: str | None
    reason: str | None = None
    detail: str = ""

    @property
    def ok(self) -> bool:
        return self.reason is None


class Rewriter:
    """Rewrites captions with one model and one prompt. Not thread-safe.

    `model` is a hub name, a folder, `EngineArgs` or any `Generator`. It loads when a caption first needs it.

    >>> for result in Rewriter().rewrite({"dog": "A long caption of a dog..."}):
    ...     print(result.key, result.text if result.ok else result.reason)
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | EngineArgs | Generator = DEFAULT_MODEL,
        *,
        prompt: str = DEFAULT_PROMPT,
        max_new_tokens: int = DEFAULT_MAX_NEW_TOKENS,
        temperature: float = 0.0,
        seed: int = 0,
        checks: bool = True,
    ) -> None:
        self._model = EngineArgs(os.fspath(model)) if isinstance(model, str | os.PathLike) else model
        self._recipe = Recipe(prompt, max_new_tokens, temperature, seed)
        self._checks = checks
        self._waiting: dict[ChatRequest, list[Hashable]] = {}  # A request is its own key at the generator.
        self._ready: list[Result] = []
        self._remembered: OrderedDict[ChatRequest, Result] = OrderedDict()
        self._in_flight = 0

    def rewrite(
        self, captions: Mapping[Any, object] | Iterable[tuple[Hashable, object] | str]
    ) -> Iterator[Result]:
        """Yield one result a caption, as they finish.

        `captions` is a mapping, or a stream of (key, caption) pairs, or of texts, whose keys are then their
        positions. It is read only as fast as the model works. Closing the iterator aborts what is in flight.
        """
        if isinstance(captions, str):
            raise TypeError("rewrite() takes many captions: put this one in a list")
        if self._in_flight:
            raise RuntimeError("this Rewriter is busy: finish or close its earlier stream first")
        try:
            for index, item in enumerate(captions.items() if isinstance(captions, Mapping) else captions):
                key, caption = item if isinstance(item, tuple) else (index, item)
                self.submit(key, caption)
                while not self.has_room:
                    yield from self.poll()
            while self._in_flight:
                yield from self.poll()
        finally:
            self.abort()

    def load(self) -> Generator:
        """Load the model now, if it is not loaded, and return it."""
        if isinstance(self._model, EngineArgs):
            from recaption.rewrite.local import LocalGenerator  # Imports torch.

            self._model = LocalGenerator(self._model)
        return self._model

    def render(self, caption: str) -> str:
        """The prompt for this caption, as the model reads it."""
        return self.load().render(self._recipe.messages(caption))

    @property
    def in_flight(self) -> int:
        """How many captions were submitted, and not yet returned by `poll`."""
        return self._in_flight

    @property
    def has_room(self) -> bool:
        """Whether another `submit` would help to keep the model busy."""
        capacity = 1 if isinstance(self._model, EngineArgs) else self._model.capacity
        return len(self._waiting) < capacity and self._in_flight < capacity * _KEYS_PER_REQUEST

    def submit(self, key: Hashable, caption: object, attempt: int = 1) -> None:
        """Queue a caption. Attempts after the first are sampled, each with a seed of its own."""
        if failure := check_source(caption):
            self._ready.append(Result(key, None, *failure))
        elif (request := self._recipe.request(str(caption), attempt)) in self._remembered:
            self._remembered.move_to_end(request)
            self._ready.append(replace(self._remembered[request], key=key))
        elif request in self._waiting:
            self._waiting[request].append(key)
        else:
            self.load().submit(request, request)
            self._waiting[request] = [key]
        self._in_flight += 1

    def poll(self) -> list[Result]:
        """Return the results that are ready, or else run the model one step and return what that ends."""
        if self._waiting and not self._ready:
            for completion in self.load().poll():
                self._finish(completion)
        results, self._ready = self._ready, []
        self._in_flight -= len(results)
        return results

    def abort(self) -> None:
        """Forget everything in flight."""
        requests, self._waiting, self._ready, self._in_flight = list(self._waiting), {}, [], 0
        if requests:
            self.load().abort(requests)

    def _finish(self, completion: Completion) -> None:
        request = completion.key
        assert isinstance(request, ChatRequest)
        failure = check_answer(completion, strict=self._checks)
        result = Result(None, None, *failure) if failure else Result(None, completion.text.strip())
        self._ready += (replace(result, key=key) for key in self._waiting.pop(request))
        # An error may pass, and an over-long caption is cheap to refuse but large to keep.
        if completion.finish_reason in ("stop", "length"):
            self._remembered[request] = result
            if len(self._remembered) > REMEMBERED_PROMPTS:
                self._remembered.popitem(last=False)
