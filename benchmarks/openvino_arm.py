"""OpenVINO GenAI's side of rewrite_workload.py, run in its own environment: JSON in, JSON out."""

import json
import sys
import time

import openvino_genai as genai


def run(job):
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.max_num_batched_tokens = job["batched_tokens"]
    scheduler.cache_size = job["cache_gb"]
    pipeline = genai.ContinuousBatchingPipeline(job["model"], scheduler, "CPU", job["properties"])
    config = genai.GenerationConfig(
        max_new_tokens=job["new_tokens"], ignore_eos=True, do_sample=False, apply_chat_template=False
    )
    pipeline.generate(job["warm_up"], [config] * len(job["warm_up"]))
    start = time.perf_counter()
    results = pipeline.generate(job["prompts"], [config] * len(job["prompts"]))
    texts = [result.m_generation_ids[0] for result in results]
    return {"seconds": time.perf_counter() - start, "texts": texts, "engine": f"GenAI {genai.__version__}"}


if __name__ == "__main__":
    print(json.dumps(run(json.load(sys.stdin))))
