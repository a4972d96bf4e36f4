"""The first minutes on a GPU: the kernel suite, GEMMs beside cuBLAS, and captions a second.

    python benchmarks/gpu.py [--output gpu.json]
    TRITON_INTERPRET=1 python benchmarks/gpu.py --tiny    # no GPU: checks this script, and measures nothing

It needs pytest, but no network and no model files. The JSON is written again after each part.
"""

import argparse
import dataclasses
import gc
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from recaption import EngineArgs, LLMEngine, SamplingParams
from recaption.bench import gemm
from recaption.bench.clock import Clock
from recaption.bench.machine import card_name, describe_machine
from recaption.errors import InputError
from recaption.kernels.backend import Backend
from recaption.kernels.choice import choose_backend
from recaption.kernels.host import usable_cpus
from recaption.models.config import DecoderConfig

ROOT = Path(__file__).resolve().parents[1]
LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "dtype": "bfloat16",
}


@dataclasses.dataclass(frozen=True)
class Size:
    config: dict[str, Any]
    tests: str = "triton"
    row_counts: tuple[int, ...] = (16, 256, 2048)
    precisions: tuple[str, ...] = (
        "w8a8kv8",
        "w8a8kv4",
        "w4a8kv8",
        "w4a8kv4",
        "w16a16",
        "w16a16kv8",
        "w16a16kv4",
    )
    requests: int = 2048
    shared_tokens: int = 63
    prompt_tokens: int = 236
    new_tokens: int = 40


_TINY_WIDTHS = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
_TINY_HEADS = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 64}
FULL = Size(LLAMA_3_8B)
TINY = Size(LLAMA_3_8B | _TINY_WIDTHS | _TINY_HEADS, "triton and zero_row", (17,), ("w4a8kv4",), 1, 1, 2, 2)


def run_kernel_suite(size: Size, folder: Path) -> dict[str, Any]:
    """In several processes, since nearly all of its time goes into compiling."""
    pytest = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    files = [
        f"tests/kernels/test_{name}.py"
        for name in ("matmul", "quantize", "attention", "triton_sampling", "triton_tiles")
    ]
    if size is TINY:
        shares = [["-k", size.tests, files[1]]]
    else:
        listing = [*pytest, "--collect-only", "-k", size.tests, *files]
        lines = subprocess.run(
            listing, cwd=ROOT, capture_output=True, text=True, check=True
        ).stdout.splitlines()
        tests, count = [line for line in lines if "::" in line], min(usable_cpus(), 12)
        shares = [tests[first::count] for first in range(count)]
    reports = [folder / f"tests-{number}.xml" for number in range(len(shares))]
    options = {"cwd": ROOT, "env": os.environ | {"OMP_NUM_THREADS": "1"}, "stdout": subprocess.DEVNULL}
    runs = [
        subprocess.Popen([*pytest, f"--junitxml={report}", *share], **options)
        for report, share in zip(reports, shares, strict=True)
    ]
    codes = [run.wait() for run in runs]
    outcomes, failures = Counter[str](), {}
    for case in (
        case for path in reports if path.exists() for case in ElementTree.parse(path).iter("testcase")
    ):
        problem = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        outcomes["passed" if problem is None else problem.tag] += 1
        if problem is not None and problem.tag != "skipped":
            failures[case.get("name")] = problem.get("message", "")[:500]
    print("kernel suite:", dict(outcomes), *failures, flush=True)
    return {"ok": not any(codes), **outcomes, "failures": failures}


def compare_gemms(size: Size, backend: Backend, model: Path) -> list[dict[str, Any]]:
    clock = Clock.of(backend) if size is FULL else Clock(backend.device, cold_bytes=1, reading_seconds=0)
    shapes = gemm.layer_shapes(DecoderConfig.read(model))[: None if size is FULL else 1]
    results = gemm.compare_gemms(backend, shapes, size.row_counts, clock=clock)
    sums = [each for each in results if each.shape == gemm.SUM]
    cublas = {each.rows: each.seconds for each in sums if each.kind == gemm.BFLOAT16}
    for each in sums:
        ratio = f"{cublas[each.rows] / each.seconds:6.2f}x bf16" if cublas else ""
        print(f"{each.rows:5} rows  {each.kind:20}{each.seconds * 1e6:9.1f} us{ratio}", flush=True)
    return [dataclasses.asdict(each) for each in results]


def workload(size: Size, count: int, seed: int) -> list[str]:
    """Random prompts with the rewrite workload's shared start and mean length, as text."""
    chance, words = random.Random(seed), [f"t{token}" for token in range(size.config["vocab_size"])]
    shared, own = (
        random.Random(0).choices(words, k=size.shared_tokens),
        size.prompt_tokens - size.shared_tokens,
    )
    offsets = [chance.randint(0, own * 2 // 3) for _ in range(count // 2)]
    lengths = [own + sign * offset for offset in offsets for sign in (1, -1)] + [own] * (count % 2)
    chance.shuffle(lengths)
    return [" ".join(shared + chance.choices(words, k=length)) for length in lengths]


def caption(engine: LLMEngine, prompts: list[str], new_tokens: int) -> float:
    """The seconds from the first prompt's text to the last caption's."""
    params, generated = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True), 0
    start = time.perf_counter()
    for key, prompt in enumerate(prompts):
        engine.add_request(key, prompt, params)
    while engine.has_unfinished_requests():
        generated += sum(len(output["token_ids"]) for output in engine.step() if output["finished"])
    seconds = time.perf_counter() - start
    if generated != len(prompts) * new_tokens:
        raise RuntimeError(f"{generated} tokens were generated, not {len(prompts) * new_tokens}")
    return seconds


def measure_captions(size: Size, model: Path, precision: str) -> dict[str, Any]:
    # Random weights repeat themselves, so drafts would flatter them.
    options = {"load_format": "dummy", "ifb_mode": True, "omit_prompt": True, "disable_speculation": True}
    start = time.perf_counter()
    try:
        engine = LLMEngine(EngineArgs(str(model), precision=precision, kernels="triton", **options))
    except InputError as error:
        print(f"{precision}: {error}", flush=True)
        return {"precision": precision, "error": str(error)}
    result = {"precision": precision, "kernels": engine.model_config.kernels, "requests": size.requests}
    result |= {"start_up_seconds": time.perf_counter() - start}
    result |= {"kv_tokens": engine.cache_config.num_blocks * engine.cache_config.block_size}
    caption(engine, workload(size, size.requests // 8, seed=1), size.new_tokens)
    rate = size.requests / caption(engine, workload(size, size.requests, seed=2), size.new_tokens)
    alone = caption(engine, workload(size, 1, seed=3), size.new_tokens)
    print(f"{precision}: {rate:.1f} captions a second; one alone takes {alone * 1000:.0f} ms", flush=True)
    return result | {"captions_per_second": rate, "one_caption_seconds": alone}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--tiny", action="store_true", help="a tiny model, for Triton's interpreter")
    parser.add_argument("--precisions", nargs="*", help="default: all")
    parser.add_argument("--skip", nargs="+", choices=("tests", "gemms"), default=())
    args = parser.parse_args()
    size, start = TINY if args.tiny else FULL, time.perf_counter()
    try:
        backend = choose_backend("auto" if args.tiny else "cuda", "triton", 1)
    except InputError as error:
        parser.exit(2, f"{error}\n")
    results: dict[str, Any] = {
        **describe_machine(card_name(backend.device)),
        "kernels": backend.describe(),
        "captions": [],
    }

    def save(**more: Any) -> None:
        results.update(more, seconds=time.perf_counter() - start)
        args.output.write_text(json.dumps(results, indent=1))

    save(tiny=args.tiny)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(size.config))
        if "tests" not in args.skip:
            save(kernel_suite=run_kernel_suite(size, folder))
        if "gemms" not in args.skip:
            save(gemms=compare_gemms(size, backend, folder))
        for precision in size.precisions if args.precisions is None else args.precisions:
            gc.collect()
            torch.cuda.empty_cache()
            save(captions=[*results["captions"], measure_captions(size, folder, precision)])
    print(f"{results['seconds']:.0f} s in all; see {args.output}")
    has_failed = not results.get("kernel_suite", {"ok": True})["ok"]
    return int(has_failed or any("error" in each for each in results["captions"]))


if __name__ == "__main__":
    sys.exit(main())
