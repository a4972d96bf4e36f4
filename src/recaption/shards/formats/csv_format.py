"""CSV and TSV. Cells keep their spelling, so all that is not edited is written back byte for byte."""

import codecs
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
        layout, adding = table.layout, table.new_column is not None
        column = table.width if (found := table.column(output_field)) is None else found
        width = table.width + adding
        sink, written = Sink(out, source), Written()
        sink.write(BOM * source.head[:4].decode(source.encoding, "replace").startswith(BOM))
        for record in _records(source, table):
            cells, fault = record.cells, None
            if record.line < layout.header_line or cells == [""]:
                sink.write(layout.delimiter.join(cells) + record.ending)
                continue
            if record.line == layout.header_line:
                cells.extend([table.spell(output_field, cells)] * adding)
            else:
                row = CsvRow(record, table)
                if not is_blank(cells):
                    edit(row)
                written.escaped += row.escaped and not drop_column
                fault = row.fault
            if drop_column and len(cells) > (width if fault else column):
                del cells[column]
            elif sink.encoding == WINDOWS_1252 and not fault and not _fits(cells[column : column + 1]):
                sink.switch_to_utf8()
                written.notes.append(
                    "written as UTF-8 with a byte-order mark: Windows-1252 cannot hold the new text"
                )
            sink.write(layout.delimiter.join(cells) + record.ending)
        sink.finish()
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


def _fits(cells: list[str]) -> bool:
    return all(can_encode(cell, WINDOWS_1252) or has_surrogates(cell) for cell in cells)
