"""Rewrite the captions in a folder of shards, in place. Run it again to resume."""

import argparse
import logging
from contextlib import closing

from recaption.cli import flags, recipe_flags
from recaption.cli.console import ProgressDisplay, counts, duration, outdated, plural, rate
from recaption.engine.args import EngineArgs
from recaption.shards.listing import DataSet, find_shards, first_of
from recaption.shards.shard import Shard
from recaption.worker.job import Job
from recaption.worker.plan import DEFAULT_CAPTION_KEY, Options, Plan, make_plan
from recaption.worker.preview import Preview, preview
from recaption.worker.report import ExitCode, Report
from recaption.worker.stop import Stop

logger = logging.getLogger("recaption")


def add_flags(parser: flags.Parser) -> None:
    field, count, index = {"type": flags.name, "metavar": "K"}, flags.at_least(1), flags.at_least(0)
    parser.data_path_flag()
    parser.flag(
        "--caption_key", "the source field (default: %(default)s)", default=DEFAULT_CAPTION_KEY, **field
    )
    parser.flag("--output_key", "the field to write (default: the model's name)", **field)
    recipe_flags.add_recipe_flags(parser)
    recipe_flags.add_decoding_flags(parser)
    parser.switch("--overwrite", "redo the rows that were not made with these settings")
    parser.switch("--retry-failed", "give each failed row one more attempt")
    parser.max_failed_flag()
    parser.switch("--keep-backup", "keep X.json.backup when a shard is finished")
    parser.flag("--job_id", "take only shard job_id * gpus_per_job + gpu_id", type=index, metavar="J")
    parser.flag("--gpu_id", "see --job_id", type=index, metavar="G")
    parser.flag("--gpus_per_job", "see --job_id (default: 8)", type=count, default=8, metavar="N")
    parser.flag("--info_path", "a wids index, which numbers the shards", type=flags.path, metavar="FILE")
    parser.switch("--list", "print the numbering of the shards, and stop")
    parser.flag("--preview", "print N rewrites and an estimate, and write nothing", type=count, metavar="N")
    EngineArgs.add_cli_args(parser)


def run(args: argparse.Namespace, stop: Stop) -> int:
    with stop.interruptible():
        data = find_shards(args.data_path, args.info_path)
        if note := data.numbering_note():
            logger.info("%s", note)
        if args.list:
            _print_numbering(data, args.gpus_per_job)
            return ExitCode.DONE
        if not (shards := _select(data, args)):
            return ExitCode.DONE
        plan = make_plan(shards, _options(args))
        if args.preview:
            _print_preview(preview(plan, args.preview))
            return ExitCode.DONE
    with closing(ProgressDisplay()) as progress:
        job = Job(plan, stop, progress.update)
        report = job.run()
    _print_summary(plan, report, job.finished, progress.seconds)
    return report.exit_code(args.max_failed)


def _options(args: argparse.Namespace) -> Options:
    return Options(
        EngineArgs.from_cli_args(args),
        caption_key=args.caption_key,
        output_key=args.output_key,
        prompt=args.prompt,
        recipe=args.recipe,
        recipe_options=recipe_flags.recipe_options(args),
        max_attempts=args.max_attempts,
        overwrite=args.overwrite,
        retry_failed=args.retry_failed,
        keep_backup=args.keep_backup,
    )


def _select(data: DataSet, args: argparse.Namespace) -> list[Shard]:
    total = plural(len(data.shards), "shard")
    if args.job_id is None and args.gpu_id is None:
        logger.info("no --job_id or --gpu_id, so taking all shards (%d)", len(data.shards))
        return data.shards
    index = (args.job_id or 0) * args.gpus_per_job + (args.gpu_id or 0)
    if index >= len(data.shards):
        logger.info("index %d is past the end of %s: nothing to do", index, total)
        return []
    logger.info("taking %s, index %d of %s", data.shards[index].name, index, total)
    return [data.shards[index]]


def _print_numbering(data: DataSet, gpus_per_job: int) -> None:
    print("index\tjob_id\tgpu_id\tshard")
    for index, shard in enumerate(data.shards):
        print(index, *divmod(index, gpus_per_job), shard.name, sep="\t")


def _print_preview(shown: Preview) -> None:
    print(f"Prompt:\n{shown.prompt}\n")
    for place, source, result in shown.rows:
        outcome = f"after:  {result.text}" if result.ok else f"failed: {result.reason}: {result.detail}"
        print(f"{place}\n  before: {source}\n  {outcome}\n")
    pending = ("" if shown.pending_is_exact else "about ") + plural(shown.pending, "pending row")
    time = duration(shown.pending / shown.rows_per_second)
    print(f"Estimate: {pending} at {rate(shown.rows_per_second)} take {time} on one worker.")
    print("A preview that fills the batch (--max-num-seqs) estimates best. Nothing was written.")


def _print_summary(plan: Plan, report: Report, finished: int, seconds: float) -> None:
    tally, failed = report.tally, [shard.name for shard in report.failed_shards]
    if finished:
        print(f"Finished {plural(finished, 'row')} in {duration(seconds)}, {rate(finished / seconds)}.")
    if counted := len(report.shards) - len(failed):
        print(f"Field {plan.goal.field!r}, {plural(counted, 'shard')}, {counts(tally)}.")
    if failed:
        print(f"{plural(len(failed), 'shard')} failed: {first_of(failed)}")
    if tally.failed:
        print("`recaption status --failures` lists the failed rows, and --retry-failed tries them again.")
    retry_only = plan.history.settings not in (None, plan.settings) and not plan.goal.overwrite
    if retry_only and tally.pending:
        print("Other settings apply to failed rows only: the pending ones need the field's own.")
    elif report.work_remains:
        unreached = f" ({plural(report.unreached, 'shard')} not counted)" if report.unreached else ""
        print(f"Work remains{unreached}: run the same command again.")
    elif tally.outdated and not retry_only:
        print(outdated(tally))
