"""Our side of rewrite_workload.py: a JSON job on stdin, a JSON result on stdout."""

import json
import sys
import time

from recaption import EngineArgs, LLMEngine, SamplingParams


def generate(engine, prompts, new_tokens):
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    for index, prompt in enumerate(prompts):
        engine.add_request(index, prompt, params)
    texts = {}
    while engine.has_unfinished_requests():
        texts |= {output["key"]: output["text"] for output in engine.step() if output["finished"]}
    return [texts[index] for index in range(len(prompts))]


def run(job):
    engine = LLMEngine.from_engine_args(EngineArgs(**job["engine"], ifb_mode=True, omit_prompt=True))
    generate(engine, job["warm_up"], job["new_tokens"])
    start = time.perf_counter()
    texts = generate(engine, job["prompts"], job["new_tokens"])
    return {"seconds": time.perf_counter() - start, "texts": texts, "engine": engine.describe()}


if __name__ == "__main__":
    print(json.dumps(run(json.load(sys.stdin))))
