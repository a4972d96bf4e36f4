"""How long planning and `status` take over many small finished shards.

    python -m benchmarks.many_shards [--shards 100000] [--rows 4] [--folder DIR] [--look-ups]

A real run, with a generator that answers at once, finishes the first thousand shards. The rest are copies of
those and of their stored state, with their times. Each step is the real command in a process of its own.
--look-ups runs each again under strace, and counts the system calls that name a file of the data set.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.shard_scaling import SENTENCE, in_a_new_process, run_command, write_model

ORIGINALS = 1000
WORKERS = 512


def name(index: int) -> str:
    return f"shard-{index:06}.json"


def write_finished(folder: Path, model: Path, shards: int, rows: int) -> None:
    folder.mkdir()
    for index in range(min(shards, ORIGINALS)):
        numbers = range(index * rows, (index + 1) * rows)
        content = {f"{row:09}": {"caption": f"{SENTENCE * 8}Crate {row}."} for row in numbers}
        (folder / name(index)).write_text(json.dumps(content))
    in_a_new_process(run_command, ["rewrite", "--model", str(model), "--data_path", str(folder)], None)
    states = folder / ".recaption" / "shards"
    for index in range(ORIGINALS, shards):
        shutil.copy2(folder / name(index % ORIGINALS), folder / name(index))
        shutil.copytree(states / name(index % ORIGINALS), states / name(index))
    os.sync()


def steps(model: Path, shard_list: Path, shards: int) -> Iterator[tuple[str, list[str], int]]:
    """Each step's name and command, and how many shards it must report."""
    rewrite = ["rewrite", "--model", str(model)]
    one_of_many = [*rewrite, "--num_jobs", str(WORKERS // 8), "--job_id", "0", "--gpu_id", "0"]
    share = len(range(0, shards, WORKERS))
    yield "`rewrite`: plan, and skip every shard", rewrite, shards
    yield f"`rewrite`, one worker of {WORKERS}", one_of_many, share
    yield "The same with `--shard_list`", [*one_of_many, "--shard_list", str(shard_list)], share
    yield "`status --quick`", ["status", "--quick"], shards
    yield "`status`, which reads every row", ["status"], shards


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def count_look_ups(command: list[str], folder: Path) -> int:
    log = folder.with_name("strace.log")
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=%file", "-o", str(log)]
    subprocess.run([*strace, *command], capture_output=True, check=True)
    with log.open() as lines:
        return sum(f'"{folder}/' in line for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shards", type=int, default=100_000)
    parser.add_argument("--rows", type=int, default=4, help="in each shard")
    parser.add_argument("--folder", type=Path, help="where to write (default: the temporary folder)")
    parser.add_argument("--look-ups", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as root:
        folder, model, shard_list = Path(root, "data"), Path(root, "model"), Path(root, "shards.txt")
        write_model(model)
        write_finished(folder, model, args.shards, args.rows)
        shard_list.write_text("".join(f"{name(index)}\n" for index in range(args.shards)))
        print("| Step | Time | CPU time |" + " Look-ups |" * args.look_ups)
        print("|---" * (3 + args.look_ups) + "|")
        for title, flags, reported in steps(model, shard_list, args.shards):
            command = [sys.executable, "-m", "recaption", *flags, "--data_path", str(folder)]
            start, cpu = time.perf_counter(), cpu_seconds()
            done = subprocess.run(command, capture_output=True, text=True)
            cells = [title, f"{time.perf_counter() - start:.1f} s", f"{cpu_seconds() - cpu:.1f} s"]
            if done.returncode or f"{reported * args.rows:,} done, 0 failed, 0 pending" not in done.stdout:
                sys.exit(f"{title} exited with {done.returncode}:\n{done.stderr}{done.stdout[:1000]}")
            cells += [f"{count_look_ups(command, folder):,}"] if args.look_ups else []
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
