"""The rules of the second run, for one field of one shard. Works in memory, and touches no file."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property

from recaption.shards.document import ABSENT, Cell, Document, is_text
from recaption.shards.errors import ShardError
from recaption.shards.records import Change, Entry, Goal, Record, Summary, Tally, Task, value_hash


class Ledger:
    """A document together with the records that are still true of it."""

    def __init__(
        self,
        document: Document,
        goal: Goal,
        manifest: Mapping[str, Record],
        read_undo: Callable[[], Iterable[Change]],
    ) -> None:
        self.document, self.goal = document, goal
        self.records: dict[str, Record] = {}
        self.changes: list[Change] = []  # Not yet in the undo file.
        self._read_undo = read_undo
        self._new_originals: dict[tuple[str, str], Cell] = {}
        for key in document.rows:
            value, record = self._value(key, goal.field), manifest.get(key)
            if record and record.output == value_hash(value):
                self.records[key] = record
            elif is_text(value) and not goal.in_place:
                self.records[key] = Record(value_hash(value))
            elif is_text(value) and (record := self._stored_rewrites.get((key, value_hash(value)))):
                # The shard was rolled back, or the manifest lost. Our text must not pass for an original.
                self.records[key] = record

    def tasks(self, *, pending: bool = True, failed: bool = False) -> Iterator[Task]:
        # A retry that is still in the journal was cut short, so its rows have had this attempt.
        retries = (change for change in self.changes if change.after.attempts > 1)
        retried = {change.key for change in retries if change.after.settings == self.goal.settings}
        for key in self.document.rows:
            record = self._counted(key)
            if record is None and pending:
                yield self.task(key)
            elif record and record.reason and failed and key not in retried:
                yield self.task(key, record.attempts)

    def task(self, key: str, attempts: int = 0) -> Task:
        source = self._source(key, self.goal.source_field)
        return Task(key, source, value_hash(self._value(key, self.goal.field)), attempts)

    def failures(self) -> Iterator[tuple[str, Record]]:
        for key in self.document.rows:
            if (record := self._counted(key)) and record.reason:
                yield key, record

    def summary(self) -> Summary:
        records = [record for key in self.document.rows if (record := self._fresh(key))]
        done = Counter(record.settings for record in records if not record.reason)
        failed = Counter(record.settings for record in records if record.reason)
        return Summary(self.goal.source_field, done, failed, len(self.document.rows) - len(records))

    def tally(self) -> Tally:
        records = map(self._counted, {change.key for change in self.changes})
        return self.summary().tally(self.goal, sum(1 for record in records if record and not record.reason))

    def apply(self, entry: Entry, source_field: str) -> None:
        """Fold in a finished row, unless its source or its output field has changed since it was taken."""
        key, field = entry.key, self.goal.field
        if entry.field != field or key not in self.document.rows:
            return
        if entry.replaces != value_hash(self._value(key, field)):
            return
        if entry.source != value_hash(self._source(key, source_field)):
            return
        cell, in_place = self.document.cell(key, field), source_field == field
        if in_place and cell:
            original = self._new_originals[key, entry.source] = self._original(key) or cell
            self.document.put(key, field, original if entry.text is None else entry.text)
        else:
            self.document.put(key, field, entry.text)
        output = value_hash(self._value(key, field))
        record = Record(
            output,
            entry.source,
            entry.settings,
            entry.run,
            entry.attempts,
            in_place,
            entry.reason,
            entry.detail,
        )
        self.changes.append(Change(key, cell, self.records.get(key), record))
        self.records[key] = record

    def revert(self, runs: range) -> int:
        """Take back what these runs did, except to rows edited since. Count the values that change."""
        field = self.goal.field
        before: dict[str, str] = {}
        for change in reversed([*self._read_undo(), *self.changes]):
            if change.after.run in runs and self.records.get(change.key) == change.after:
                before.setdefault(change.key, change.after.output)
                self.document.put(change.key, field, change.cell)
                if change.before:
                    self.records[change.key] = change.before
                else:
                    del self.records[change.key]
        return sum(value_hash(self._value(key, field)) != output for key, output in before.items())

    def _counted(self, key: str) -> Record | None:
        """The record of a row that is done or has failed. None if the row is pending."""
        record = self._fresh(key)
        return None if record and self.goal.overwrite and record.settings != self.goal.settings else record

    def _fresh(self, key: str) -> Record | None:
        """A row's record, unless its source has changed."""
        record = self.records.get(key)
        if record is None or self.goal.source_field is None:
            return record
        if self.goal.in_place:
            return record if record.in_place else None
        source = self._value(key, self.goal.source_field)
        if record.source in (None, value_hash(source)):
            return record
        # Dropping a source, to save space perhaps, must not cost the caption that was made from it.
        return None if record.reason or is_text(source) else record

    def _value(self, key: str, field: str | None) -> object:
        return ABSENT if field is None else self.document.fields(key).get(field, ABSENT)

    def _source(self, key: str, source_field: str | None) -> object:
        original = self._original(key) if source_field == self.goal.field else None
        return original.value if original else self._value(key, source_field)

    def _original(self, key: str) -> Cell | None:
        """What the field held, if it now holds our rewrite of that."""
        record = self.records.get(key)
        if not record or not record.in_place or record.reason:
            return None
        wanted = (key, str(record.source))
        if original := self._new_originals.get(wanted) or self._stored_originals.get(wanted):
            return original
        raise ShardError(f"row {key!r} cannot be redone: its original is not in the undo file")

    @cached_property
    def _stored_originals(self) -> dict[tuple[str, str], Cell]:
        changes = (change for change in self._read_undo() if change.after.in_place)
        return {(key, value_hash(cell.value)): cell for key, cell, _, _ in changes if cell}

    @cached_property
    def _stored_rewrites(self) -> dict[tuple[str, str], Record]:
        """The latest record of each text that we ever put in place of a different one."""
        records = ((key, after) for key, _, _, after in self._read_undo() if after.in_place)
        return {(key, each.output): each for key, each in records if each.output != each.source}
