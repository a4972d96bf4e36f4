"""Compare models and engine settings on your own captions, for speed and for quality."""

import argparse
import math
from contextlib import suppress
from pathlib import Path

from recaption.bench import output
from recaption.bench.arm import Row
from recaption.cli import bench_arms, bench_flags, flags, recipe_flags
from recaption.engine.args import EngineArgs
from recaption.errors import InputError
from recaption.rewrite.recipe_file import choose_recipe
from recaption.worker.options import Options
from recaption.worker.report import ExitCode
from recaption.worker.sample import first_different_rows
from recaption.worker.stop import Stop, Stopped


def add_flags(parser: flags.Parser) -> None:
    parser.usage = "%(prog)s --data_path DIR|FILE --arm WORD ... --arm WORD ... [options]"
    help = (
        "a precision, a model, a server's base URL, any engine flag as KEY=VALUE, and name=NAME; "
        "the first arm is the baseline"
    )
    parser.flag("--arm", help, nargs="*", action="append", default=[], metavar="WORD")
    count = flags.at_least(1)
    parser.flag("--rows", "in each repeat (default: %(default)s)", type=count, default=32, metavar="N")
    parser.flag("--repeats", "each on fresh rows (default: %(default)s)", type=count, default=6, metavar="N")
    help = "what quality is measured against, in the words of --arm (default: the unquantized model)"
    parser.flag("--reference", help, nargs="+", metavar="WORD")
    help = "how many rows are compared with it, or 0 for none (default: %(default)s)"
    parser.flag("--reference-rows", help, type=flags.at_least(0), default=32, metavar="N")
    parser.flag("--max-kl", "exit with 3 if an arm's mean KL is above this", type=nats, metavar="NATS")
    parser.switch("--one-at-a-time", "never keep two arms loaded, even if they seem to fit")
    bench_flags.add_output_flag(parser)
    parser.data_flags(save_dir=None)
    recipe_flags.add_source_flags(parser)
    recipe_flags.add_recipe_flags(parser)
    recipe_flags.add_decoding_flags(parser)
    EngineArgs.add_cli_args(parser)


def nats(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and at least 0, not {text}")
    return value


def run(args: argparse.Namespace, stop: Stop) -> int:
    from recaption.bench.ab import Comparison, Experiment
    from recaption.bench.ab_report import make_report

    shared, paths = EngineArgs.from_cli_args(args), output.report_paths("ab", args.output)
    if len(arms := bench_arms.parse_arms(args.arm, shared)) < 2:
        raise InputError("give two arms or more, such as --arm w8a8kv8 --arm w4a8kv4")
    with stop.interruptible():
        recipe = choose_recipe(args.recipe, args.prompt).with_options(**recipe_flags.recipe_options(args))
        options = Options(shared, args.caption_key, args.field)
        found = first_different_rows(flags.location(args, None), options, recipe, args.rows * args.repeats)
        _refuse_among_shards(paths, args.data_path)
        reference = bench_arms.choose_reference(args.reference, arms, shared) if args.reference_rows else None
    if args.max_kl is not None and not reference:
        raise InputError("--max-kl needs a reference: an unquantized model, and --reference-rows above 0")
    output.require_writable(paths)
    rows = [Row(*each) for each in found]
    comparison = Comparison(
        Experiment(
            *(arms, rows, args.rows, args.repeats, recipe, args.max_attempts),
            *(reference, args.reference_rows, args.one_at_a_time),
        )
    )
    with suppress(Stopped), stop.interruptible():
        comparison.run()
    if not comparison.whole_repeats:
        stop.check()
    report, passed = make_report(comparison, str(args.data_path), args.max_kl)
    bench_flags.publish(report, "ab", paths)
    stop.check()
    return ExitCode.DONE if passed else ExitCode.FAILED if comparison.standing else ExitCode.BAD_INPUT


def _refuse_among_shards(paths: list[Path], data: Path) -> None:
    for path in paths:
        if data.resolve() in (path.resolve(), path.parent.resolve()):
            raise InputError(f"{path} would be among the shards: give another --output")
