"""The worker's loop: keep the model's queue full from shard after shard, and journal what comes back."""

import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from recaption.rewrite import Result
from recaption.rewrite.checks import Failure
from recaption.shards.document import ABSENT
from recaption.shards.errors import LockedError, ShardError
from recaption.shards.history import Run
from recaption.shards.records import Entry, Task, value_hash
from recaption.shards.shard import Shard
from recaption.shards.writer import ShardWriter
from recaption.worker.plan import Plan
from recaption.worker.report import Report, ShardReport
from recaption.worker.stop import Stop, Stopped

logger = logging.getLogger("recaption")

MAX_OPEN_SHARDS = 100  # Each holds a lock, a journal and a thread.
MAX_WAIT_SECONDS = 600.0  # With nothing to do but wait for other processes.

OnProgress = Callable[[int, int], None]
"""Takes the rows finished by this worker, and an estimate of all that it has to do."""


@dataclass(eq=False)
class _OpenShard:
    writer: ShardWriter
    run: Run
    unfinished: int
    has_retries: bool


@dataclass(eq=False, slots=True)
class _Row:
    """A task and its shard: the key under which the rewriter knows a caption."""

    shard: _OpenShard
    task: Task


class Job:
    """Never waits for a lock while it holds one, so workers cannot deadlock."""

    def __init__(
        self, plan: Plan, stop: Stop, on_progress: OnProgress = lambda finished, total: None
    ) -> None:
        self._plan, self._options, self._rewriter = plan, plan.options, plan.rewriter
        self._stop, self._on_progress = stop, on_progress
        self._retry_only = plan.history.admit(
            plan.settings, overwrite=plan.options.overwrite, retry_failed=plan.options.retry_failed
        )
        self._run: Run | None = None
        self._unopened = deque(plan.shards)
        self._locked: dict[Shard, str] = {}  # And by whom. They get another turn once our own are closed.
        self._waited = 0.0  # Seconds, since a shard was last dealt with.
        self._open: list[_OpenShard] = []
        self._unsubmitted: deque[_Row] = deque()
        self._tasks_found = self._shards_with_tasks = 0
        self._reasons_shown: set[str] = set()
        self._report = Report()
        self.finished = 0

    def run(self) -> Report:
        try:
            self._work()
        except Stopped:
            logger.info("stopping: saving the finished rows")
            self._save()
        finally:
            for shard in self._open:
                shard.writer.close()
        self._report.unreached = len(self._plan.shards) - len(self._report.shards)
        return self._report

    def _work(self) -> None:
        while self._unopened or self._open or self._locked:
            self._stop.check()
            if self._unsubmitted and self._rewriter.has_room:
                self._submit(self._unsubmitted.popleft())
            elif self._unopened and self._rewriter.has_room and len(self._open) < MAX_OPEN_SHARDS:
                self._visit(self._unopened.popleft())
            elif self._open:
                self._collect()
            elif not self._wait_for_locks():
                break
        self._update_history()

    def _update_history(self) -> None:
        """What `_join_run` would have stored, had a row needed the model."""
        history, report = self._plan.history, self._report
        if self._retry_only or len(report.failed_shards) == len(report.shards):
            return
        if history.settings != self._plan.settings:
            self._join_run()
        elif history.overwriting and not self._options.overwrite and report.tally.outdated:
            history.end_overwriting()

    def _visit(self, shard: Shard) -> None:
        try:
            tally = shard.stored_tally(self._plan.goal)
            has_work = tally is None or tally.pending or (tally.failed and self._options.retry_failed)
            if tally and not has_work and shard.backup.is_at_rest():
                self._count(ShardReport(shard.name, tally))
            else:
                self._take(shard)
        except LockedError as error:
            self._locked[shard] = str(error)
        except ShardError as error:
            self._fail(shard, error)

    def _take(self, shard: Shard) -> None:
        goal = self._plan.goal
        with ExitStack() as owned:
            writer = owned.enter_context(ShardWriter(shard, goal))
            snapshot = writer.open()
            ledger = shard.ledger(snapshot, goal)
            tasks = list(ledger.tasks(pending=not self._retry_only, failed=self._options.retry_failed))
            if not tasks:
                self._commit(writer)
                return
            # The model first: if it cannot load, no settings are fixed and no backup is left behind.
            if any(not isinstance(self._rewriter.recipe.read(task.source), Failure) for task in tasks):
                with self._stop.interruptible():
                    self._rewriter.load()
            opened = _OpenShard(writer, self._join_run(), len(tasks), any(task.attempts for task in tasks))
            shard.backup.ensure(snapshot.data, goal.field, opened.run.number)
            self._open.append(opened)
            owned.pop_all()
        self._unsubmitted += (_Row(opened, task) for task in tasks)
        self._tasks_found += len(tasks)
        self._shards_with_tasks += 1
        self._show_progress()

    def _join_run(self) -> Run:
        options = self._options
        self._run = self._run or self._plan.history.join(
            self._plan.settings,
            str(options.engine.model),
            overwrite=options.overwrite,
            retry_failed=options.retry_failed,
        )
        return self._run

    def _submit(self, row: _Row) -> None:
        if row.task.source is ABSENT:
            detail = f"the row has no field {self._options.caption_key!r}"
            self._record(Result(row, None, "missing", detail))
        else:
            self._rewriter.submit(row, row.task.source, row.task.attempts + 1)

    def _collect(self) -> None:
        with self._stop.interruptible():
            results = self._rewriter.poll()
        for result in results:
            self._record(result)
        self._show_progress()

    def _record(self, result: Result) -> None:
        row: _Row = result.key
        shard, task = row.shard, row.task
        shard.writer.record(
            Entry(
                key=task.key,
                field=self._plan.goal.field,
                run=shard.run.number,
                settings=shard.run.settings.id,
                source=value_hash(task.source),
                replaces=task.replaces,
                attempts=result.attempts or task.attempts + 1,
                text=result.text,
                reason=result.reason,
                detail=result.detail,
            )
        )
        if result.reason and result.reason not in self._reasons_shown:
            self._reasons_shown.add(result.reason)
            place = f"{shard.writer.shard.name} {task.key!r}"
            logger.warning("%s is the first row to fail as %s: %s", place, result.reason, result.detail)
        self.finished += 1
        shard.unfinished -= 1
        if not shard.unfinished:
            self._close(shard)

    def _close(self, shard: _OpenShard) -> None:
        self._open.remove(shard)
        with shard.writer:
            self._commit(shard.writer)

    def _commit(self, writer: ShardWriter) -> None:
        try:
            self._count(ShardReport(writer.shard.name, writer.commit(keep_backup=self._options.keep_backup)))
        except LockedError as error:  # Not waited for: every try adds to the undo file.
            logger.warning("%s: %s; our captions wait in its journal", writer.shard.name, error)
        except ShardError as error:
            self._fail(writer.shard, error)

    def _save(self) -> None:
        for shard in self._open:  # All journals first, in case there is no time to fold them.
            shard.writer.sync()
        for shard in list(self._open):
            if not shard.has_retries:  # Only its journal can tell the next worker which rows were retried.
                self._close(shard)

    def _count(self, shard: ShardReport) -> None:
        self._report.shards.append(shard)
        self._waited = 0.0

    def _fail(self, shard: Shard, error: ShardError) -> None:
        logger.error("%s: %s", shard.name, error)
        self._count(ShardReport(shard.name, error=str(error)))

    def _wait_for_locks(self) -> bool:
        """Pause, and give the shards that others hold another turn. Say False if the wait is over."""
        if self._waited >= MAX_WAIT_SECONDS:
            for shard, why in self._locked.items():
                logger.warning(
                    "gave up waiting to write %r in %s: %s", self._plan.goal.field, shard.name, why
                )
            return False
        if not self._waited:
            shard, why = next(iter(self._locked.items()))
            logger.info("waiting for %s, at most %.0f min: %s", shard.name, MAX_WAIT_SECONDS / 60, why)
        pause = min(0.2 + self._waited / 10, 5.0)  # Many workers may be asking one file server.
        with self._stop.interruptible():
            time.sleep(pause)
        self._waited += pause
        self._unopened += self._locked
        self._locked.clear()
        return True

    def _show_progress(self) -> None:
        ahead = (len(self._unopened) + len(self._locked)) * self._tasks_found // self._shards_with_tasks
        self._on_progress(self.finished, self._tasks_found + ahead)
