"""Lead a model towards an answer that will pass its checks, while it writes."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from recaption.engine.params import ArrayProcessor, LogitsProcessor
from recaption.engine.sampler import Logits
from recaption.rewrite.budget import Budget
from recaption.rewrite.clean import clean_answer
from recaption.rewrite.generator import ChatRequest
from recaption.rewrite.text import CLOSERS, FULL_STOPS, count_words, is_quoting, sentences

LEAN_FROM, LEAN_FULLY_AT = 0.6, 0.85
"""The shares of the budget between which the full stop's bonus grows."""
MOST_BONUS = 4.0
"""In logits. A full stop that is over e^4, or 55, times less likely than the model's choice never wins."""
_FEWEST_WORDS = 3


class Vocabulary:
    """What steering needs to know of a tokenizer."""

    def __init__(self, tokenizer: Any, end_token: int | None) -> None:
        self.decode: Callable[[list[int]], str] = lambda ids: tokenizer.decode(ids, skip_special_tokens=False)
        self.end_token = end_token
        self._encode_word = functools.lru_cache(4096)(
            lambda word: tokenizer.encode(f"a {word}", add_special_tokens=False)[1:]
        )
        self.full_stops = self._last_tokens(tokenizer, (".", "\u3002", "\u0964"))
        self.quoted_stops = self._last_tokens(tokenizer, ('."', '".', ".\u201d"))

    def whole_words(self, words: Iterable[str]) -> list[int]:
        """The tokens that spell one of these words by themselves, in the middle of a sentence."""
        spellings = map(self._encode_word, words)
        return [tokens[0] for tokens in spellings if len(tokens) == 1]

    def _last_tokens(self, tokenizer: Any, endings: Collection[str]) -> list[int]:
        last = {ending: tokenizer.encode(f"a{ending}", add_special_tokens=False)[-1] for ending in endings}
        return [token for ending, token in last.items() if self.decode([token]) == ending]


def steering_for(request: ChatRequest, vocabulary: Vocabulary) -> list[LogitsProcessor]:
    processors: list[LogitsProcessor] = (
        [Avoid(vocabulary.whole_words(request.avoid))] if request.avoid else []
    )
    if request.one_sentence_within is not None:
        processors.append(OneSentence(request.one_sentence_within, vocabulary))
    return processors


class Avoid(ArrayProcessor):
    def __init__(self, tokens: list[int]) -> None:
        self._tokens = np.array(tokens, np.intp)

    def __call__(self, generated: list[int], logits: Logits) -> Logits:
        logits[self._tokens] = -np.inf
        return logits


class OneSentence(ArrayProcessor):
    """Favour a full stop where the model could end anyway, more as the budget runs out. Then end."""

    def __init__(self, budget: Budget, vocabulary: Vocabulary) -> None:
        self._budget, self._vocabulary = budget, vocabulary

    def __call__(self, generated: list[int], logits: Logits) -> Logits:
        if not generated:
            return logits
        words = self._vocabulary
        likeliest = int(logits.argmax())
        if words.end_token is not None and self._would_start_another(generated, likeliest):
            best = logits[likeliest]
            logits.fill(-np.inf)
            logits[words.end_token] = best
        elif self._budget and words.full_stops:
            stops = words.full_stops + words.quoted_stops
            if logits[stops].max() + 2 * MOST_BONUS > logits[likeliest]:  # Spares decoding at most steps.
                text = clean_answer(words.decode(generated))
                lean = (self._budget.share_used(text) - LEAN_FROM) / (LEAN_FULLY_AT - LEAN_FROM)
                if lean > 0 and not text.rstrip(CLOSERS).endswith(tuple(FULL_STOPS)):
                    logits[words.quoted_stops if is_quoting(text) else words.full_stops] += MOST_BONUS * min(
                        lean, 1
                    )
        return logits

    def _would_start_another(self, generated: list[int], following: int) -> bool:
        decode = self._vocabulary.decode
        if not decode(generated[-3:]).rstrip().rstrip(CLOSERS).endswith(tuple(FULL_STOPS)):
            return False
        text = clean_answer(decode(generated))
        if count_words(text) < _FEWEST_WORDS or is_quoting(text):
            return False
        extended = decode([*generated, following])
        # A token that is only white space does not show what follows, so take it for some name.
        return len(sentences(clean_answer(extended + "Name" * (not extended[-1].isalnum())))) > 1
