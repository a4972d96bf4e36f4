"""Captions a second on the rewrite workload, beside OpenVINO GenAI int8. `make bench` sets the peer up.

The first rows of a JSON Lines file with a `caption` field, each in a chat prompt that asks for one sentence;
greedy; exactly 40 new tokens each; all submitted at once, after a warm-up on other captions. Loading is left
out; tokenizing and detokenizing are in. Each run is a process of its own, and the engines take turns.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from machine import chip_name
from transformers import AutoTokenizer

NEW_TOKENS, WARM_UP_ROWS = 40, 4
PROMPT = (
    "Rewrite the following detailed image description as one sentence of at most 30 words. Keep the main "
    "subject, its action and its setting, and invent nothing.\n\nDescription: {}\n\n"
    "Answer with the new sentence alone, and nothing else."
)
OPENVINO_SETTINGS = {
    "defaults": {},
    "groups of 64": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "64"},
}


def read_prompts(path, model, count):
    tokenizer = AutoTokenizer.from_pretrained(model)
    with path.open(encoding="utf-8") as lines:
        captions = [json.loads(line)["caption"] for line in itertools.islice(lines, count + WARM_UP_ROWS)]
    chats = [[{"role": "user", "content": PROMPT.format(caption)}] for caption in captions]
    prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    ids = tokenizer(prompts[:count]).input_ids
    mean, shared = statistics.mean(map(len, ids)), len(os.path.commonprefix(ids))  # noqa: RUF071
    print(f"{chip_name()}; {model}; {len(ids)} prompts of {mean:.0f} tokens on average, {shared} shared")
    return {"prompts": prompts[:count], "warm_up": prompts[count:], "new_tokens": NEW_TOKENS}


def run_arm(python, script, job):
    command = [python, Path(__file__).with_name(script)]
    answer = subprocess.run(command, input=json.dumps(job), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(answer.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--engine", type=json.loads, default={}, help="EngineArgs fields, as a JSON object")
    parser.add_argument("--openvino", nargs=2, metavar=("PYTHON", "EXPORTED_MODEL"), help="also run the peer")
    args = parser.parse_args()

    job = read_prompts(args.captions, args.model, args.rows)
    arms = {
        "recaption": (
            sys.executable,
            "recaption_arm.py",
            job | {"engine": {"model": args.model} | args.engine},
        )
    }
    if args.openvino:
        python, exported = args.openvino
        for name, properties in OPENVINO_SETTINGS.items():
            settings = {"model": exported, "properties": properties, "batched_tokens": 512, "cache_gb": 4}
            arms[f"OpenVINO, {name}"] = (python, "openvino_arm.py", job | settings)

    rates = {name: [] for name in arms}
    for repeat in range(args.repeats):
        for name, arm in arms.items():
            result = run_arm(*arm)
            rates[name].append(len(result["texts"]) / result["seconds"])
            if not repeat:
                print(f"{name}: {result['engine']}\n  first caption: {result['texts'][0]!r}", flush=True)
    ours = statistics.median(rates["recaption"])
    for name, its_rates in rates.items():
        median = statistics.median(its_rates)
        ratio = "" if name == "recaption" else f"; recaption is {ours / median:.2f}x"
        print(f"{name}: {median:.2f} captions/s ({min(its_rates):.2f} to {max(its_rates):.2f}){ratio}")


if __name__ == "__main__":
    main()
