"""A `ChatRequest` as the body of an OpenAI request."""

import re
from typing import Any

from recaption.rewrite.generator import ChatRequest, Message
from recaption.rewrite.remote.pictures import Encoded

# The first character of what would be a control token, or a picture's place, to some model.
_CONTROL_OPENING = re.compile(
    r"<(?=[|\uff5c][^\s<>]{1,60}>|[^\s<>]{1,60}\|>|/?s>|</?SYS>>|__\w+__>|row_\d+_col_\d+>|/?(?:unk|pad|[be]os"
    r"|think|tool_\w+|image\w*|img|video|audio|global-img|(?:start|end)_of_\w+|fake_token_\w+)>)"
    r"|\[(?=/?(?:INST|SYSTEM_PROMPT|THINK|TOOL_\w+|AVAILABLE_TOOLS|IMG\w*|gMASK)\])"
)
_BYTES_A_TOKEN, _TOKENS_A_TURN = 3.5, 6  # English has over 4 bytes a token, so this errs towards too many.
_SHORT_SEEDS = 1 << 31  # llama.cpp's have 32 bits, and all ones means a random one.


def spells_control_token(request: ChatRequest) -> bool:
    return any(each.role == "user" and _CONTROL_OPENING.search(each.content) for each in request.messages)


def text_of(message: Message) -> str:
    """A server tokenizes a whole prompt at once. A space keeps a user's text from ending its turn."""
    return _CONTROL_OPENING.sub(r"\g<0> ", message.content) if message.role == "user" else message.content


def estimate_tokens(request: ChatRequest) -> int:
    size = sum(len(message.content.encode(errors="replace")) for message in request.messages)
    return round(size / _BYTES_A_TOKEN) + (0 if request.raw else _TOKENS_A_TURN * len(request.messages))


def prompt_fields(request: ChatRequest) -> dict[str, Any]:
    if request.raw:
        return {"prompt": "".join(map(text_of, request.messages))}
    return {"messages": [{"role": each.role, "content": _content(each)} for each in request.messages]}


def sampling_fields(request: ChatRequest, software: str) -> dict[str, Any]:
    """Known servers have sampling defaults of their own, which are turned off. Others may refuse a field
    that OpenAI lacks, and so get one only if the recipe needs it."""
    fields: dict[str, Any] = {
        "max_tokens": request.max_new_tokens,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "seed": request.seed if software == "recaption" else request.seed % _SHORT_SEEDS,
    }
    if request.stop:
        fields["stop"] = list(request.stop)
    if software == "llamacpp":
        fields |= {"top_k": 0, "min_p": 0.0, "repeat_penalty": request.repetition_penalty}
    elif software in ("vllm", "sglang"):
        fields |= {"top_k": -1, "min_p": 0.0, "repetition_penalty": request.repetition_penalty}
    elif request.repetition_penalty != 1:
        fields["repetition_penalty"] = request.repetition_penalty
    return fields


def data_urls(message: Message) -> list[str]:
    urls: list[str] = []
    for each in message.media:
        assert isinstance(each, Encoded), "media must come from this generator's `prepare`"
        urls += each.urls
    return urls


def _content(message: Message) -> str | list[dict[str, Any]]:
    if not message.media:
        return text_of(message)
    pictures = [{"type": "image_url", "image_url": {"url": url}} for url in data_urls(message)]
    return [*pictures, {"type": "text", "text": text_of(message)}]
