"""Charts as SVG text, which stands alone as a file and can be put in a page as it is."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from recaption.bench.canvas import CHARACTER, MARGIN, WIDTH, Axis, Canvas, round_ticks, short

_ROW, _THICKNESS, _LONGEST_LABEL = 28, 18, 40
_PLOT_HEIGHT = 220
_SERIES_COLOURS = ("ours", "blue", "amber", "violet", "rose", "soft")

Colour = Literal["ours", "other", "loss"]


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    spread: tuple[float, float] | None = None
    """The ends of a whisker."""
    text: str | None = None
    """What is written beside it, if not the value."""
    colour: Colour = "ours"
    group: str = ""
    """A heading over the bars that follow one another with it."""


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[tuple[float, float]]
    dashed: bool = False


def bar_chart(title: str, bars: Sequence[Bar], subtitle: str = "", limit: float | None = None) -> str:
    """Horizontal bars from 0. `limit` draws a dashed line."""
    ticks = round_ticks(max(limit or 0, *(max((bar.value, *(bar.spread or ()))) for bar in bars)))
    labelled = [(tick, f"{tick:,.10g}") for tick in ticks]
    return _bars(Canvas(title, subtitle), bars, labelled, origin=0, rule=limit)


def ratio_chart(title: str, bars: Sequence[Bar], subtitle: str = "") -> str:
    """Bars from 1 on a logarithmic axis, so that half as fast is as long as twice as fast."""
    ends = [end for bar in bars for end in (bar.value, *(bar.spread or ())) if end > 0]
    reach = max([1.0, *ends, *(1 / end for end in ends)])
    step = next((each for each in (1.05, 1.1, 1.25, 1.5, 2, 3, 5) if each**2 >= reach), 10)
    ticks = [(step**power, f"{step**power:.3g}x") for power in range(-2, 3)]
    return _bars(Canvas(title, subtitle), bars, ticks, origin=1, rule=1)


def line_chart(
    title: str, series: Sequence[Series], x_label: str, subtitle: str = "", log_x: bool = False
) -> str:
    """Lines over a vertical axis that starts at 0."""
    canvas = Canvas(title, subtitle)
    colours = list(itertools.islice(itertools.cycle(_SERIES_COLOURS), len(series)))
    top = _legend(canvas, series, colours)
    xs = sorted({x for each in series for x, _ in each.points})
    ticks = round_ticks(max(y for each in series for _, y in each.points))
    left, right = MARGIN + 8 + CHARACTER * max(len(f"{tick:,.10g}") for tick in ticks), WIDTH - MARGIN
    x, y = Axis(xs[0], xs[-1], left + 16, right - 16, log_x), Axis(0, ticks[-1], top + _PLOT_HEIGHT, top)
    for tick in ticks:
        canvas.line("grid", (left, y(tick)), (right, y(tick)))
        canvas.text(left - 8, y(tick), f"{tick:,.10g}", "soft", "end")
    written = -math.inf
    for tick in xs:
        if x(tick) - written > CHARACTER * (len(label := f"{tick:,.10g}") + 1):
            canvas.text(written := x(tick), y(0) + 14, label, "soft", "middle")
    canvas.text((left + right) / 2, y(0) + 34, x_label, "soft", "middle")
    for each, colour in zip(series, colours, strict=True):
        places = [(x(across), y(up)) for across, up in sorted(each.points)]
        canvas.line(colour, *places, width=2.0, dashed=each.dashed)
        for across, up in places:
            canvas.shape("circle", colour, cx=across, cy=up, r=2 if each.dashed else 3.5)
    return canvas.finish(y(0) + 54)


def _legend(canvas: Canvas, series: Sequence[Series], colours: Sequence[str]) -> float:
    """Return where the plot may begin."""
    x, y = float(MARGIN), canvas.top + 4
    for each, colour in zip(series, colours, strict=True):
        label = _clipped(each.label)
        if x + (width := 50 + CHARACTER * len(label)) > WIDTH:
            x, y = MARGIN, y + 20
        canvas.line(colour, (x, y), (x + 22, y), width=2.5, dashed=each.dashed)
        canvas.text(x + 28, y, label, "ink")
        x += width
    return y + 26


def _bars(
    canvas: Canvas, bars: Sequence[Bar], ticks: Sequence[tuple[float, str]], origin: float, rule: float | None
) -> str:
    texts = [short(bar.value) if bar.text is None else bar.text for bar in bars]
    left = MARGIN + 12 + CHARACTER * max(len(_clipped(bar.label)) for bar in bars)
    right = WIDTH - MARGIN - 10 - CHARACTER * max(map(len, texts))
    x = Axis(ticks[0][0], ticks[-1][0], left, right, logarithmic=origin > 0)
    groups = [(group, len(list(its))) for group, its in itertools.groupby(bar.group for bar in bars)]
    bottom = canvas.top + _ROW * (len(bars) + sum(bool(group) for group, _ in groups))
    for tick, label in ticks:
        canvas.text(x(tick), bottom + 12, label, "soft", "middle", size=11)
    y, rows = canvas.top, zip(bars, texts, strict=True)
    for group, count in groups:
        if group:
            canvas.text(MARGIN, y + _ROW / 2 + 2, group, "ink", size=13, weight=600)
            y += _ROW
        for tick, _ in ticks:
            canvas.line("grid", (x(tick), y), (x(tick), y + count * _ROW))
        if rule is not None:
            canvas.line("soft", (x(rule), y), (x(rule), y + count * _ROW), dashed=rule != origin)
        for bar, text in itertools.islice(rows, count):
            _bar(canvas, bar, text, x, origin, y + _ROW / 2)
            y += _ROW
    return canvas.finish(bottom + 32)


def _bar(canvas: Canvas, bar: Bar, text: str, x: Axis, origin: float, y: float) -> None:
    start, end = sorted((x(origin), x(bar.value)))
    canvas.text(x.start - 12, y, _clipped(bar.label), "ink", "end")
    size = {"width": max(end - start, 1.0), "height": _THICKNESS, "rx": 2}
    canvas.shape("rect", bar.colour, "fill", x=start, y=y - _THICKNESS / 2, **size)
    if bar.spread:
        low, high = map(x, bar.spread)
        canvas.line("ink", (low, y - 4), (low, y + 4), (low, y), (high, y), (high, y + 4), (high, y - 4))
        end = max(end, high)
    canvas.text(end + 8, y, text, "loss" if bar.colour == "loss" else "ink", weight=600)


def _clipped(label: str) -> str:
    """Both ends are kept, since names that differ often do so last."""
    half = _LONGEST_LABEL // 2
    return label if len(label) <= _LONGEST_LABEL else f"{label[: half - 1]}…{label[-half:]}"
