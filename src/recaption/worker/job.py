"""The worker's loop: keep the model's queue full from shard after shard, and journal what comes back."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from recaption.shards import mirror
from recaption.shards.errors import LockedError, ShardError
from recaption.shards.history import Run
from recaption.shards.reading import stored_tally
from recaption.shards.records import WHOLE, Entry, Task
from recaption.shards.writer import ShardWriter
from recaption.worker.backlog import Backlog
from recaption.worker.plan import Part, Plan
from recaption.worker.report import Report, ShardReport
from recaption.worker.results import Results
from recaption.worker.stop import Stop, Stopped
from recaption.worker.waiting import Waiting

logger = logging.getLogger("recaption")

MAX_OPEN_SHARDS = 100  # Each holds a lock, a journal and a thread.

OnProgress = Callable[[int, int], None]
"""Takes the rows finished by this worker, and an estimate of all that it has to do."""


@dataclass(eq=False)
class _OpenShard:
    part: Part
    writer: ShardWriter
    run: Run
    backlog: Backlog
    unfinished: int


@dataclass(eq=False, slots=True)
class _Row:
    """A task and its shard: the key under which the row worker knows it."""

    shard: _OpenShard
    task: Task
    number: int  # Counts the job's rows as they are submitted.


class Job:
    """Never waits for a lock while it holds one, so workers cannot deadlock."""

    def __init__(
        self, plan: Plan, stop: Stop, on_progress: OnProgress = lambda finished, total: None
    ) -> None:
        self._plan, self._mode, self._worker = plan, plan.options.mode, plan.worker
        self._stop, self._on_progress = stop, on_progress
        self._retry_only = plan.history.admit(plan.settings, self._mode)
        self._run: Run | None = None
        self._unopened = deque(plan.parts)
        self._waiting = Waiting(plan.goal.field, stop)  # These get another turn once our own are closed.
        self._uncommitted: set[Part] = set()  # Ranges that are finished, and only wait for their shard.
        self._open: list[_OpenShard] = []
        self._unsubmitted: Iterator[_Row] | None = None
        self._tasks_found = self._shards_with_tasks = 0
        self._results = Results(plan)
        self._counted: dict[Part, ShardReport] = {}
        self._report = Report()
        self.finished = 0

    def run(self) -> Report:
        try:
            self._work()
        except Stopped:
            logger.info("stopping: saving the finished rows")
            self._save()
        finally:
            with closing(self._worker), ExitStack() as owned:
                for shard in self._open:
                    owned.enter_context(shard.writer)
                    shard.backlog.close()
        report = self._report
        report.shards = [each for part, each in self._counted.items() if each.error or not part.is_empty]
        report.unreached, report.alarm = len(self._plan.parts) - len(self._counted), self._results.alarm
        return report

    def _work(self) -> None:
        while self._unopened or self._open or self._waiting.held:
            self._stop.check()
            if self._unsubmitted and self._worker.has_room:
                if row := next(self._unsubmitted, None):
                    self._worker.submit(row, row.shard.part.shard, row.task)
                else:
                    self._unsubmitted = None
            elif self._unopened and self._worker.has_room and len(self._open) < MAX_OPEN_SHARDS:
                self._visit(self._unopened.popleft())
            elif self._open:
                self._collect()
            elif not self._wait_for_locks():
                break
            if self._results.alarm:
                self._halt()
                return
        self._update_history()

    def _update_history(self) -> None:
        """What `_join_run` would have stored, had a row needed the model."""
        history, counted = self._plan.history, self._counted.values()
        if self._retry_only or all(each.error for each in counted):
            return
        if history.settings != self._plan.settings or self._plan.layout.format not in history.layouts:
            self._join_run()
        elif (
            history.overwriting and not self._mode.overwrite and any(each.tally.outdated for each in counted)
        ):
            history.end_overwriting()

    def _visit(self, part: Part) -> None:
        shard, goal = part.shard, self._plan.goal
        with self._guarding(part):
            if part.is_empty:
                if not mirror.is_current(shard, shard.view(goal)):
                    with ShardWriter(shard, goal, part.span) as writer:
                        writer.open()
                self._count(part, ShardReport(shard.name))
                return
            tally = stored_tally(shard, goal, part.span)
            has_work = tally is None or tally.pending or (tally.failed and self._mode.retry_failed)
            if tally and not (has_work or self._mode.recheck) and shard.backup.is_at_rest():
                self._count(part, ShardReport(shard.name, tally))
            else:
                self._take(part)

    def _take(self, part: Part) -> None:
        def read(from_backup: bool) -> Backlog:
            takes_pending = not (self._retry_only or self._mode.recheck)
            with self._stop.interruptible():
                return Backlog(self._plan, part, takes_pending=takes_pending, from_backup=from_backup)

        with ExitStack() as owned:
            writer = owned.enter_context(ShardWriter(part.shard, self._plan.goal, part.span))
            if part in self._uncommitted:
                self._commit(part, writer)
                return
            writer.open()
            backlog, was_broken = writer.read_and_repair(read)
            owned.callback(backlog.close)
            if unreadable := backlog.first_unreadable:
                self._results.show_first(part, unreadable[0], *unreadable[1])
            if not backlog.count:
                is_tidy = not backlog.is_shard_finished or part.shard.backup.is_at_rest()
                if backlog.is_recorded and is_tidy and not was_broken:
                    self._count(part, ShardReport(part.shard.name, backlog.tally))
                else:
                    self._commit(part, writer)
                return
            # The model first: if it cannot load, no settings are fixed and no backup is left behind.
            if backlog.needs_model:
                with self._stop.interruptible():
                    self._worker.load()
            opened = _OpenShard(part, writer, self._join_run(), backlog, backlog.count)
            if part.span == WHOLE:
                writer.back_up(opened.run.number)
            writer.share()
            self._open.append(opened)
            owned.pop_all()
        self._unsubmitted = (
            _Row(opened, task, number) for number, task in enumerate(backlog, self._tasks_found)
        )
        self._tasks_found += backlog.count
        self._shards_with_tasks += 1
        self._show_progress()

    def _join_run(self) -> Run:
        plan, model_name = self._plan, str(self._plan.options.engine.model)
        self._run = self._run or plan.history.join(plan.settings, plan.layout, model_name, self._mode)
        return self._run

    def _collect(self) -> None:
        with self._stop.interruptible():
            results = self._worker.poll()
        entries: defaultdict[_OpenShard, list[Entry]] = defaultdict(list)
        for result in results:
            row: _Row = result.key
            entries[row.shard].append(self._results.entry(row.shard.part, row.shard.run, row.task, result))
            self._results.watch(row.number, row.shard.part, row.task, result)
        for shard, finished in entries.items():
            shard.writer.record(finished)
            shard.unfinished -= len(finished)
        self.finished += len(results)
        for shard in entries:
            if not shard.unfinished:
                self._close(shard)
        self._show_progress()

    def _close(self, shard: _OpenShard) -> None:
        self._open.remove(shard)
        self._uncommitted.add(shard.part)
        with shard.writer, self._guarding(shard.part):
            shard.writer.sync()
            self._commit(shard.part, shard.writer)

    def _commit(self, part: Part, writer: ShardWriter) -> None:
        """Raises LockedError if another range's worker has the shard just now."""
        if part.span != WHOLE or part not in self._uncommitted:
            writer.back_up(self._run.number if self._run and part in self._uncommitted else None)
        edit = self._results.withdrawal(self._run) if self._run else None
        try:
            tally, written = writer.commit(edit, keep_backup=self._plan.options.keep_backup)
        except LockedError as error:  # Not waited for: every try adds to the undo file.
            logger.warning("%s: %s; our captions wait in its journal", part.shard.name, error)
            return
        for note in written.notes:
            logger.warning("%s: %s", part.shard.name, note)
        self._report.escaped += written.escaped
        self._count(part, ShardReport(part.shard.name, tally))

    def _save(self) -> None:
        for shard in self._open:  # All journals first, in case there is no time to fold them.
            shard.writer.sync()
        for shard in list(self._open):
            # Only its journal can tell the next worker which rows were retried.
            if self._results.alarm or not shard.backlog.has_retries:
                shard.backlog.close()
                self._close(shard)
                if self._mode.recheck:  # Its counts do not show that it was cut short.
                    self._counted.pop(shard.part, None)

    def _halt(self) -> None:
        """Save, and take back a repeated caption, also from the shards that were closed before the alarm."""
        closed = set(self._uncommitted)
        self._save()
        self._unopened = deque(part for part in self._results.parts_with_repeats() if part in closed)
        self._waiting.held = {
            part: why for part, why in self._waiting.held.items() if part in self._uncommitted
        }
        while self._unopened or self._wait_for_locks():
            with self._guarding(part := self._unopened.popleft()):
                self._take(part)

    @contextmanager
    def _guarding(self, part: Part) -> Iterator[None]:
        """One shard's trouble does not stop the others."""
        try:
            yield
        except LockedError as error:
            self._waiting.held[part] = str(error)
        except ShardError as error:
            logger.error("%s: %s", part.shard.name, error)
            self._count(part, ShardReport(part.shard.name, error=str(error)))

    def _count(self, part: Part, report: ShardReport) -> None:
        self._counted[part] = report
        self._waiting.note_progress()

    def _wait_for_locks(self) -> bool:
        """Say False if there is nothing more to wait for."""
        self._unopened += self._waiting.next_turn()
        return bool(self._unopened)

    def _show_progress(self) -> None:
        shards_ahead = len(self._unopened) + len(self._waiting.held)
        ahead = shards_ahead * self._tasks_found // self._shards_with_tasks
        self._on_progress(self.finished, self._tasks_found + ahead)
