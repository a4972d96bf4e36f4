"""CSV and TSV. Cells keep their spelling, so all that is not edited is written back byte for byte."""

import codecs
import functools
import io
import itertools
from collections.abc import Callable, Iterator
from typing import BinaryIO

from recaption.shards.errors import ShardError
from recaption.shards.formats.base import Row, View, Written
from recaption.shards.formats.csv_layout import find_layout
from recaption.shards.formats.csv_row import CsvRow, Table
from recaption.shards.formats.csv_text import Record, Splitter, is_blank
from recaption.shards.formats.encodings import (
    BOM,
    WINDOWS_1252,
    can_encode,
    has_surrogates,
    utf8_or_windows_1252,
)
from recaption.shards.formats.streams import Sink, Source


class CsvFormat:
    def __init__(self, usual_delimiter: str) -> None:
        self._usual_delimiter = usual_delimiter

    def read(self, file: BinaryIO, view: View) -> Iterator[Row]:
        source, table = self._open(file, view, view.output)
        for record in _records(source, table):
            if record.line > table.layout.header_line and not is_blank(record.cells):
                yield CsvRow(record, table)

    def copy(
        self,
        file: BinaryIO,
        out: BinaryIO,
        view: View,
        output_field: str,
        edit: Callable[[Row], None],
        *,
        drop_column: bool = False,
    ) -> Written:
        source, table = self._open(file, view, output_field)
        delimiter = table.layout.delimiter
        sink, written = Sink(out, source), Written()
        sink.write(BOM * source.head[:4].decode(source.encoding, "replace").startswith(BOM))
        digest, doubtful = 0, False
        for record in _edited(_records(source, table), table, output_field, edit, drop_column, written):
            line = delimiter.join(record.cells)
            if sink.encoding == WINDOWS_1252 and not (has_surrogates(line) or can_encode(line, WINDOWS_1252)):
                sink.switch_to_utf8()
                written.notes.append(
                    "written as UTF-8 with a byte-order mark: Windows-1252 lacks a new character"
                )
            sink.write(line + record.ending)
            digest = _with_record(digest, record)
            doubtful = doubtful or bool(record.fault) or (delimiter == "\t" and '"' in line)
        sink.finish()
        if doubtful:
            width = table.width + (table.new_column is not None) - drop_column
            _refuse_if_misread(out, sink.encoding, delimiter, width, digest)
        return written

    def _open(self, file: BinaryIO, view: View, output_field: str | None) -> tuple[Source, Table]:
        if view.records is not None:
            raise ShardError("--records is for JSON: CSV and TSV have no nested arrays")
        source = Source(file)
        if source.encoding == "utf-8" and not source.head.startswith(codecs.BOM_UTF8):
            source.encoding = utf8_or_windows_1252(source.chunks())
        layout = find_layout(_lines(source), self._usual_delimiter, view.fields or ())
        for name in view.fields or ():
            layout.column(name)  # Refuses one that is ambiguous.
        missing = output_field is not None and layout.column(output_field) is None
        return source, Table(layout, source.encoding, output_field if missing else None)


def _lines(source: Source) -> Iterator[str]:
    lines = source.lines()
    first = next(lines, "").removeprefix(BOM)
    return itertools.chain([first] if first else [], lines)


def _records(source: Source, table: Table) -> Iterator[Record]:
    return iter(Splitter(_lines(source), table.layout.delimiter, table.width))


def _edited(
    records: Iterator[Record],
    table: Table,
    output_field: str,
    edit: Callable[[Row], None],
    drop_column: bool,
    written: Written,
) -> Iterator[Record]:
    header_line, adding = table.layout.header_line, table.new_column is not None
    column = table.width if (found := table.column(output_field)) is None else found
    for record in records:
        cells, fault = record.cells, None
        if record.line >= header_line and cells != [""]:
            if record.line > header_line:
                row = CsvRow(record, table)
                if not is_blank(cells):
                    edit(row)
                written.escaped += row.escaped and not drop_column
                fault = row.fault
            elif adding:
                cells.append(table.spell(output_field, cells))
            if drop_column and len(cells) > (table.width + adding if fault else column):
                del cells[column]
        yield record


def _with_record(digest: int, record: Record) -> int:
    return hash((digest, *record.cells)) if any(record.cells) else digest


def _refuse_if_misread(out: BinaryIO, encoding: str, delimiter: str, width: int, digest: int) -> None:
    """A stray quote may pair up with one that we wrote or moved, and the rows would then shift."""
    copy = Source(out)
    copy.encoding = encoding
    if functools.reduce(_with_record, Splitter(_lines(copy), delimiter, width), 0) != digest:
        raise ShardError("its stray quotes would join rows once the captions are in: close or remove them")
    out.seek(0, io.SEEK_END)
