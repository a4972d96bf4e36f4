"""What the rest of the package needs of a file format."""

import enum
import json
from collections.abc import Collection, Mapping
from typing import NamedTuple, Protocol, TypeGuard


class Absent(enum.Enum):
    """The value of a field that a row does not have. JSON's null is None."""

    ABSENT = enum.auto()


ABSENT = Absent.ABSENT


class Cell(NamedTuple):
    """A value exactly as it was stored, to be put back: its JSON text and its place in the row."""

    literal: str
    position: int

    @property
    def value(self) -> object:
        return json.loads(self.literal, parse_int=float)


class Document(Protocol):
    """A shard's rows in memory. Whatever is not `put` is encoded exactly as it was read."""

    @property
    def rows(self) -> Collection[str]:
        """The rows' keys, in the file's order."""

    def fields(self, key: str) -> Mapping[str, object]:
        """A row's values. Only text is exact: numbers are approximate."""

    def cell(self, key: str, field: str) -> Cell | None: ...

    def put(self, key: str, field: str, value: str | Cell | None) -> None:
        """Set a field to new text, or to what it once held, or remove it."""

    def encode(self) -> bytes: ...


def is_text(value: object) -> TypeGuard[str]:
    return isinstance(value, str) and bool(value) and not value.isspace()
