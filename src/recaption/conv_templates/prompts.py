"""Turns chats into token ids in which the messages' text stays text."""

from collections.abc import Iterable
from typing import Any

from recaption.conv_templates.lookup import template_for
from recaption.models.tokenizer import TextCodec

Turns = Iterable[tuple[str, str]]
"""(role, text) pairs, with the roles `system`, `user` and `assistant`."""


class ChatPrompts:
    def __init__(self, model: str, tokenizer: Any) -> None:
        self._codec, self._template = TextCodec(tokenizer), template_for(model, tokenizer)
        self.built_in_name = None if tokenizer.chat_template else self._template.name
        # A guessed template's ids may be ordinary words to this tokenizer.
        control, stop = self._codec.control_ids, self._template.stop_str
        named = {*(self._template.stop_token_ids or ()), control.get(stop or "")}
        self.stop_token_ids = [token for token in control.values() if token in named]
        self.stop = None if stop in control else stop

    def text(self, turns: Turns) -> str:
        return self._codec.unshield(self._shielded(turns))

    def tokens(self, turns: Turns) -> list[int]:
        # A model's own template writes all the special tokens that it wants.
        return self._codec.encode_shielded(self._shielded(turns), add_special_tokens=bool(self.built_in_name))

    def _shielded(self, turns: Turns) -> str:
        chat = self._template.copy()
        user, assistant = chat.roles
        for role, text in turns:
            if role == "system":
                chat.set_system_message(self._codec.shield(text))
            else:
                chat.append_message(user if role == "user" else assistant, self._codec.shield(text))
        chat.append_message(assistant, None)
        return chat.get_prompt()
