"""What the shard worker costs apart from the model: time, bytes written and memory, by shard size.

    python benchmarks/shard_scaling.py [--rows 10000 100000] [--repeats 3] [--folder DIR]

Each figure is from the fastest of the repeats. Linux only: it reads /proc/self/io.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Hashable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

from recaption import EngineArgs, Rewriter
from recaption.rewrite import ChatRequest, Completion, Message
from recaption.shards.shard import Shard
from recaption.worker.job import Job
from recaption.worker.plan import DEFAULT_CAPTION_KEY, Options, make_plan
from recaption.worker.stop import Stop

SENTENCE = "A fisherman in orange overalls lifts a crate of mackerel onto a stone pier at dawn. "


class InstantGenerator:
    """Ends 32 requests a step, with the last 150 characters of each."""

    capacity = 256

    def __init__(self) -> None:
        self._queue: list[Completion] = []

    def describe(self) -> str:
        return "no model"

    def render(self, messages: tuple[Message, ...]) -> str:
        return messages[-1].content

    def submit(self, key: Hashable, request: ChatRequest) -> None:
        self._queue.append(Completion(key, self.render(request.messages)[-150:], "stop"))

    def poll(self) -> list[Completion]:
        ended, self._queue = self._queue[:32], self._queue[32:]
        return ended

    def abort(self, keys: Iterable[Hashable]) -> None:
        self._queue.clear()


def make_shard(path: Path, rows: int) -> None:
    captions = {f"{row:09}": {DEFAULT_CAPTION_KEY: f"{SENTENCE * 8}Picture {row}."} for row in range(rows)}
    path.write_text(json.dumps(captions))


def bytes_written() -> int:
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])


def rewrite(shard: Path, model: Path) -> tuple[float, int, int]:
    """Seconds, bytes written and peak memory in bytes."""
    start, written = time.perf_counter(), bytes_written()
    plan = make_plan([Shard(shard)], Options(EngineArgs(str(model))))
    tally = Job(replace(plan, rewriter=Rewriter(InstantGenerator())), Stop()).run().tally
    assert tally.done == tally.rows > 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return time.perf_counter() - start, bytes_written() - written, peak


def skip(shard: Path, model: Path) -> float:
    """Seconds for the real command, from the start of Python to its exit."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "recaption", "rewrite", "--data_path", shard, "--model", model]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def measure(rows: int, parent: Path | None) -> tuple[float, int, int, int, float]:
    # A process a task, so that peak memory is the worker's alone.
    fresh = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory(dir=parent) as folder, fresh:
        shard, model = Path(folder, "shard.json"), Path(folder, "model")
        model.mkdir()
        (model / "config.json").write_text("{}")
        (model / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")  # Never loaded.
        fresh.submit(make_shard, shard, rows).result()
        size = shard.stat().st_size
        return *fresh.submit(rewrite, shard, model).result(), size, skip(shard, model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to write (default: the temporary folder)")
    args = parser.parse_args()
    print("| Rows | Shard | Time | A row | Written | A row | Peak memory | Skip |\n" + "|---" * 8 + "|")
    for rows in args.rows:
        seconds, written, peak, size, skipped = min(measure(rows, args.folder) for _ in range(args.repeats))
        print(
            f"| {rows:,} | {size / 1e6:.1f} MB | {seconds:.2f} s | {seconds / rows * 1e6:.0f} µs "
            f"| {written / 1e6:.1f} MB | {written / rows:,.0f} B | {peak / 1e6:.0f} MB | {skipped:.2f} s |"
        )


if __name__ == "__main__":
    main()
