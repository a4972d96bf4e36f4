"""The parts of OpenAI's answers that we read. A server's JSON is trusted for nothing."""

from dataclasses import dataclass
from typing import Any

from recaption.rewrite.remote.faults import Setback
from recaption.rewrite.text import has_lone_surrogate

CHAT, COMPLETIONS, MODELS = "/chat/completions", "/completions", "/models"
SOFTWARE = ("vllm", "sglang", "llamacpp", "recaption")
_BROKEN_OFF = ("abort", "error")  # As vLLM and SGLang end what they gave up on.


@dataclass(frozen=True)
class Card:
    """What a server's list of models says of ours."""

    software: str = ""
    """One of SOFTWARE, each of which gives its name as the model's owner. Empty for any other."""
    context: int | None = None


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: str
    prompt_tokens: int
    new_tokens: int


def dig(value: Any, *path: Any) -> Any:
    """None where the path leads nowhere."""
    try:
        for step in path:
            value = value[step] if isinstance(value, dict | list) else None
    except (LookupError, TypeError):
        return None
    return value


def read_cards(listing: Any) -> dict[str, Card]:
    """By every name that a model goes by."""
    cards: dict[str, Card] = {}
    for entry in _list(dig(listing, "data")):
        context = _count(dig(entry, "max_model_len")) or _count(dig(entry, "meta", "n_ctx"))
        owner = dig(entry, "owned_by")
        card = Card(owner if owner in SOFTWARE else "", context or None)
        for name in filter(None, map(_text, (dig(entry, "id"), *_list(dig(entry, "aliases"))))):
            cards[name] = cards[name.removesuffix(":latest")] = card  # Ollama's tag may be left out.
    return cards


def read_answer(answer: Any) -> Answer:
    choice = dig(answer, "choices", 0)
    message = dig(choice, "message")
    # A chat's content is null if the model only thought.
    text = (message.get("content") or "") if isinstance(message, dict) else dig(choice, "text")
    if not isinstance(text, str):
        raise Setback("answered with something that is not a completion")
    counts = (_count(dig(answer, "usage", each)) for each in ("prompt_tokens", "completion_tokens"))
    return Answer(mended(text), _finish_reason(choice), *counts)


def read_event(event: Any) -> tuple[str, str]:
    """A stream's next text, with any thinking that the server split off, and why it ends here, if it does."""
    choice = dig(event, "choices", 0)
    if isinstance(delta := dig(choice, "delta"), dict):
        thought = delta.get("reasoning_content") or delta.get("reasoning")
        return _text(thought) + _text(delta.get("content")), _finish_reason(choice)
    return _text(dig(choice, "text")), _finish_reason(choice)


def mended(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no file or tokenizer takes."""
    if not has_lone_surrogate(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _finish_reason(choice: Any) -> str:
    if (reason := _text(dig(choice, "finish_reason"))) in _BROKEN_OFF:
        raise Setback(f"ended the answer with {reason!r}")
    return reason


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _count(value: Any) -> int:
    return value if type(value) is int and value > 0 else 0
