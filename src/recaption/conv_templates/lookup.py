"""Find a model's template: its own if it has one, otherwise a guess from its path."""

import functools
import re
from pathlib import Path
from typing import Any

from recaption.conv_templates.builtin import BUILT_IN
from recaption.conv_templates.conversation import Conversation
from recaption.errors import InputError
from recaption.models import files
from recaption.models.tokenizer import load_tokenizer

_OWN_PREFIX = "model:"
_GUESSES = (
    (r"(?<![a-z])yi(?![a-z])", "Yi-34b-chat"),
    (r"qwen", "qwen-7b-chat"),
    (r"vicuna", "vicuna_v1.1"),
    (r"llama[-_]?3(?![0-9b])", "llama-3"),
    (r"llama", "llama-2"),
)


def get_conv_template_name(model_path: str) -> str:
    """A name for `get_conv_template`. A model with its own chat template gets `model:` and its path."""
    try:
        folder = files.locate(str(model_path), weights=False)
    except InputError:
        return _guess(str(model_path))
    return f"{_OWN_PREFIX}{model_path}" if _has_chat_template(folder) else _guess(str(model_path))


def get_conv_template(name: str) -> Conversation:
    """A fresh conversation. Raises KeyError for an unknown name."""
    if name.startswith(_OWN_PREFIX):
        model = name.removeprefix(_OWN_PREFIX)
        return template_for(model, _tokenizer(files.locate(model, weights=False).resolve()))
    return BUILT_IN[name].copy()


def template_for(model: str, tokenizer: Any) -> Conversation:
    """A fresh conversation for a model whose tokenizer is at hand."""
    if not tokenizer.chat_template:
        return BUILT_IN[_guess(model)].copy()

    def render(chat: Conversation) -> str:
        turns = [{"role": "system", "content": chat.system_message}] if chat.system_message else []
        is_open = bool(chat.messages) and not chat.messages[-1][1] and chat.messages[-1][0] == "assistant"
        closed = chat.messages[:-1] if is_open else chat.messages
        turns += [{"role": str(role), "content": text or ""} for role, text in closed]
        return str(tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=is_open))

    eos = tokenizer.eos_token_id
    return Conversation(
        f"{_OWN_PREFIX}{model}",
        ("user", "assistant"),
        render,
        stop_str=tokenizer.eos_token,
        stop_token_ids=None if eos is None else [eos],
    )


# Scripts ask for a fresh conversation for each prompt.
_tokenizer = functools.lru_cache(maxsize=4)(load_tokenizer)


def _has_chat_template(folder: Path) -> bool:
    config = folder / "tokenizer_config.json"
    in_config = config.exists() and bool(files.read_json(config).get("chat_template"))
    return in_config or (folder / "chat_template.jinja").exists()


def _guess(model_path: str) -> str:
    """The model's own name counts for more than the folders above it."""
    for part in reversed(model_path.lower().split("/")):
        for pattern, name in _GUESSES:
            if re.search(pattern, part):
                return name
    return "zero_shot"
