"""Take off what a model wraps around its answer. No word of the answer itself is changed."""

import re

_SPECIAL = (
    r"<[|\uff5c][^\s<>|\uff5c]{1,40}[|\uff5c]>|</?s>|<(?:unk|pad|bos|eos|(?:start|end)_of_turn)>|\[/?INST\]"
)
_SPECIAL_TOKENS = re.compile(rf" ?(?:{_SPECIAL})")
_LAST_SPECIAL_TOKEN = re.compile(rf"(?:{_SPECIAL})\Z")
_THOUGHT_END = re.compile(r"</think(?:ing)?>")
_THOUGHT_START = re.compile(r"<think(?:ing)?>")
_ANSWER_WORD = r"(?:caption|summary|sentence|description|answer|rewrite|version|output|result|response|pairs)"
_LABEL_WORD = r"(?:the|a|my|new|final|short|shorter|concise|image|rewritten|revised|merged|fused|one|single)"
_PREAMBLE = re.compile(
    r"(?:(?:sure|certainly|of course|okay|ok|absolutely)(?:[,!.]|(?=:))\s*)?[*#\s]*"
    rf"(?:(?:here(?: is| are|['\u2019]s)|below is)\b[^:\n]{{0,80}}?\b{_ANSWER_WORD}s?\b[^:\n]{{0,80}}"
    rf"|here (?:it is|you go)|(?:{_LABEL_WORD}[ -]){{0,3}}{_ANSWER_WORD}(?: is)?)\**:\**\s*"
    r"|(?:sure|certainly|of course|okay|absolutely)[!:]\s+",
    re.IGNORECASE,
)
_FENCED = re.compile(r"```\w*\n(.*?)\n?```", re.DOTALL)
_WRAPPERS = ('""', "''", "\u201c\u201d", "\u2018\u2019", "\u00ab\u00bb", "\u300c\u300d", "``", "**")


def clean_source(text: str) -> str:
    """A first stage that stores its output raw leaves its stop token at the end."""
    text = text.strip()
    for _ in range(256):  # Padding may follow it.
        if not (token := _LAST_SPECIAL_TOKEN.search(text, max(0, len(text) - 48))):
            break
        text = text[: token.start()].rstrip()
    return text


def clean_answer(text: str) -> str:
    text = _THOUGHT_START.split(_THOUGHT_END.split(text)[-1])[0]
    text = _unwrap(_SPECIAL_TOKENS.sub("", text).strip())
    if preamble := _PREAMBLE.match(text):
        text = _unwrap(text[preamble.end() :])
    return text


def _unwrap(text: str) -> str:
    if fenced := _FENCED.fullmatch(text):
        return fenced[1].strip()
    for opening, closing in map(tuple, _WRAPPERS):
        body, stop = (text[:-1], ".") if text.endswith(closing + ".") else (text, "")
        if len(body) > 1 and body[0] == opening and body[-1] == closing:
            inner = body.strip("*") if opening == "*" else body[1:-1].strip()
            if not _closes_early(inner, opening, closing):
                return inner + ("" if inner.endswith((".", "!", "?")) else stop)
    return text


def _closes_early(inner: str, opening: str, closing: str) -> bool:
    """As in: "Stop" is painted above "Go"."""
    for mark in re.finditer(f"[{re.escape(opening + closing)}]", inner):
        before, after = inner[max(0, mark.start() - 1) : mark.start()], inner[mark.end() : mark.end() + 1]
        if not (closing in "'\u2019" and before.isalpha() and after.isalpha()):
            return mark[0] == closing and (opening != closing or bool(before.strip(" (")))
    return False
