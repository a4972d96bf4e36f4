"""The facts that we keep about rows: in the journal, the manifest and the undo file."""

from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

from recaption.shards import stored
from recaption.shards.document import ABSENT, Cell


def value_hash(value: object) -> str:
    """A digest of text. Other values are never a caption, so their kind is enough to see a change."""
    if isinstance(value, str):
        return stored.digest(value)
    return "absent" if value is ABSENT else "null" if value is None else "other"


@dataclass(frozen=True)
class Goal:
    """What a field should hold, and so which rows are pending."""

    field: str
    source_field: str | None = None
    settings: str | None = None
    overwrite: bool = False

    @property
    def in_place(self) -> bool:
        return self.field == self.source_field


class Task(NamedTuple):
    """A row to be rewritten."""

    key: str
    source: object
    replaces: str  # The hash of what the output field holds now.
    attempts: int  # How many have failed.


class Entry(NamedTuple):
    """A line of the journal: a finished task, with its text or its reason for having none."""

    key: str
    field: str
    run: int
    settings: str
    source: str
    replaces: str
    attempts: int
    text: str | None
    reason: str | None
    detail: str


class Record(NamedTuple):
    """A row of the manifest. It counts only while the field still has the hash `output`."""

    output: str
    source: str | None = None
    settings: str = "inherited"
    run: int = 0
    attempts: int = 0
    in_place: bool = False
    reason: str | None = None
    detail: str = ""


class Change(NamedTuple):
    """A line of the undo file: the value and the record that a row had before it got record `after`."""

    key: str
    cell: Cell | None
    before: Record | None
    after: Record

    @classmethod
    def from_json(cls, line: dict[str, Any]) -> "Change":
        cell, before = line["cell"], line["before"]
        return cls(line["key"], cell and Cell(*cell), before and Record(*before), Record(*line["after"]))


@dataclass(frozen=True)
class Tally:
    done: int = 0
    failed: int = 0
    pending: int = 0
    journalled: int = 0  # Of those done: not yet in the shard.
    outdated: int = 0  # Inherited or made with other settings. Pending under --overwrite, or else done.

    @property
    def rows(self) -> int:
        return self.done + self.failed + self.pending

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Summary:
    """A shard's counts by settings, from which the tally for any goal with this source field follows."""

    source_field: str | None
    done: dict[str, int]
    failed: dict[str, int]
    pending: int

    def tally(self, goal: Goal, journalled: int = 0) -> Tally:
        done, failed = sum(self.done.values()), sum(self.failed.values())
        outdated = sum(count for settings, count in self.done.items() if settings != goal.settings)
        if not goal.overwrite:
            return Tally(done, failed, self.pending, journalled, outdated)
        failed_before = sum(count for settings, count in self.failed.items() if settings != goal.settings)
        pending = self.pending + outdated + failed_before
        return Tally(done - outdated, failed - failed_before, pending, journalled, outdated)
