"""Splitting CSV into records whose cells keep their spelling, which the csv module discards."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from recaption.shards.formats import limits
from recaption.shards.formats.csv_quoting import DOUBLED, Quoting


@dataclass(slots=True)
class Record:
    cells: list[str]
    """As they are spelled in the file. A malformed record is one cell."""
    ending: str
    line: int
    fault: str | None = None


def is_blank(cells: Iterable[str]) -> bool:
    return not any(DOUBLED.unquoted(cell).strip() for cell in cells)


class Splitter:
    """Reads what the csv module reads, but a quote that does not close well costs only its own line.

    Tab-separated files are often written with no quoting, so there such a quote is just a character.
    """

    def __init__(self, lines: Iterable[str], delimiter: str, quoting: Quoting, width: int = 0) -> None:
        self._lines, self._delimiter, self._width = iter(lines), delimiter, width
        self._unread: deque[str] = deque()
        self._cell = re.compile(rf' *"{quoting.inside.pattern}" *(?=[{re.escape(delimiter)}\r\n]|\Z)')
        self._stays_open = quoting.inside.fullmatch
        self._opening = re.compile(' *"')

    def __iter__(self) -> Iterator[Record]:
        number = 1
        while line := self._next_line():
            body = line.rstrip("\r\n")
            if '"' in body:
                record, count = self._with_quotes(line, number)
            else:
                record, count = Record(body.split(self._delimiter), line[len(body) :], number), 1
            yield record
            number += count

    def _next_line(self) -> str:
        return self._unread.popleft() if self._unread else next(self._lines, "")

    def _with_quotes(self, first: str, number: int) -> tuple[Record, int]:
        """The record that starts on this line, and how many lines it has."""
        lines = [first]
        record = self._parse(lines, number)
        body = first.rstrip("\r\n")
        if record is None or self._are_unquoted_rows(lines):
            self._unread.extendleft(reversed(lines[1:]))
            if self._delimiter == "\t":
                return Record(body.split("\t"), first[len(body) :], number), 1
            fault = f"a quote is not closed at the end of its cell, at line {number}"
            return Record([body], first[len(body) :], number, fault), 1
        return record, len(lines)

    def _are_unquoted_rows(self, lines: list[str]) -> bool:
        """Whether tabs alone make full rows of these lines, as they do between `"Open` and a later `12"`."""
        if self._delimiter != "\t" or self._width < 2:
            return False
        return all(line.count("\t") == self._width - 1 for line in lines if line.strip("\r\n"))

    def _parse(self, lines: list[str], number: int) -> Record | None:
        """Adds to `lines` each further line that it looks at."""
        text, start, size, cells = lines[0], 0, len(lines[0]), []
        while True:
            opening = self._opening.match(text, start)
            match = opening and self._cell.match(text, start)
            if opening and not match and self._stays_open(text, opening.end()):
                pieces = [text[start:]]
                while len(pieces) == 1 or self._stays_open(pieces[-1]):
                    if size > limits.MAX_RECORD or not (line := self._next_line()):
                        return None
                    lines.append(line)
                    pieces.append(line)
                    size += len(line)
                text, start = "".join(pieces), 0
                if not (match := self._cell.match(text)):
                    return None
            if match:
                end = match.end()
            elif text.startswith('"', start) and (self._delimiter != "\t" or len(lines) > 1):
                return None
            elif (end := text.find(self._delimiter, start)) < 0:
                end = len(text.rstrip("\r\n"))
            cells.append(text[start:end])
            if not text.startswith(self._delimiter, end):
                return Record(cells, text[end:], number)
            start = end + 1
