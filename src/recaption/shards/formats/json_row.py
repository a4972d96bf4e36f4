"""A record of JSON or JSON Lines: its own text, and the value parsed from it."""

from collections.abc import Iterable
from typing import Any

from recaption.shards.formats import json_text, paths
from recaption.shards.formats.base import ABSENT, Cell, Output

Parents = tuple[dict[str, Any], ...]
"""The objects around a nested record, innermost first."""


class JsonRow:
    __slots__ = ("_parents", "_value", "ascii_only", "fault", "name", "text")

    def __init__(
        self,
        text: str,
        value: object,
        name: str | None = None,
        parents: Parents = (),
        fault: str | None = None,
    ) -> None:
        self.text, self.name, self.fault = text, name, fault
        self.ascii_only = False
        if isinstance(value, dict):
            self._value, self._parents = value, parents
        else:
            self._value, self._parents = {}, ()
            self.fault = fault or "not a JSON object"

    def field_names(self) -> Iterable[str]:
        return dict.fromkeys(name for value in (self._value, *self._parents) for name in value).keys()

    def get(self, path: str) -> object:
        found = self._value.get(path, ABSENT)
        if found is ABSENT and (self._parents or "." in path):
            for value in (self._value, *self._parents):
                if (found := paths.lookup(value, path)) is not ABSENT:
                    break
        return found

    def cell(self, path: str) -> Cell | None:
        steps = paths.find(self._value, path)
        if steps is None:
            return None
        start, end, position = json_text.locate(self.text, steps)
        return Cell(self.text[start:end], position)

    def put(self, path: str, value: Output | Cell | None) -> None:
        found = paths.find(self._value, path)
        if self.fault or (value is None and not found):
            return
        steps = found or paths.place(self._value, path) or (path,)
        name, holder = steps[-1], paths.follow(self._value, steps[:-1])
        if value is None and isinstance(name, int):
            value = Cell("null", name)  # Taking an item out would renumber the rest.
        start, end, _ = json_text.locate(self.text, steps[:-1])
        text = self.text[start:end]
        if value is None:
            text = json_text.removed(text, name)
            del holder[name]
        else:
            if found:
                text = json_text.replaced(text, name, value, self.ascii_only)
            else:
                text = json_text.added(text, str(name), value, self.ascii_only)
            holder[name] = json_text.decode(value.literal)[0] if isinstance(value, Cell) else value
        self.text = self.text[:start] + text + self.text[end:]


Piece = str | JsonRow
"""A file is its rows and the text between them."""
