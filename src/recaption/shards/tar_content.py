"""A WebDataset tar and the keyed JSON beside it, as one shard. Only the JSON is ever written."""

import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from recaption.shards import disk
from recaption.shards.content import Edit, FileContent
from recaption.shards.disk import Stamp
from recaption.shards.errors import ShardError
from recaption.shards.formats import json_text, paths
from recaption.shards.formats.base import ABSENT, Cell, Output, Row, View, Written
from recaption.shards.formats.encodings import WINDOWS_1252, is_plainly_windows_1252
from recaption.shards.formats.json_cursor import Cursor
from recaption.shards.formats.json_row import JsonRow
from recaption.shards.formats.streams import Sink, Source
from recaption.shards.tars import Sample, read_samples

_EMPTY = b"{}\n"
_NO_ENTRY = Cell("null", -1)  # The JSON lacked the whole row.


class TarRow:
    """A field is looked for in the JSON, then as a member, then inside a JSON member: `json.caption`."""

    def __init__(
        self, name: str, sample: Sample | None, entry: JsonRow | None, fields: Iterable[str]
    ) -> None:
        self.name, self.sample, self.entry = name, sample, entry
        self.in_tar, self.in_json = sample is not None, entry is not None
        self.fault = entry.fault if entry else None
        self.ascii_only = True
        self._members: dict[str, object] = {}
        try:
            if sample and sample.repeated:
                raise ShardError("an earlier sample of the tar has the same key")
            self._members = {path: _member(sample, path) for path in fields} if sample else {}
        except ShardError as error:
            self.fault = str(error)

    def field_names(self) -> Iterable[str]:
        return [
            *(self.entry.field_names() if self.entry else ()),
            *(self.sample.members if self.sample else ()),
        ]

    def get(self, path: str) -> object:
        if self.fault:
            return ABSENT
        value = self.entry.get(path) if self.entry else ABSENT
        return self._members.get(path, ABSENT) if value is ABSENT else value

    def is_in_tar(self, path: str) -> bool:
        return self._members.get(path, ABSENT) is not ABSENT

    def cell(self, path: str) -> Cell | None:
        return self.entry.cell(path) if self.entry else _NO_ENTRY

    def put(self, path: str, value: Output | Cell | None) -> None:
        entry = self.entry or JsonRow("{}", {}, self.name)
        entry.ascii_only = self.ascii_only
        entry.put(path, None if value == _NO_ENTRY else value)
        self.entry = None if value == _NO_ENTRY and not entry.field_names() else entry


class TarContent:
    """Rows come in the tar's order, and then those that only the JSON has. The JSON is held in memory."""

    def __init__(self, tar: Path, path: Path, born_mark: Path) -> None:
        self._tar, self._path, self._born_mark = tar, path, born_mark
        self._tar_stamp = Stamp.of(tar)
        self._json = FileContent(path, "json") if disk.exists(path) else None
        self.stamp = _joined(self._json.stamp if self._json else None, self._tar_stamp)

    @staticmethod
    def stamp_of(tar: Path, path: Path) -> Stamp:
        return _joined(Stamp.of(path) if disk.exists(path) else None, Stamp.of(tar))

    def rows(self, view: View) -> Iterator[TarRow]:
        if view.records is not None:
            raise ShardError("--records is for JSON: a tar's rows are its samples")
        entries = dict(map(_keyed, self._json.rows(view))) if self._json else {}
        fields = ("txt",) if view.fields is None else view.fields
        endings = {ending for path in fields for ending, _ in _splits(path)}
        for sample in read_samples(self._tar, endings):
            yield TarRow(sample.key, sample, entries.pop(sample.key, None), fields)
        for key, entry in entries.items():
            yield TarRow(key, None, entry, fields)

    def is_waiting(self, row: Row) -> bool:
        return False

    def stage(self, staged: Path, view: View, edit: Edit, drop_column: bool) -> tuple[Written, Stamp]:
        if self._json:
            self._json.remember()
        source = Source(self._json.file.reader() if self._json else io.BytesIO(_EMPTY))
        if is_legacy := _is_windows_1252(source):
            source.encoding = WINDOWS_1252
        ascii_only, texts = is_legacy or source.is_ascii(), dict[str, str | None]()
        for row in self.rows(view):
            row.ascii_only = ascii_only
            edit(row)
            texts.setdefault(row.name, row.entry.text if row.entry else None)
        with disk.creating(staged, like=self._path if self._json else self._tar) as out:
            sink = Sink(out, source, keeps_bad_bytes=False)
            for piece in _spliced(Cursor(source.texts()), texts):
                sink.write(piece)
            notes = sink.finish(_is_windows_1252)
        return Written(notes=notes), _joined(Stamp.of(staged), self._tar_stamp)

    def publish(self, staged: Path) -> bool:
        if self._json:
            return self._json.publish(staged)
        disk.create(self._born_mark, b"")
        if absent := not disk.exists(self._path):
            disk.move(staged, self._path)
        return absent

    def close(self) -> None:
        if self._json:
            self._json.close()


def _is_windows_1252(source: Source) -> bool:
    return source.is_unmarked and is_plainly_windows_1252(source.chunks())


def _joined(of_json: Stamp | None, of_tar: Stamp) -> Stamp:
    return (of_json or Stamp(0, 0))._replace(rest=f"{of_tar.size} {of_tar.mtime_ns}")


def _keyed(row: Row) -> tuple[str, JsonRow]:
    if row.name is None or not isinstance(row, JsonRow):
        raise ShardError('the JSON beside a tar must be an object of rows, {"key": {"field": "caption"}}')
    return row.name, row


def _splits(path: str) -> Iterator[tuple[str, str]]:
    """Each way to read `path` as a member's ending and a path inside that member."""
    yield path.lower(), ""
    parts = path.split(".")
    for count in range(len(parts) - 1, 0, -1):
        if parts[count - 1].lower() == "json":
            yield ".".join(parts[:count]).lower(), ".".join(parts[count:])


def _member(sample: Sample, path: str) -> object:
    for ending, inner in _splits(path):
        if (text := sample.text(ending)) is None:
            continue
        if not inner:
            return text
        try:
            return paths.lookup(json_text.decode(text.strip())[0], inner)
        except json.JSONDecodeError as error:
            raise ShardError(f"its {ending} member is {json_text.cause(error)}") from error
    return ABSENT


def _spliced(cursor: Cursor, texts: dict[str, str | None]) -> Iterator[str]:
    """The object at the cursor with these values: None takes a key out, and new keys go at the end."""
    cursor.peek()
    yield cursor.take()
    written = False
    for name in cursor.names():
        lead = cursor.take()  # From the brace or the last value, up to this value.
        cursor.value()
        old = cursor.take()
        if lead.startswith("{"):
            yield "{"
            lead = lead[1:]
        elif not written:
            lead = lead.partition(",")[2]
        if (text := texts.pop(name, old)) is not None:
            yield lead + text
            written = True
    cursor.peek()
    end = cursor.take()
    if end.startswith("{"):
        yield "{"
    for name, text in texts.items():
        if text is not None:
            yield f"{',' * written}\n{json.dumps(name)}: {text}"
            written = True
    yield end.removeprefix("{")
