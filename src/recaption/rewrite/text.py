"""Words and sentences, in scripts with spaces and without."""

import itertools
import math
import re
import unicodedata
from collections.abc import Iterator

_IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"  # And kana.
_UNSPACED_LETTERS = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Burmese, Khmer.
_UNSPACED = _IDEOGRAPHS + _UNSPACED_LETTERS
_CHARACTERS_A_WORD = ((re.compile(f"[{_IDEOGRAPHS}]"), 2), (re.compile(f"[{_UNSPACED_LETTERS}]"), 5))
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}\u3000-\u303f\uff01-\uff0f\uff1a-\uff1f]+")
_INDIC = "\u0900-\u0963\u0966-\u0dff"  # Their vowel signs are not \w.
_TERM = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[{_INDIC}])+")
_ASCII_TO_TERMS = {code: chr(code).lower() if chr(code).isalnum() else " " for code in range(128)}
_ACCENT = re.compile("[\u0300-\u036f]")
_SURROGATE = re.compile("[\ud800-\udfff]")

# An opening mark follows no letter or digit, which leaves apostrophes and inches alone.
_QUOTED = re.compile(
    r"""(?<![A-Za-z0-9])(?:"[^"]{1,400}"|['\u2018](?:[^'\u2019]|(?<=\w)['\u2019](?=\w)){1,400}['\u2019](?!\w))"""
    r"|\u201e[^\u201c\u201d]{1,400}[\u201c\u201d]"
    r"|\u201c[^\u201d]{1,400}\u201d|\u00ab[^\u00bb]{1,400}\u00bb|\u300c[^\u300d]{1,400}\u300d"
)
_OPEN_QUOTATION = re.compile(r'(?<![A-Za-z0-9.,!?])"|[\u201c\u00ab\u300c]')
CLOSERS = "\"'\u201d\u2019\u00bb\u300d)]"
FULL_STOPS = ".!?\u3002\uff01\uff1f\u0964\u061f"
_POSSIBLE_END = re.compile(
    rf"(?P<stop>[.!?\u0964\u061f])(?P<closers>[{re.escape(CLOSERS)}]{{0,3}})\s+(?=\S)"
    r"|[\u3002\uff01\uff1f]\s*(?=\w)|\n\s*(?=\S)"
)
_LAST_WORD = re.compile(r"[\w.]*$")
_NEXT_WORD = re.compile(r"\W{0,3}(\w*)")


def word_set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_ABBREVIATIONS = word_set(
    """mr mrs ms dr prof sr jr st ste mt ft pt gen col capt lt sgt rev hon pres gov sen rep ave blvd rd hwy
    dept univ inc ltd co corp bros no nos vs etc approx est ca cf fig vol ed pp oz lb lbs sq tel
    jan feb mar apr jun jul aug sep sept oct nov dec misc v z bzw nr str sra srta dra av mme mlle
    \u0433 \u0443\u043b"""
)
_SENTENCE_OPENERS = word_set(
    "A An The It Its There This These Those They Their He She His Her In On At To Behind Above Below Two"
)


def has_lone_surrogate(text: str) -> bool:
    return not text.isascii() and bool(_SURROGATE.search(text))


def count_words(text: str) -> int:
    """What spaces separate. In a script without them, a word is a usual number of characters."""
    if text.isascii():
        return len(text.split())
    unspaced = sum(len(script.findall(text)) / length for script, length in _CHARACTERS_A_WORD)
    return len(_UNSPACED_RUN.sub(" ", text).split()) + math.ceil(unspaced)


def fold(text: str) -> str:
    """Without case, accents or width."""
    if text.isascii():
        return text.lower()
    return unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text))).casefold()


def terms(text: str) -> list[str]:
    """The folded words, without punctuation. In a script without spaces, each character is one."""
    return text.translate(_ASCII_TO_TERMS).split() if text.isascii() else _TERM.findall(fold(text))


def is_unspaced(term: str) -> bool:
    return not term.isascii() and bool(_UNSPACED_RUN.match(term))


def outside_quotes(text: str) -> str:
    """The same length of text, with what is quoted blanked out."""
    return _QUOTED.sub(lambda quoted: f'"{"_" * (len(quoted[0]) - 2)}"', text)


def quotations(text: str) -> list[str]:
    return [quoted[1:-1] for quoted in _QUOTED.findall(text)]


def is_quoting(text: str) -> bool:
    """Whether the text ends inside a quotation that began after its start."""
    return bool(_OPEN_QUOTATION.search(_QUOTED.sub("_", text), 1))


def sentences(text: str) -> list[str]:
    """Abbreviations, decimals and stops inside a quotation end no sentence. A new line does."""
    text = text.strip()
    starts = [0, *_sentence_starts(text), len(text)]
    return [text[start:end].strip() for start, end in itertools.pairwise(starts) if end > start]


def _sentence_starts(text: str) -> Iterator[int]:
    masked = outside_quotes(text)
    for end in _POSSIBLE_END.finditer(text):
        in_quotation = masked[end.end() - 1] == "_"
        if not in_quotation and (not end["stop"] or "\n" in end[0] or _ends_sentence(text, end)):
            yield end.end()


def _ends_sentence(text: str, end: re.Match[str]) -> bool:
    last, following = (
        _LAST_WORD.search(text, max(0, end.start() - 20), end.start()),
        _NEXT_WORD.match(text, end.end()),
    )
    before, after = last[0] if last else "", following[1] if following else ""
    if not after:
        return False
    if end["stop"] != "." or end["closers"]:  # As in: the Yahoo! logo, or: reads "Stop." in red.
        return not after[0].islower() and (after in _SENTENCE_OPENERS or not end["closers"])
    is_initial = (len(before) == 1 and before.isupper()) or (
        "." in before and len(before.rpartition(".")[2]) < 2
    )
    if is_initial or before.lower() in _ABBREVIATIONS:
        return after in _SENTENCE_OPENERS and not text.startswith(".", end.end() + len(after))
    return not after[0].islower() or len(before) > 3
