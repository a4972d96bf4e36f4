"""Count the rows that are done, failed and pending. Exits as a run that ended here would."""

import argparse
import json
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from recaption.cli import flags
from recaption.cli.console import counts, outdated, plural
from recaption.shards.history import History, Run
from recaption.shards.listing import Location, find_shards
from recaption.shards.records import Tally
from recaption.shards.shard import Shard
from recaption.worker.report import ExitCode, Report
from recaption.worker.status import failed_rows, survey, survey_untouched
from recaption.worker.stop import Stop

logger = logging.getLogger("recaption")


def add_flags(parser: flags.Parser) -> None:
    parser.data_flags()
    parser.flag(
        "--output_key", "the field to count (default: all that we write)", type=flags.name, metavar="K"
    )
    parser.max_failed_flag()
    parser.switch("--failures", "list the failed rows as JSON Lines")
    parser.switch("--json", "print the counts as JSON")


def run(args: argparse.Namespace, stop: Stop) -> int:
    with stop.interruptible():
        location = flags.location(args, args.save_dir)
        if args.output_key:
            histories = [History(location.folder, args.output_key)]
        else:
            histories = [history for history in History.of_all_fields(location.folder) if history.live_runs]
        reports = (
            _written(location, histories, args)
            if histories
            else [_untouched(find_shards(location).shards, args)]
        )
    # WORK_REMAINS outranks FAILED, as it does within a field.
    return max((report.exit_code(args.max_failed) for report in reports), default=ExitCode.DONE)


def _written(location: Location, histories: list[History], args: argparse.Namespace) -> list[Report]:
    shards = {history: find_shards(location, history.field).shards for history in histories}
    reports = {history: survey(shards[history], history.goal) for history in histories}
    if args.failures:
        for history, report in reports.items():
            _print_failures(shards[history], history, report)
    elif args.json:
        fields = {
            history.field: _tally_json(report.tally) | {"runs": [asdict(run) for run in history.runs]}
            for history, report in reports.items()
        }
        _print_json({history.field: report for history, report in reports.items()}.items(), fields)
    else:
        for history, report in reports.items():
            _print_field(history, report)
    return list(reports.values())


def _untouched(shards: Sequence[Shard], args: argparse.Namespace) -> Report:
    report, with_text = survey_untouched(shards)
    rows = report.tally.rows
    if args.failures:
        _log_failed_shards(report)
    elif args.json:
        fields = {name: _tally_json(Tally(done, pending=rows - done)) for name, done in with_text.items()}
        _print_json([(None, report)], fields)
    else:
        _print_untouched(report, with_text)
    return report


def _print_field(history: History, report: Report) -> None:
    tally = report.tally
    print(f"Field {history.field!r}, {plural(len(report.shards), 'shard')}, {counts(tally)}")
    if tally.journalled:
        print(
            f"  Done, but only in a journal so far: {plural(tally.journalled, 'row')}, for `rewrite` to save."
        )
    if tally.outdated and history.settings:
        print(f"  {outdated(tally)}")
    for each in history.runs:
        print(f"  {_describe(each)}")
    _print_shards(report)


def _print_untouched(report: Report, with_text: Counter[str]) -> None:
    print(f"No field has been written here: {plural(len(report.shards), 'shard')}, {counts(report.tally)}")
    for name, rows in with_text.most_common():
        print(f"  Field {name!r} has text in {plural(rows, 'row')}")
    _print_shards(report)


def _print_shards(report: Report) -> None:
    print(f"{'rows':>10}{'done':>10}{'failed':>10}{'pending':>10}  shard")
    for shard in report.shards:
        numbers = (shard.tally.rows, shard.tally.done, shard.tally.failed, shard.tally.pending)
        note = "broken, and counted in its backup, which a run will restore" if shard.broken else shard.error
        cells = "".join(f"{'-' if shard.error else number:>10}" for number in numbers)
        print(f"{cells}  {shard.name}" + (f": {note}" if note else ""))


def _describe(each: Run) -> str:
    kinds = {"overwrite": each.overwrite, "failed rows only": each.retry_only, "recheck": each.recheck}
    kinds["undone"] = each.undone
    notes = "".join(f" ({kind})" for kind, applies in kinds.items() if applies)
    task = each.settings.recipe
    return f"Run {each.number}{notes}: {each.started}, {each.model_name}, {each.settings.precision}, {task}"


def _print_failures(shards: Sequence[Shard], history: History, report: Report) -> None:
    _log_failed_shards(report)
    for row in failed_rows(shards, history.goal, report):
        why = {"reason": row.record.reason, "detail": row.record.detail, "attempts": row.record.attempts}
        why["last_text"] = row.record.last_text
        print(json.dumps({"shard": row.shard, "key": row.key, "field": history.field, **why}))


def _log_failed_shards(report: Report) -> None:
    for shard in report.failed_shards:
        logger.error("%s: %s", shard.name, shard.error)


def _print_json(reports: Iterable[tuple[str | None, Report]], fields: dict[str, Any]) -> None:
    total, shards = Tally(), []
    for field, report in reports:
        total += report.tally
        shards += [
            {"name": shard.name, "field": field, **_tally_json(shard.tally), "error": shard.error}
            | {"broken": shard.broken}
            for shard in report.shards
        ]
    print(json.dumps(_tally_json(total) | {"fields": fields, "shards": shards}, indent=2))


def _tally_json(tally: Tally) -> dict[str, Any]:
    return {"rows": tally.rows, **asdict(tally)}
