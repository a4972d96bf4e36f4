"""Rewrite the captions of a data set, in place or into --save_dir. Run it again to resume."""

import argparse
import dataclasses
import logging
from contextlib import closing

from recaption.cli import flags, recipe_flags
from recaption.cli.console import ProgressDisplay, counts, duration, outdated, plural, rate
from recaption.engine.args import EngineArgs
from recaption.errors import InputError
from recaption.rewrite.recipe_file import choose_recipe
from recaption.shards.history import Mode
from recaption.shards.listing import DataSet, first_of
from recaption.shards.records import WHOLE, Span
from recaption.worker.choices import choose_fields
from recaption.worker.job import Job
from recaption.worker.options import Options
from recaption.worker.plan import Plan, make_plan
from recaption.worker.preview import Preview, preview
from recaption.worker.report import ExitCode, Report
from recaption.worker.stop import Stop

logger = logging.getLogger("recaption")


def add_flags(parser: flags.Parser) -> None:
    field, count, index = {"type": flags.name, "metavar": "K"}, flags.at_least(1), flags.at_least(0)
    parser.data_flags(save_dir="write there, and leave the input alone")
    recipe_flags.add_source_flags(parser)
    parser.flag("--output_key", "the field to write (default: the recipe's, or the model's name)", **field)
    recipe_flags.add_recipe_flags(parser)
    recipe_flags.add_decoding_flags(parser)
    parser.switch("--overwrite", "redo the rows that were not made with these settings")
    parser.switch("--retry-failed", "give each failed row further attempts")
    parser.switch("--recheck", "redo just the rows whose stored text fails the recipe's checks")
    parser.max_failed_flag()
    parser.switch("--keep-going", "do not stop if nearly all rows fail, or get one caption")
    parser.switch("--keep-backup", "keep a shard's backup when it is finished")
    parser.worker_flags()
    parser.flag(
        "--start", "the first row to take, counted from 0 across shards", type=index, default=0, metavar="N"
    )
    parser.flag("--end", "the row to stop before", type=index, metavar="N")
    parser.switch("--list", "print the numbering of the shards, and stop")
    parser.flag("--preview", "print N rewrites and an estimate, and write nothing", type=count, metavar="N")
    EngineArgs.add_cli_args(parser)


def run(args: argparse.Namespace, stop: Stop) -> int:
    with stop.interruptible():
        options, recipe = _options(args), choose_recipe(args.recipe, args.prompt)
        fields = choose_fields(flags.location(args, args.save_dir), options, recipe)
        if note := fields.data.numbering_note():
            logger.info("%s", note)
        if args.list:
            _print_numbering(fields.data, args.gpus_per_job)
            return ExitCode.DONE
        if not (shards := flags.select(fields.data, args)):
            return ExitCode.DONE
        plan = make_plan(fields, shards, options)
        if args.preview:
            _print_preview(preview(plan, args.preview))
            return ExitCode.DONE
    with closing(ProgressDisplay()) as progress:
        job = Job(plan, stop, progress.update)
        report = job.run()
    _print_summary(plan, report, job.finished, progress.seconds)
    _print_advice(plan, report)
    return report.exit_code(args.max_failed)


def _options(args: argparse.Namespace) -> Options:
    if args.end is not None and args.end < args.start:
        raise InputError(f"--end {args.end} is before --start {args.start}")
    return Options(
        dataclasses.replace(EngineArgs.from_cli_args(args), local_rank=args.gpu_id),
        caption_key=args.caption_key,
        fields=args.field,
        output_key=args.output_key,
        recipe_options=recipe_flags.recipe_options(args),
        max_attempts=args.max_attempts,
        mode=Mode(args.overwrite, args.retry_failed, args.recheck),
        rows=Span(args.start, args.end),
        keep_backup=args.keep_backup,
        keep_going=args.keep_going,
    )


def _print_numbering(data: DataSet, gpus_per_job: int) -> None:
    print("index\tjob_id\tgpu_id\tshard")
    for index, shard in enumerate(data.shards):
        print(index, *divmod(index, gpus_per_job), shard.name, sep="\t")


def _print_preview(shown: Preview) -> None:
    print(f"Prompt:\n{shown.prompt}\n")
    for place, sources, result in shown.rows:
        print(place)
        for name, value in sources.items():
            print(f"  {'before' if len(sources) == 1 else name}: {value}")
        if result.ok:
            print(f"  after:  {result.text}")
        else:
            print(f"  failed: {result.reason}: {result.detail}")
        if result.last_text:
            print(f"  last:   {result.last_text}")
        print(f"  (attempt {result.attempts})\n" if result.attempts > 1 else "")
    pending = ("" if shown.pending_is_exact else "about ") + plural(shown.pending, "pending row")
    time = duration(shown.pending / shown.rows_per_second)
    print(f"Estimate: {pending} at {rate(shown.rows_per_second)} take {time} on one worker.")
    print("A preview that fills the batch (--max-num-seqs) estimates best. Nothing was written.")


def _print_summary(plan: Plan, report: Report, finished: int, seconds: float) -> None:
    tally, failed = report.tally, [shard.name for shard in report.failed_shards]
    if finished:
        print(f"Finished {plural(finished, 'row')} in {duration(seconds)}, {rate(finished / seconds)}.")
    rows = plan.options.rows
    within = (
        ""
        if rows == WHOLE
        else f" from row {rows.start:,}" + ("" if rows.end is None else f" up to {rows.end:,}")
    )
    if counted := len(report.shards) - len(failed):
        print(f"Field {plan.goal.field!r}{within}, {plural(counted, 'shard')}, {counts(tally)}.")
    if within and not (tally.rows or failed or report.unreached):
        print(f"There are no rows{within}.")
    if plan.options.mode.recheck and not (finished or report.unreached):
        print("No stored text is left that fails the checks.")
    if report.escaped:
        print(f"Escaped with ', so that no spreadsheet runs them: {plural(report.escaped, 'caption')}.")
    if failed:
        print(f"{plural(len(failed), 'shard')} failed: {first_of(failed)}")


def _print_advice(plan: Plan, report: Report) -> None:
    tally, mode = report.tally, plan.options.mode
    if tally.failed:
        print("`recaption status --failures` lists the failed rows, and --retry-failed tries them again.")
    retry_only = plan.history.settings not in (None, plan.settings) and not mode.overwrite
    if report.alarm:
        logger.error("giving up: %s", report.alarm)
        print(
            "The job gave up. Check the source field, recipe and model with --preview, then run with "
            "--overwrite and better settings, or with --keep-going if this is as it should be."
        )
    elif mode.recheck and tally.pending:
        print("--recheck redoes stored text only: the pending rows need a run without it.")
    elif retry_only and tally.pending:
        print("Other settings apply to failed rows only: the pending ones need the field's own.")
    elif report.work_remains:
        unreached = f" ({plural(report.unreached, 'shard')} not counted)" if report.unreached else ""
        print(f"Work remains{unreached}: run the same command again.")
    elif tally.outdated and not (retry_only or mode.recheck):
        print(outdated(tally))
