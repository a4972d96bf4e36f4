"""Why a row gets no caption: a source that cannot be sent, or an answer that must not ship."""

import re
from typing import NamedTuple

from recaption.rewrite.generator import Completion

MAX_CAPTION_CHARS = 1_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


class Failure(NamedTuple):
    reason: str  # A fixed word, for programs.
    detail: str


def has_lone_surrogate(text: str) -> bool:
    return not text.isascii() and bool(_SURROGATE.search(text))


def check_source(caption: object) -> Failure | None:
    if caption is None:
        return Failure("null", "the caption is null")
    if not isinstance(caption, str):
        return Failure("not_text", "the caption is not text")
    if not caption.strip():
        return Failure("blank", "the caption is blank")
    if len(caption) > MAX_CAPTION_CHARS:
        return Failure(
            "too_long", f"the caption has {len(caption)} characters; the limit is {MAX_CAPTION_CHARS}"
        )
    if has_lone_surrogate(caption):
        return Failure("invalid_unicode", "the caption holds half of a surrogate pair")
    return None


def check_answer(completion: Completion, *, strict: bool) -> Failure | None:
    """Without `strict`, any text passes that is not empty."""
    if completion.finish_reason in ("too_long", "error"):
        return Failure(completion.finish_reason, completion.detail)
    if not completion.text.strip():
        return Failure("empty", "the model wrote nothing")
    if strict and completion.finish_reason == "length":
        return Failure("cut_off", f"the model had not finished after {completion.new_tokens} tokens")
    return None
