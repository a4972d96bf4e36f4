"""Turns chats into token ids in which the messages' text stays text."""

from collections.abc import Iterable
from typing import Any

from recaption.conv_templates.lookup import template_for
from recaption.errors import InputError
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
        self._takes_system = self._shows_system_turn()

    def text(self, turns: Turns) -> str:
        return self._codec.unshield(self._shielded(turns))

    def tokens(self, turns: Turns) -> list[int]:
        # A model's own template writes all the special tokens that it wants.
        return self._codec.encode_shielded(self._shielded(turns), add_special_tokens=bool(self.built_in_name))

    def raw_tokens(self, pieces: Turns) -> list[int]:
        """Join texts with no template. Only the `system` ones may spell control tokens."""
        joined = "".join(text if role == "system" else self._codec.shield(text) for role, text in pieces)
        return self._codec.encode_shielded(joined, add_special_tokens=True)

    def _shows_system_turn(self) -> bool:
        """Some templates refuse one, and some drop it without a word."""
        try:
            return "SYSTEM TEXT" in self._render([("system", "SYSTEM TEXT"), ("user", "?")])
        except InputError:
            return False

    def _shielded(self, turns: Turns) -> str:
        turns = list(turns)
        if not self._takes_system and [role for role, _ in turns[:2]] == ["system", "user"]:
            turns[:2] = [("user", f"{turns[0][1]}\n\n{turns[1][1]}")]
        return self._render(turns)

    def _render(self, turns: Turns) -> str:
        chat = self._template.copy()
        user, assistant = chat.roles
        for role, text in turns:
            if role == "system":
                chat.set_system_message(self._codec.shield(text))
            else:
                chat.append_message(user if role == "user" else assistant, self._codec.shield(text))
        chat.append_message(assistant, None)
        return chat.get_prompt()
