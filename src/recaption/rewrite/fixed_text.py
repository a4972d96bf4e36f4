"""Tell when a caption was taken from the prompt's fixed text and not from its source."""

from collections.abc import Iterable, Iterator

from recaption.rewrite.grounding import FUNCTION_WORDS, Source
from recaption.rewrite.text import terms

_RUN, _FEWEST_NEW = 5, 3


class FixedText:
    def __init__(self, instruction: str, examples: Iterable[tuple[str, str]]) -> None:
        """Each example is a source and an answer."""
        self._runs = set(_runs(instruction))
        self._facts: dict[str, None] = {}
        for source, answer in examples:
            self._runs.update(_runs(source), _runs(answer))
            taken = filter(Source(source).has, terms(answer))
            self._facts |= dict.fromkeys(term for term in taken if term not in FUNCTION_WORDS)

    def copied_in(self, caption: str, source: Source) -> str | None:
        """A stock phrase proves nothing, so a run counts only if it brings in words that the source lacks."""
        for run in filter(self._runs.__contains__, _runs(caption)):
            if sum(term not in FUNCTION_WORDS and not source.has(term) for term in run) >= _FEWEST_NEW:
                return " ".join(run)
        return None

    def facts_foreign_to(self, source: Source, among: Iterable[str] | None = None) -> tuple[str, ...]:
        """The words that the examples' answers take from their own sources, and that this one lacks.

        Small models slip them in: after an example of a bronze statue, a wooden one turns bronze.
        """
        facts = self._facts if among is None else filter(self._facts.__contains__, among)
        return tuple(term for term in facts if not source.has(term))


def _runs(text: str) -> Iterator[tuple[str, ...]]:
    words = terms(text)
    return zip(*(words[start:] for start in range(_RUN)), strict=False)
