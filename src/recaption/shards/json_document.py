"""The keyed JSON shard, `{"key": {"field": value, ...}, ...}`.

Edits are spliced into the file's own text and nothing else is serialized again. So numbers, escapes, key
order, indentation, line ends and encoding all survive, with no code for any of them.
"""

import codecs
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from recaption.shards.document import Cell
from recaption.shards.errors import BrokenShardError, ShardError

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # Before UTF-16, whose mark is a prefix of this one.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_SPACE = r"[ \t\n\r]*"
_PREAMBLE = re.compile(rf"\ufeff?{_SPACE}")
_BLANK = re.compile(_SPACE)
_COLON = re.compile(rf"{_SPACE}:{_SPACE}")
_COMMA = re.compile(rf"{_SPACE},{_SPACE}")
_OPEN = re.compile(rf"\{{{_SPACE}")
_CLOSE = re.compile(rf"{_SPACE}\}}")


def detect_encoding(data: bytes) -> str:
    """A codec that keeps a byte-order mark as a character, so that it is written back."""
    marked = (encoding for mark, encoding in _BYTE_ORDER_MARKS.items() if data.startswith(mark))
    return next(marked, None) or json.detect_encoding(data)


class JsonDocument:
    def __init__(self, data: bytes) -> None:
        """Raise BrokenShardError if `data` is not JSON, and ShardError if it is JSON but no shard."""
        self._encoding = detect_encoding(data)
        self._texts: dict[str, str] = {}
        self._values: dict[str, dict[str, object]] = {}
        self._gaps: list[str] = []  # The text before each row's value, and after the last.
        try:
            text = data.decode(self._encoding, "surrogatepass")
            self._split(text)
        except UnicodeDecodeError as error:
            raise BrokenShardError(f"not valid {self._encoding.upper()} at byte {error.start}") from error
        except json.JSONDecodeError as error:
            cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            raise BrokenShardError(f"not valid JSON: {cause}" if data else "the file is empty") from error
        except RecursionError as error:
            raise ShardError("its values are nested too deeply") from error
        self._escape_non_ascii = text.removeprefix("\ufeff").isascii()

    @property
    def rows(self) -> Collection[str]:
        return self._texts.keys()

    def fields(self, key: str) -> Mapping[str, object]:
        return self._values[key]

    def cell(self, key: str, field: str) -> Cell | None:
        if field not in self._values[key]:
            return None
        text = self._texts[key]
        position, member = next((i, m) for i, m in enumerate(_members(text, 0)) if m.name == field)
        return Cell(text[member.value_start : member.end], position)

    def put(self, key: str, field: str, value: str | Cell | None) -> None:
        text, values = self._texts[key], self._values[key]
        if not text.startswith("{") or (value is None and field not in values):
            return
        members = list(_members(text, 0))
        index = next((i for i, member in enumerate(members) if member.name == field), len(members))
        if value is None:
            self._texts[key] = _without(text, members, index)
            del values[field]
            return
        cell = value if isinstance(value, Cell) else Cell(self._quote(value), len(members))
        if field in values:
            self._texts[key] = text[: members[index].value_start] + cell.literal + text[members[index].end :]
        else:
            self._texts[key] = _with(text, members, self._quote(field), cell)
        values[field] = value.value if isinstance(value, Cell) else value

    def encode(self) -> bytes:
        pieces = (
            piece for pair in zip(self._gaps, [*self._texts.values(), ""], strict=True) for piece in pair
        )
        return "".join(pieces).encode(self._encoding, "surrogatepass")

    def _quote(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=self._escape_non_ascii)

    def _split(self, text: str) -> None:
        start = _skip(_PREAMBLE, text, 0)
        if not text.startswith("{", start):
            _decode_value(text, start)
            raise ShardError('not a JSON object of rows, {"key": {"field": "caption"}}')
        end = 0
        for member in _members(text, start):
            if member.name in self._texts:
                raise ShardError(f"duplicate key {member.name!r}")
            self._gaps.append(text[end : member.value_start])
            self._texts[member.name] = text[member.value_start : member.end]
            self._values[member.name] = member.value if isinstance(member.value, dict) else {}
            end = member.end
        self._gaps.append(text[end:])
        rest = _skip(_BLANK, text, _skip(_CLOSE, text, end or start + 1))
        if rest < len(text):
            raise json.JSONDecodeError("Extra data", text, rest)


class _Member(NamedTuple):
    """One `"name": value` of an object, and where its parts lie in the text."""

    name: str
    value: object
    start: int
    name_end: int
    value_start: int
    end: int


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ShardError(f"duplicate key {name!r}")
    return members


# Integers are read as floats, because Python refuses to convert very long ones. None is written back.
_decode_value = json.JSONDecoder(object_pairs_hook=_refuse_duplicates, parse_int=float).raw_decode


def _skip(token: re.Pattern[str], text: str, position: int, expected: str = "") -> int:
    if match := token.match(text, position):
        return match.end()
    raise json.JSONDecodeError(f"Expecting {expected}", text, position)


def _members(text: str, start: int) -> Iterator[_Member]:
    """Walk the object that opens at `start`."""
    position = _skip(_OPEN, text, start)
    if text.startswith("}", position):
        return
    while True:
        if not text.startswith('"', position):
            raise json.JSONDecodeError("Expecting a key in double quotes", text, position)
        name, name_end = _decode_value(text, position)
        value_start = _skip(_COLON, text, name_end, "':'")
        try:
            value, end = _decode_value(text, value_start)
        except ShardError as error:
            raise ShardError(f"{error} in row {name!r}") from None
        yield _Member(name, value, position, name_end, value_start, end)
        if _CLOSE.match(text, end):
            return
        position = _skip(_COMMA, text, end, "',' or '}'")


def _without(text: str, members: list[_Member], index: int) -> str:
    if index > 0:
        return text[: members[index - 1].end] + text[members[index].end :]
    return text[: members[0].start] + text[members[1].start :] if len(members) > 1 else "{}"


def _with(text: str, members: list[_Member], quoted_name: str, cell: Cell) -> str:
    """Add a member, spaced like its neighbours."""
    if not members:
        return f"{{{quoted_name}: {cell.literal}}}"
    first = members[0]
    colon = text[first.name_end : first.value_start]
    if len(members) > 1:
        comma = text[first.end : members[1].start]
    else:
        comma = "," + (text[1 : first.start] or colon.partition(":")[2])
    added = quoted_name + colon + cell.literal
    if cell.position == 0:
        return text[: first.start] + added + comma + text[first.start :]
    end = members[min(cell.position, len(members)) - 1].end
    return text[:end] + comma + added + text[end:]
