"""The two ways to put a quote inside a quoted cell: doubled, as in RFC 4180, or after a backslash."""

import re


class Quoting:
    def __init__(self, inside: str, escapes: dict[str, str]) -> None:
        self.inside = re.compile(inside, re.DOTALL)
        self._quoted = re.compile(rf' *"({inside})" *', re.DOTALL)
        self._escapes = str.maketrans(escapes)
        self._escaped = re.compile("|".join(map(re.escape, {'""', *escapes.values()})))

    def is_quoted(self, cell: str) -> bool:
        return '"' in cell and self._quoted.fullmatch(cell) is not None

    def unquoted(self, cell: str) -> str:
        match = '"' in cell and self._quoted.fullmatch(cell)
        return self._escaped.sub(lambda escape: escape[0][1], match[1]) if match else cell

    def quoted(self, text: str) -> str:
        return f'"{text.translate(self._escapes)}"'


DOUBLED = Quoting(r'[^"]*(?:""[^"]*)*', {'"': '""'})
BACKSLASHED = Quoting(r'[^"\\]*(?:(?:\\.|"")[^"\\]*)*', {'"': r"\"", "\\": r"\\"})
"""Spark's default. Only a quote or a backslash is escaped, and only inside quotes."""
