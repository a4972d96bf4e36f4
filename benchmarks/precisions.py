"""Precisions side by side: memory, KV capacity, one request's decoding, and the rewrite workload.

All engines are loaded at once and take turns. Plain weights are rounded, which runs as fast as a calibrated
checkpoint does. Linux only.
"""

import argparse
import re
import statistics
import time
from pathlib import Path

from peers.recaption_arm import generate
from peers.workloads import Workloads

from recaption import EngineArgs, LLMEngine, SamplingParams
from recaption.bench.machine import chip_name

DECODED_TOKENS = 48
# With speculation, the rate alone would depend on what each precision happens to write.
ENGINE_SETTINGS = {"ifb_mode": True, "omit_prompt": True, "disable_speculation": True}


def anonymous_bytes():
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def decode_rate(engine, prompt):
    engine.add_request(
        "alone", prompt, SamplingParams(temperature=0, max_tokens=DECODED_TOKENS + 1, ignore_eos=True)
    )
    engine.step()
    start = time.perf_counter()
    while engine.has_unfinished_requests():
        engine.step()
    return DECODED_TOKENS / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("captions", type=Path)
    parser.add_argument(
        "precisions", nargs="+", help="the first is the one that the others are compared with"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--rows", type=int, default=64)
    args = parser.parse_args()
    workload = Workloads(args.captions, args.model).rewrite(args.rows)
    print(f"{chip_name()}; {args.model}; {workload.describe()}")

    engines, figures = {}, {}
    for precision in args.precisions:
        before = anonymous_bytes()
        engine = LLMEngine(EngineArgs(args.model, precision=precision, **ENGINE_SETTINGS))
        cache, engines[precision] = engine.cache_config, engine
        figures[precision] = {
            "GB loaded": (anonymous_bytes() - before) / 1e9,
            "KV tokens a GB": cache.block_size * 1e9 / cache.block_bytes,
        }
    rates = [
        {name: decode_rate(engine, workload.warm_up[0]) for name, engine in engines.items()} for _ in range(5)
    ]
    for precision, engine in engines.items():
        figures[precision]["tokens/s alone"] = statistics.median(rate[precision] for rate in rates)
        start = time.perf_counter()
        texts = generate(engine, workload.prompts, workload.max_tokens, workload.exact)
        figures[precision]["captions/s"] = len(texts) / (time.perf_counter() - start)

    base = figures[args.precisions[0]]
    for precision, its in figures.items():
        print(engines[precision].describe())
        print(
            "  "
            + "; ".join(f"{value:,.2f} {name} ({value / base[name]:.2f}x)" for name, value in its.items())
        )


if __name__ == "__main__":
    main()
