"""A small SVG drawing surface, and the axes that charts share. Text is escaped by ElementTree."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree

WIDTH, MARGIN = 720, 20
CHARACTER = 7.7
"""A generous width of one character of a label."""

# Each shape also carries its colour's name as a class, through which a page gives it a dark theme.
COLOURS = {
    "paper": "#ffffff",
    "ink": "#1a211f",
    "soft": "#59645f",
    "grid": "#e3e7e4",
    "ours": "#0f766e",
    "other": "#9aa5a0",
    "loss": "#b42318",
    "blue": "#2563eb",
    "amber": "#c26a00",
    "violet": "#9333ea",
    "rose": "#db2777",
}


def printable(text: str) -> str:
    """Spell out what XML forbids and what a terminal would obey."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in " ".join(text.split()))


def short(value: float) -> str:
    """Three significant digits, and no exponent."""
    digits = 2 - math.floor(math.log10(abs(value))) if value and math.isfinite(value) else 0
    return f"{value:,.{max(0, digits)}f}"


@dataclass(frozen=True)
class Axis:
    """Maps values from `least` to `most` onto pixels from `start` to `end`."""

    least: float
    most: float
    start: float
    end: float
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        least, most, value = (
            math.log(each) if self.logarithmic else each
            for each in (self.least, self.most, min(max(value, self.least), self.most))
        )
        share = (value - least) / (most - least) if most > least else 0.5
        return self.start + share * (self.end - self.start)


def round_ticks(most: float) -> Sequence[float]:
    """A few round values from 0 to `most` or just past it."""
    most = most or 1.0
    power = 10.0 ** math.floor(math.log10(most / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= most)
    return [index * step for index in range(math.ceil(most / step) + 1)]


class Canvas:
    """`top` is where the drawing may begin, below the title."""

    def __init__(self, title: str, subtitle: str) -> None:
        self._root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg", role="img")
        self._root.set("font-family", "system-ui, -apple-system, Segoe UI, Helvetica, Arial, sans-serif")
        ElementTree.SubElement(self._root, "title").text = printable(title)
        self.shape("rect", "paper", width="100%", height="100%", rx=8)
        self.top = 6.0
        for text, size, colour, weight in ((title, 16, "ink", 600), (subtitle, 12, "soft", 400)):
            for line in textwrap.wrap(text, int((WIDTH - 2 * MARGIN) / (0.56 * size))):
                self.top += 19
                self.text(MARGIN, self.top, line, colour, size=size, weight=weight)
        self.top += 18

    def shape(self, tag: str, colour: str, paint: str = "fill", **more: object) -> ElementTree.Element:
        attributes = {"class": f"{paint}-{colour}", "fill": "none", paint: COLOURS[colour]}
        for name, value in more.items():
            attributes[name.replace("_", "-")] = f"{value:.1f}" if isinstance(value, float) else str(value)
        return ElementTree.SubElement(self._root, tag, attributes)

    def text(
        self,
        x: float,
        y: float,
        text: str,
        colour: str,
        anchor: str = "start",
        size: int = 12,
        weight: int = 400,
    ) -> None:
        """`y` is the middle of the line."""
        style = {"text_anchor": anchor, "font_size": size, "font_weight": weight}
        self.shape("text", colour, "fill", x=x, y=y + 0.35 * size, **style).text = printable(text)

    def line(
        self, colour: str, *points: tuple[float, float], width: float = 1.0, dashed: bool = False
    ) -> None:
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        dashes = "5 4" if dashed else "none"
        self.shape("polyline", colour, "stroke", points=path, stroke_width=width, stroke_dasharray=dashes)

    def finish(self, height: float) -> str:
        size = {"width": str(WIDTH), "height": f"{height:.0f}", "viewBox": f"0 0 {WIDTH} {height:.0f}"}
        self._root.attrib |= size
        return ElementTree.tostring(self._root, encoding="unicode")
