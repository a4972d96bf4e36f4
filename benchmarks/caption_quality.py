"""Run `distill` on real captions: how many are accepted, in how many attempts, and how many are copies.

    python benchmarks/caption_quality.py captions.jsonl --rows 200 --pairs pairs.jsonl

The file is JSON Lines with a "caption" field. `--pairs` saves each source beside its rewrite, for reading.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

from recaption import EngineArgs, Rewriter
from recaption.bench.machine import chip_name
from recaption.rewrite.text import sentences, terms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--start", type=int, default=0)
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--pairs", type=Path)
    args = EngineArgs.add_cli_args(parser).parse_args()
    lines = args.captions.read_text("utf-8").splitlines()[args.start : args.start + args.rows]
    sources = [json.loads(line)["caption"] for line in lines]

    rewriter = Rewriter(EngineArgs.from_cli_args(args))
    print(chip_name(), rewriter.load().describe(), sep="\n")
    start = time.perf_counter()
    results = sorted(rewriter.rewrite(sources), key=lambda result: result.key)
    seconds = time.perf_counter() - start

    accepted = [result for result in results if result.ok]
    copies = sum(terms(each.text) in map(terms, sentences(sources[each.key])) for each in accepted)
    print(f"accepted: {len(accepted)} of {len(results)}, {len(accepted) / seconds:.2f} a second")
    print(f"attempts a row: {sum(result.attempts for result in results) / len(results):.3f}")
    print(f"a source sentence copied whole: {copies}")
    print(f"failed: {dict(Counter(result.reason for result in results if not result.ok))}")
    if args.pairs:
        pairs = ({"source": sources[result.key], **vars(result)} for result in results)
        args.pairs.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))


if __name__ == "__main__":
    main()
