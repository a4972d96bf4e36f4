"""Measure speed and quality: of settings on your data, of the engine or its kernels, or of servers."""

from recaption.cli import bench_ab, bench_kernels, bench_rollouts, bench_throughput, flags


def add_flags(parser: flags.Parser) -> None:
    parser.commands(
        {"ab": bench_ab, "throughput": bench_throughput, "kernels": bench_kernels, "rollouts": bench_rollouts}
    )
