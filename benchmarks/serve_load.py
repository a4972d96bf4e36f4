"""What the HTTP service costs, and how it stands up to a crowd.

1. The first rows of a JSON Lines file with a `caption` field go through `Rewriter` in this process, then
   through /rewrite, one caption a request, from concurrent clients, while another client times /health.
   Each side first warms up on other captions. Loading is left out.
2. Rounds of many clients at once, a third of which hang up, against a short queue. After each: the
   statuses, the KV blocks still held, and the server's resident memory. That grows until the prefix cache
   is full, at about 8,192 tokens, so part 1 needs some 64 dense captions for it to be flat here.

The exit code is 1 if a target is missed.
"""

import argparse
import asyncio
import gc
import itertools
import json
import resource
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

from serve_clients import ServerProcess, exchange, request_bytes, storm, wait_until

from recaption import EngineArgs, Rewriter
from recaption.bench.machine import chip_name

WARM_UP_ROWS = 4
LEAST_SHARE, MOST_HEALTH_MS, MOST_GROWTH = 0.9, 100, 0.03
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"


def run_offline(args, warm_up, captions):
    rewriter = Rewriter(EngineArgs(args.model, threads=args.threads))
    list(rewriter.rewrite(warm_up))
    start = time.perf_counter()
    texts = {result.key: result.text for result in rewriter.rewrite(captions)}
    return texts, time.perf_counter() - start, rewriter.load().describe()


async def run_served(server, captions, clients):
    texts, latencies, remaining = {}, [], enumerate(captions)

    async def client():
        for index, caption in remaining:
            _, answer = await exchange(server, request_bytes("/rewrite", {"caption": caption}))
            texts[index] = json.loads(answer)["results"][0]["text"]

    async def probe():
        while True:
            asked = time.perf_counter()
            status, _ = await exchange(server, HEALTH)
            latencies.append(1000 * (time.perf_counter() - asked) if status == 200 else float("inf"))
            await asyncio.sleep(0.1)

    async with asyncio.TaskGroup() as tasks:
        probing, start = tasks.create_task(probe()), time.perf_counter()
        await asyncio.gather(*(client() for _ in range(clients)))
        seconds = time.perf_counter() - start
        probing.cancel()
    return texts, seconds, latencies


def compare(server, args, warm_up, captions, offline, offline_seconds):
    asyncio.run(run_served(server, warm_up, args.clients))
    served, seconds, latencies = asyncio.run(run_served(server, captions, args.clients))
    share, same = offline_seconds / seconds, sum(served[key] == text for key, text in offline.items())
    print(f"offline: {len(captions) / offline_seconds:.2f} captions/s")
    print(f"{args.clients} clients: {len(captions) / seconds:.2f} captions/s, {share:.0%} of that")
    print(f"the same result: {same} of {len(captions)}, of which {list(served.values()).count(None)} failed")
    median, worst = statistics.median(latencies), max(latencies)
    print(f"/health, {len(latencies)} times: median {median:.1f} ms, worst {worst:.1f} ms", flush=True)
    return {"rate": share >= LEAST_SHARE, "text": same == len(captions), "/health": worst <= MOST_HEALTH_MS}


def weather_storms(server, args):
    statuses, memory, freed = set(), [], True
    for seed in range(args.rounds):
        outcomes = asyncio.run(storm(server, args.crowd, seed))
        with suppress(TimeoutError):
            wait_until(server.is_idle, seconds=30)
        freed &= server.is_idle()
        statuses |= outcomes.keys()
        memory.append(server.metric("process_resident_memory_bytes"))
        blocks = server.metric("recaption_kv_blocks_used")
        print(
            f"round {seed + 1}: {dict(outcomes)}; {blocks:.0f} KV blocks held; {memory[-1] / 2**20:.0f} MiB"
        )
    return {
        "statuses": statuses <= {200, 429, "hung up"},
        "KV blocks": freed,
        "memory": memory[-1] <= memory[0] * (1 + MOST_GROWTH),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--rows", type=int, default=96)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--crowd", type=int, default=1000, help="clients in a round")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--queue", type=int, default=128, help="the server's --max-queued-items")
    args = parser.parse_args()
    if args.queue < args.clients or args.rounds < 2:
        parser.error("--queue must be at least --clients, and --rounds at least 2")

    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    with args.captions.open(encoding="utf-8") as lines:
        rows = [json.loads(line)["caption"] for line in itertools.islice(lines, args.rows + WARM_UP_ROWS)]
    warm_up, captions = rows[:WARM_UP_ROWS], rows[WARM_UP_ROWS:]
    offline, seconds, engine = run_offline(args, warm_up, captions)
    print(f"{chip_name()}; {engine}; {len(captions)} captions", flush=True)
    gc.collect()
    gc.freeze()  # A collection here would count as the server's latency.

    flags = ["--model", args.model, "--max-items", args.queue, "--max-queued-items", args.queue]
    with ServerProcess(*flags, *(["--threads", args.threads] if args.threads else [])) as server:
        server.wait_until_ready()
        met = compare(server, args, warm_up, captions, offline, seconds) | weather_storms(server, args)
    missed = [target for target, is_met in met.items() if not is_met]
    print(f"missed: {', '.join(missed)}" if missed else "every target was met")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
