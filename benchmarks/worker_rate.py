"""The shard worker against the bare engine on the same prompts, and the time each spends outside native code.

    python benchmarks/worker_rate.py captions.jsonl --model HuggingFaceTB/SmolLM2-360M-Instruct

`recaption rewrite` runs `distill` on JSON Lines shards, with its steering, checks, retries, journals and
commits. The bare engine gets each prompt that the worker sent, all at once, and writes as many tokens for
it. A first, untimed run of the worker finds those. Then the two take turns step by step, each on its own
clock, so that the machine's drift slows both alike. Loading is left out, and both start with the
instruction cached.
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from unittest import mock

from peers.recaption_arm import counters
from peers.workloads import read_captions

from recaption import EngineArgs, Rewriter, SamplingParams, cli
from recaption.bench.machine import describe_machine
from recaption.errors import InputError
from recaption.rewrite import ChatRequest, Completion, load_recipe
from recaption.rewrite.local import LocalGenerator

Requests = list[tuple[str, int]]  # Each prompt, and the number of tokens that were written for it.


class Timed(LocalGenerator):
    """A loaded engine with the instruction cached, and a clock of its own."""

    def __init__(self, args: EngineArgs, warm_up: str) -> None:
        super().__init__(args)
        prompt = self.render(load_recipe("distill").request({"caption": warm_up}, attempt=1))
        self.engine.add_request("warm-up", prompt, SamplingParams(temperature=0, max_tokens=8))
        while self.engine.has_unfinished_requests():
            self.engine.step()
        self.seconds, self._before = 0.0, counters(self.engine)

    def figures(self) -> dict[str, float]:
        """The counts show whether both sides did the same work."""
        figures = {name: total - self._before[name] for name, total in counters(self.engine).items()}
        if "native_seconds" in figures:
            figures["outside_native"] = 1 - figures["native_seconds"] / self.seconds
        return {"seconds": self.seconds} | figures


class Bare(Timed):
    def start(self, requests: Requests) -> None:
        start = time.perf_counter()
        for key, (prompt, length) in enumerate(requests):
            self.engine.add_request(
                key, prompt, SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
            )
        self.seconds += time.perf_counter() - start

    def run_until(self, seconds: float) -> None:
        while self.seconds < seconds and self.engine.has_unfinished_requests():
            start = time.perf_counter()
            self.engine.step()
            self.seconds += time.perf_counter() - start


class Worker(Timed):
    """The model of a real `recaption rewrite`. Between its steps, `rival` catches up."""

    def rewrite(self, shards: list[list[str]], flags: list[str], rival: Bare | None = None) -> Requests:
        self._rival, self._open, self._sent, self._paused = rival, {}, [], 0.0
        with tempfile.TemporaryDirectory() as folder:
            for number, captions in enumerate(shards):
                rows = "".join(json.dumps({"caption": caption}) + "\n" for caption in captions)
                Path(folder, f"{number:05}.jsonl").write_text(rows)
            with (
                mock.patch.object(Rewriter, "load", lambda rewriter: self._adopt(rewriter)),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                self._start = time.perf_counter()
                code = cli.main(
                    ["rewrite", "--data_path", folder, "--keep-going", "--max-failed", "1", *flags]
                )
                self.seconds = time.perf_counter() - self._start - self._paused
        if code:
            raise SystemExit(f"the worker ended with code {code}")
        return [(self.render(request), length) for request, length in self._sent if length]

    def submit(self, key: Hashable, request: ChatRequest) -> None:
        self._open[key] = len(self._sent)
        self._sent.append((request, 0))
        super().submit(key, request)

    def poll(self) -> list[Completion]:
        if self._rival:
            start = time.perf_counter()
            self._rival.run_until(start - self._start - self._paused)
            self._paused += time.perf_counter() - start
        ended = super().poll()
        for completion in ended:
            index = self._open.pop(completion.key)
            self._sent[index] = (self._sent[index][0], completion.new_tokens)
        return ended

    def _adopt(self, rewriter: Rewriter) -> "Worker":
        rewriter._model = self
        return self


def measure(
    args: EngineArgs, captions: list[str], shard_count: int, flags: Sequence[str] = ()
) -> dict[str, object]:
    """The last caption is for the warm-up. `flags` go to the worker."""
    *rows, warm_up = captions
    shards = [
        rows[i * len(rows) // shard_count : (i + 1) * len(rows) // shard_count] for i in range(shard_count)
    ]
    flags = ["--model", args.model, *flags]
    requests = Worker(args, warm_up).rewrite(shards, flags)
    if not requests:
        raise SystemExit("no caption reached the model")
    bare, worker = Bare(args, warm_up), Worker(args, warm_up)
    bare.start(requests)
    if Counter(worker.rewrite(shards, flags, bare)) != Counter(requests):
        raise SystemExit("the worker's second run did other work than its first")
    bare.run_until(float("inf"))
    return {
        "machine": describe_machine(),
        "engine": worker.describe(),
        "captions": len(rows),
        "shards": shard_count,
        "requests": len(requests),
        "new_tokens": sum(length for _, length in requests),
        "worker": worker.figures(),
        "bare": bare.figures(),
        "worker_share_of_bare_rate": bare.seconds / worker.seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("captions", type=Path, help='JSON Lines with a "caption" field')
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--shards", type=int, default=4)
    args = EngineArgs.add_cli_args(parser).parse_args()
    if not 1 <= args.shards <= args.rows:
        parser.error("--shards must be between 1 and --rows")
    try:
        result = measure(
            EngineArgs.from_cli_args(args), read_captions(args.captions, args.rows + 1), args.shards
        )
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
