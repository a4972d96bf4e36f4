"""A report in the terminal."""

import sys
from collections.abc import Iterator

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from recaption.bench.canvas import printable
from recaption.bench.report import Cell, Marked, Report, Table

_STYLES = {"": "", "win": "green", "loss": "red"}
_UNFOLDED_WIDTH, _GAP = 400, 3


def show(report: Report, width: int | None = None) -> None:
    console = Console(width=width or (None if sys.stdout and sys.stdout.isatty() else _UNFOLDED_WIDTH))
    hardware = report.data["hardware"]
    console.print(
        _text(f"{report.title}, on {hardware.get('gpu') or hardware['cpu']}", "bold"), soft_wrap=True
    )
    for section in report.sections:
        if section.table and section.in_terminal:
            console.print("", _text(section.title, "bold"), *_grids(section.table, console.width), sep="\n")
    console.print()
    for line in (*report.findings, *(Marked(f"Note: {note}") for note in report.notes)):
        console.print(_text(line), soft_wrap=True)


def _text(cell: Cell, style: str = "") -> Text:
    return Text(printable(str(cell)), _STYLES[cell.tone] if isinstance(cell, Marked) else style)


def _grids(table: Table, room: int) -> Iterator[Grid | str]:
    """A table that is too wide goes on below, with its key columns again, so that no figure is broken."""
    columns = [[_text(cell) for cell in column] for column in zip(table.header, *table.rows, strict=True)]
    widths = [max(cell.cell_len for cell in column) for column in columns]
    if sum(widths) + _GAP * (len(widths) - 1) > room:
        words = ((*head.plain.split(), *(cell.plain for cell in cells)) for head, *cells in columns)
        widths = [min(max(map(cell_len, each)), room // 2 - _GAP) for each in words]
    keys, parts = list(range(table.key_columns)), list[list[int]]()
    for index in range(len(keys), len(columns)):
        if not parts or sum(widths[each] + _GAP for each in parts[-1]) + widths[index] > room:
            parts.append(keys.copy())
        parts[-1].append(index)
    for part in parts:
        if part is not parts[0]:
            yield ""
        grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for index in part:
            is_text = index < table.text_columns
            grid.add_column(
                columns[index][0],
                justify="left" if is_text else "right",
                width=widths[index],
                overflow="fold",
            )
        for cells in zip(*(columns[index][1:] for index in part), strict=True):
            grid.add_row(*cells)
        yield grid
