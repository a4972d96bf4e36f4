"""A chat in progress, which renders itself as a prompt."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass
class Conversation:
    name: str
    roles: tuple[str, str]
    _render: Callable[["Conversation"], str] = field(repr=False)
    system_message: str = ""
    messages: list[list[str | None]] = field(default_factory=list)
    """[role, text] pairs. A text of "" or None is the open turn, which the model completes."""
    sep: str = ""
    sep2: str | None = None
    stop_str: str | None = None
    stop_token_ids: list[int] | None = None

    def append_message(self, role: str, message: str | None) -> None:
        self.messages.append([role, message])

    def update_last_message(self, message: str) -> None:
        self.messages[-1][1] = message

    def set_system_message(self, system_message: str) -> None:
        self.system_message = system_message

    def get_prompt(self) -> str:
        return self._render(self)

    def copy(self) -> "Conversation":
        return dataclasses.replace(
            self,
            messages=[list(message) for message in self.messages],
            stop_token_ids=None if self.stop_token_ids is None else list(self.stop_token_ids),
        )
