"""Which line of the manifest belongs to which row, also after others have added, removed or moved rows."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from recaption.shards.manifest import Line, Manifest
from recaption.shards.records import LOST, NOT_TEXT
from recaption.shards.scratch import Scratch

Signs = tuple[str, str | None, str]
"""A row's mark, its anchor, and the hash of its output field."""

_ALIKE = "mark, anchor, output"
_UNIQUE = "new.size = 1 AND old.size = 1"

# Rows without keys are paired from the strongest evidence to the weakest: the columns that must agree, and
# a further condition. Rows that agree in them are paired in their order.
_ROUNDS = (
    (_ALIKE, "new.size = old.size"),
    (f"{_ALIKE}, position", "1"),
    (_ALIKE, "1"),
    # Its source was edited. A failed row has no text to show, so its witnesses must be its alone.
    ("mark, output", f"{_UNIQUE} AND (new.has_text OR mark IN telling_marks)"),
    ("anchor, output", _UNIQUE),  # A witness was.
)
_IF_NOTHING_MOVED = (("anchor, output, position", "1"), ("output, position", "new.has_text"))


class Matcher:
    """Reads the manifest in step with the rows, and pairs all the rest at the first that does not match."""

    def __init__(self, manifest: Manifest, read_signs: Callable[[], Iterable[Signs]]) -> None:
        self._manifest, self._read_signs = manifest, read_signs
        self._lines = manifest.lines()
        self._scratch: Scratch | None = None
        self._pairs: Iterator[tuple[int, ...]] = iter(())
        self._pair: tuple[int, ...] | None = None

    def line_for(self, position: int, signs: Signs) -> Line | None:
        """Call it for every row, in order."""
        if self._scratch is None:
            if (found := next(self._lines, None)) is None:
                return None
            offset, line = found
            if line[:3] == signs or (signs[1] is None and line[:2] == signs[:2]):
                return line
            self._scratch = Scratch()
            self._pairs = self._pair_up(self._scratch, position, offset, has_keys=signs[1] is None)
            self._pair = next(self._pairs, None)
        if self._pair is None or self._pair[0] != position:
            return None
        _, offset, is_certain = self._pair
        self._pair = next(self._pairs, None)
        line = self._manifest.line_at(offset)
        if is_certain or line.record is None or line.record.undo < 0:
            return line
        return line._replace(record=line.record._replace(undo=LOST))

    def close(self) -> None:
        self._pairs = iter(())
        if self._scratch:
            self._scratch.close()

    def _pair_up(
        self, scratch: Scratch, start: int, offset: int, has_keys: bool
    ) -> Iterator[tuple[int, ...]]:
        old = enumerate(self._manifest.lines(offset), start)
        new = islice(enumerate(self._read_signs()), start, None)
        scratch.run(
            f"CREATE TABLE old_rows (position INTEGER PRIMARY KEY, {_ALIKE}, place)",
            f"CREATE TABLE new_rows (position INTEGER PRIMARY KEY, {_ALIKE}, has_text)",
            "CREATE TABLE pairs (position INTEGER PRIMARY KEY, was, place, is_certain)",
        )
        scratch.fill("old_rows", 5, ((at, *map(hash, line[:3]), place) for at, (place, line) in old))
        scratch.fill("new_rows", 5, ((at, *map(hash, signs), signs[2] not in NOT_TEXT) for at, signs in new))
        if not has_keys:
            self._find_telling_marks(scratch)
        [(added,)] = scratch.ask("SELECT (SELECT count(*) FROM new_rows) - (SELECT count(*) FROM old_rows)")
        for columns, condition in (("mark", "1"),) if has_keys else _ROUNDS:
            _pair(scratch, columns, condition)
        if not has_keys:
            if not added and not scratch.ask("SELECT 1 FROM pairs WHERE position != was LIMIT 1"):
                for columns, condition in _IF_NOTHING_MOVED:
                    _pair(scratch, columns, condition)
            # The text is ours, but which of several rows this is, and so what it replaced, cannot be known.
            _pair(scratch, "anchor, output", "1", is_certain=False)
        return scratch.stream("SELECT position, place, is_certain FROM pairs ORDER BY position")

    def _find_telling_marks(self, scratch: Scratch) -> None:
        scratch.run("CREATE TABLE marks (mark)", "CREATE TABLE telling_marks (mark INTEGER PRIMARY KEY)")
        scratch.fill("marks", 1, ((hash(line.mark),) for _, line in self._manifest.lines() if line.mark))
        scratch.run("INSERT INTO telling_marks SELECT mark FROM marks GROUP BY mark HAVING count(*) = 1")


def _pair(scratch: Scratch, columns: str, condition: str, is_certain: bool = True) -> None:
    def ranked(table: str, paired: str) -> str:
        return f"""(SELECT *, row_number() OVER (PARTITION BY {columns} ORDER BY position) AS rank,
            count(*) OVER (PARTITION BY {columns}) AS size FROM {table}
            WHERE position NOT IN (SELECT {paired} FROM pairs))"""

    scratch.run(
        f"CREATE TABLE old AS SELECT * FROM {ranked('old_rows', 'was')}",
        f"CREATE INDEX by_columns ON old ({columns}, rank)",
        f"""INSERT INTO pairs SELECT new.position, old.position, place, {is_certain:d}
            FROM {ranked("new_rows", "position")} AS new CROSS JOIN old USING ({columns}, rank)
            WHERE {condition}""",
        "DROP TABLE old",
    )
