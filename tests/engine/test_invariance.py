"""A request gives the same tokens, and the same log-probabilities to the last bit, however it is run."""

import dataclasses
import random

import pytest

from recaption import SamplingParams
from tests.engines import NATIVE_KERNEL_SETS, drain, make_engine
from tests.quant.formats.packers import save_as
from tests.tiny import save_tiny_model

SLOW_REFERENCE = pytest.param("reference", marks=pytest.mark.slow)


def requests(count, vocabulary, longest):
    chance = random.Random(1)
    instruction = chance.choices(range(vocabulary), k=37)
    sampled = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1}
    return [
        (
            str(i),
            None,
            SamplingParams(
                **(sampled if i % 2 else {"temperature": 0}),
                seed=i,
                logprobs=0,
                ignore_eos=True,
                max_tokens=chance.randint(1, longest),
            ),
            instruction[: chance.choice([37, 37, 20, 0])]
            + chance.choices(range(vocabulary), k=chance.randint(1, longest)),
        )
        for i in range(count)
    ]


def run(engine, batch):
    for request in batch:
        assert engine.add_request(*request)
    results = {}
    for output in drain(engine):
        results.setdefault(output["key"], []).append((output["token_ids"], output["logprobs"]))
    return results


def check_invariance(model, kernels, batch, **precision):
    def engine(**options):
        return make_engine(model, kernels=kernels, max_model_len=128, **precision, **options)

    alone = max(params.num_beams for _, _, params, _ in batch)
    expected = run(
        engine(max_num_seqs=alone, threads=1, disable_prefix_cache=True, disable_speculation=True), batch
    )
    assert len(expected) == len(batch)

    cached = engine(max_num_seqs=64, threads=2)
    assert run(cached, batch) == expected, "batch 64, cold cache"
    cold_hits = cached.scheduler.counters.cached_tokens
    assert run(cached, random.Random(2).sample(batch, len(batch))) == expected, "shuffled, warm cache"
    assert cached.scheduler.counters.cached_tokens > 2 * cold_hits > 0

    assert run(engine(max_num_seqs=7, max_num_batched_tokens=13), batch) == expected, "batch 7, chunked"
    assert run(engine(ifb_mode=False, block_size=32), batch) == expected, "static, larger blocks"

    assert run(engine(max_num_seqs=alone), batch) == expected, "alone, with drafts"

    cramped = engine(num_kv_blocks=9, disable_speculation=True)
    assert run(cramped, batch) == expected, "preempted"
    assert cramped.scheduler.counters.preemptions > 0
    return engine, expected


@pytest.mark.parametrize("kernels", [*NATIVE_KERNEL_SETS, SLOW_REFERENCE])
def test_tiny_model(tiny_model, kernels):
    check_invariance(tiny_model, kernels, requests(64, 256, longest=44))


@pytest.mark.parametrize("precision", ["w8a8kv8", "w4a8kv4"])
def test_beams_among_other_requests(tiny_model, precision):
    batch = requests(18, 256, longest=40)
    for i, (key, _, params, prompt) in list(enumerate(batch))[::2]:
        beams = {"num_beams": 2 + i % 5, "n": 2, "best_of": None, "stop_token_ids": list(range(8))}
        batch[i] = (key, None, dataclasses.replace(params, **beams), prompt)
    engine, expected = check_invariance(tiny_model, "auto", batch, precision=precision)

    assert run(engine(max_num_batched_tokens=3), batch) == expected, "a budget below num_beams"
    for ifb_mode in (False, True):
        cramped = engine(num_kv_blocks=8, disable_prefix_cache=True, ifb_mode=ifb_mode)
        assert run(cramped, batch) == expected, "a pool that holds one sequence"
        assert cramped.scheduler.counters.preemptions > 0
    reserving = engine(ifb_mode=False, num_kv_blocks=20)
    reserving.update_init_num_blocks(8)
    assert run(reserving, batch) == expected, "static, with blocks reserved"


@pytest.fixture(scope="module")
def windowed_model(tmp_path_factory):
    """One with all that a family can add: biases, head norms, and a window in one layer."""
    folder = tmp_path_factory.mktemp("windowed")
    window = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
    return save_tiny_model(folder, family="qwen3", attention_bias=True, head_dim=64, **window), folder


@pytest.mark.parametrize("kernels", [*NATIVE_KERNEL_SETS, SLOW_REFERENCE])
@pytest.mark.parametrize(
    ("precision", "group_size"), [("w4a8kv4", 128), ("w4a8kv4", -1), ("w4a8kv8", 128), ("w8a8kv4", -1)]
)
def test_4_bit_precisions(windowed_model, kernels, precision, group_size):
    batch = requests(16, 256, longest=24)
    check_invariance(windowed_model[1], kernels, batch, precision=precision, group_size=group_size)


@pytest.mark.parametrize("kernels", [*NATIVE_KERNEL_SETS, SLOW_REFERENCE])
def test_an_imported_checkpoint_with_reordered_groups(windowed_model, tmp_path, kernels):
    save_as("gptq-desc-act", *windowed_model, tmp_path)
    check_invariance(tmp_path, kernels, requests(16, 256, longest=24))


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.parametrize("precision", ["w8a8kv8", "w4a8kv4"])
def test_real_model(real_model, precision):
    check_invariance(real_model, "auto", requests(64, 40_000, longest=44), precision=precision)
