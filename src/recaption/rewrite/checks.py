"""Why a caption must not ship."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from recaption.rewrite.budget import Budget
from recaption.rewrite.grounding import FUNCTION_WORDS, Source
from recaption.rewrite.text import is_unspaced, outside_quotes, sentences, terms

_FORMULA_STARTS = tuple("=+-@\t\r\uff1d\uff0b\uff0d\uff20")
_DANGLING = re.compile(
    r"(?:[,;:(]|(?<![\w-])(?:a|an|the|and|or|but|of|its|their|whose|featuring)\.?| with)\Z"
)
_REFUSAL = re.compile(
    r"\bI(?:'m| am) (?:\w+ )?(?:sorry|afraid|unable|not able)\b|\bI apologi[sz]e\b|\A(?:sorry|unfortunately),"
    r"|\bI (?:cannot|can not|can't|won't|will not|do not|don't|must|couldn't|could not) "
    r"(?:help|assist|provide|comply|fulfil+|create|generate|write|describe|see|view|do|have|summari[sz]e"
    r"|rewrite|answer|decline|refuse|complete|process|access|be able|caption|identify)\b"
    r"|\bas an? (?:AI|(?:large )?language model)(?= language|,| I\b| model| assistant)"
    r"|\bplease provide (?:the|a|an|more|me)\b|\bno (?:image|description|caption) (?:was |is )?provided\b"
    r"|\u6211(?:\u65e0\u6cd5|\u4e0d\u80fd)|\A\u5f88?\u62b1\u6b49|\A\u7533\u3057\u8a33",
    re.IGNORECASE,
)
_CHARACTER_LOOP = re.compile(r"(\S{1,8}?)\1{11}")
_LONGEST_PERIOD = 40
_COPIED_RUN = 5


class Failure(NamedTuple):
    reason: str  # A fixed word, for programs.
    detail: str


@dataclass(frozen=True)
class Checks:
    """A recipe's `[checks]`. Empty and cut-off answers are rejected whatever these say."""

    budget: Budget = field(default_factory=Budget)
    one_sentence: bool = False
    loop: bool = True
    refusal: bool = True
    formula: bool = True
    copied_prompt: bool = True
    min_overlap: float = 0.0
    names_and_numbers: bool = False

    def first_failure(self, text: str, source: Source | None, fixed_text: str) -> Failure | None:
        """`fixed_text` is the instruction and the worked examples. Without a source, less can be checked."""
        return next(self._failures(text, source, fixed_text), None)

    def _failures(self, text: str, source: Source | None, fixed_text: str) -> Iterator[Failure]:
        known, words = source or Source(""), terms(text)
        if self.refusal and (phrase := _refusal(text, known)):
            yield Failure("refusal", f"the model declined: {phrase!r}")
        if self.loop and (phrase := _loop(text, words, known)):
            yield Failure("loop", f"it keeps repeating {phrase[:60]!r}")
        if self.formula and text.startswith(_FORMULA_STARTS):
            yield Failure(
                "formula", f"a spreadsheet would take its first character, {text[0]}, for a formula"
            )
        if self.copied_prompt and (phrase := _copied(words, fixed_text, known)):
            yield Failure("copied_prompt", f"{phrase!r} is from the instruction or an example")
        if self.one_sentence and (count := len(sentences(text))) > 1:
            yield Failure("many_sentences", f"it has {count} sentences")
        if self.one_sentence and (end := _DANGLING.search(text, max(0, len(text) - 12))):
            yield Failure("cut_off", f"it ends in {end[0].strip()!r}")
        if excess := self.budget.excess(text):
            yield Failure("over_budget", f"it has {excess}")
        if source and self.min_overlap and (overlap := source.overlap(text)) < self.min_overlap:
            yield Failure("unrelated", f"only {overlap:.0%} of its words are in the source")
        if source and self.names_and_numbers and (new := source.lacks(text)):
            yield Failure("invented", f"the source lacks {', '.join(map(repr, new[:5]))}")


def _refusal(text: str, source: Source) -> str | None:
    """What is quoted, or what the source says too, is in the picture."""
    phrases = _REFUSAL.findall(outside_quotes(text).replace("\u2019", "'"))
    return next((phrase for phrase in phrases if not source.says(terms(phrase))), None)


def _loop(text: str, words: list[str], source: Source) -> str | None:
    for run in _CHARACTER_LOOP.finditer(text):
        if run[0] not in source.text:
            return run[1]
    if len(words) - len(set(words)) < 3:
        return None
    for period in range(1, min(_LONGEST_PERIOD, len(words) // 2) + 1):
        length = 0
        for end in range(period, len(words)):
            length = length + 1 if words[end] == words[end - period] else 0
            if length == max(period * (3 if period == 1 else 2 if period < 6 else 1), 3):
                repeated = words[end + 1 - length - period : end + 1]
                if not source.says(repeated):
                    return ("" if is_unspaced(repeated[0]) else " ").join(repeated[:period])
    [(sentence, times)] = Counter(sentences(text)).most_common(1)
    return sentence if times > 2 and len(terms(sentence)) > 3 else None


def _copied(words: list[str], fixed_text: str, source: Source) -> str | None:
    """A stock phrase proves nothing, so the run must bring in words that the source does not have."""
    fixed = _runs_of(fixed_text)
    for run in _runs(words):
        if run in fixed and sum(term not in FUNCTION_WORDS and not source.has(term) for term in run) > 2:
            return " ".join(run)
    return None


def _runs(words: list[str]) -> Iterator[tuple[str, ...]]:
    return zip(*(words[start:] for start in range(_COPIED_RUN)), strict=False)


@lru_cache(maxsize=64)
def _runs_of(text: str) -> frozenset[tuple[str, ...]]:
    return frozenset(_runs(terms(text)))
