"""Lead a model to end its one sentence within the budget, at a place where it could end it anyway."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from recaption.engine.params import ArrayProcessor
from recaption.engine.sampler import Logits
from recaption.rewrite.budget import Budget
from recaption.rewrite.clean import clean_answer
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
        self.full_stops = self._last_tokens(tokenizer, (".", "\u3002", "\u0964"))
        self.quoted_stops = self._last_tokens(tokenizer, ('."', '".', ".\u201d"))

    def _last_tokens(self, tokenizer: Any, endings: Collection[str]) -> list[int]:
        last = {ending: tokenizer.encode(f"a{ending}", add_special_tokens=False)[-1] for ending in endings}
        return [token for ending, token in last.items() if self.decode([token]) == ending]


class OneSentence(ArrayProcessor):
    """Two rules: favour a full stop more as the budget runs out, and never begin a second sentence."""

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
        return len(sentences(clean_answer(extended + "A" * (not extended[-1].isalnum())))) > 1
