"""Dotted paths into nested values. At every level a literal key wins, and then the longest."""

from collections.abc import Iterator
from typing import Any

from recaption.shards.formats.base import ABSENT

Steps = tuple[str | int, ...]


def branches(value: object, path: str) -> Iterator[tuple[str | int, Any, str | None]]:
    """Each member of `value` that `path` may start with: its key, its value and the rest of the path."""
    if isinstance(value, dict):
        end = len(path)
        while end >= 0:
            if (key := path[:end]) in value:
                yield key, value[key], path[end + 1 :] if end < len(path) else None
            end = path.rfind(".", 0, end)
    elif isinstance(value, list):
        index, dot, rest = path.partition(".")
        if index.isdecimal() and len(index) < 19 and int(index) < len(value):
            yield int(index), value[int(index)], rest if dot else None


def find(value: object, path: str) -> Steps | None:
    """The way to a field that is there."""
    for step, inner, rest in branches(value, path):
        if rest is None:
            return (step,)
        if steps := find(inner, rest):
            return (step, *steps)
    return None


def place(value: object, path: str) -> Steps | None:
    """The way to a new field: through the objects that are there, and then a literal key."""
    for step, inner, rest in branches(value, path):
        if rest is not None and (steps := place(inner, rest)):
            return (step, *steps)
    return (path,) if isinstance(value, dict) else None


def follow(value: Any, steps: Steps) -> Any:
    for step in steps:
        value = value[step]
    return value


def lookup(value: object, path: str) -> object:
    steps = find(value, path)
    return follow(value, steps) if steps else ABSENT
