import itertools
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from recaption import SamplingParams
from recaption.errors import InputError
from tests.engines import drain, forcing, generate, greedy, make_engine
from tests.tiny import END, save_tiny_model

FLOAT32 = {"precision": "w16a16", "dtype": "float32"}
EOS = [END, *range(5, 250, 8)]
"""So many that a random model often meets one."""
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (1, 15, 32)]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """One model, in transformers and in the engine."""
    folder = tmp_path_factory.mktemp("beams")
    return save_tiny_model(folder, eos_token_id=EOS, initializer_range=0.2), make_engine(folder, **FLOAT32)


@pytest.fixture
def engine(tiny_model):
    return make_engine(tiny_model)


def theirs(model, prompt, max_tokens, n=1, eos=EOS, **options):
    ids = torch.tensor([prompt])
    found = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=max_tokens,
        num_return_sequences=n,
        eos_token_id=eos,
        **options,
    )
    rows = found[:, len(prompt) :].tolist()
    return [row[: next((i + 1 for i, token in enumerate(row) if token in eos), None)] for row in rows]


def ours(engine, prompts, **options):
    """Each prompt's finished dicts, from one batch."""
    for key, prompt in enumerate(prompts):
        assert engine.add_request(key, None, SamplingParams(temperature=0, **options), prompt)
    finished = drain(engine)
    return [[output for output in finished if output["key"] == key] for key in range(len(prompts))]


def token_ids(outputs):
    return [output["token_ids"] for output in outputs]


def test_the_beams_are_those_of_transformers(pair):
    model, engine = pair
    widths, found, reasons = (2, 3, 5), {}, set()
    for k, penalty, early in itertools.product(widths, [-0.5, 0.0, 1.0, 2.0], [False, True, "never"]):
        options = {"num_beams": k, "n": k, "length_penalty": penalty, "early_stopping": early}
        results = ours(engine, PROMPTS, max_tokens=20, **options)
        expected = [theirs(model, prompt, 20, **options) for prompt in PROMPTS]
        assert list(map(token_ids, results)) == expected, options
        found.setdefault((penalty, early), []).extend(expected)
        for outputs in results:
            assert [output["index"] for output in outputs] == list(range(k))
            for output in outputs:
                assert output["finish_reason"] == ("stop" if output["token_ids"][-1] in EOS else "length")
                reasons.add(output["finish_reason"])

    # Each setting must have mattered, or the comparison would say nothing of it.
    assert reasons == {"stop", "length"}
    assert found[0.0, False] != found[2.0, False]
    assert found[2.0, True] != found[2.0, False] != found[2.0, "never"]
    greedy_tokens = list(map(token_ids, ours(engine, PROMPTS, max_tokens=20)))
    assert [beams[:1] for beams in found[1.0, False]] != greedy_tokens * len(widths)


def no_odd_tokens_after_an_odd_count(generated, scores):
    if len(generated) % 2:
        scores[1::2] = -torch.inf
    return scores


def test_penalties_processors_and_stop_ids_work_as_in_transformers(pair):
    def processor(ids, scores):
        rows = zip(ids[:, len(prompt) :], scores.clone(), strict=True)
        return torch.stack([no_odd_tokens_after_an_odd_count(*row) for row in rows])

    (model, engine), prompt = pair, PROMPTS[2]
    stops, options = list(range(0, 250, 30)), {"num_beams": 4, "n": 3, "max_tokens": 20}
    plain = theirs(model, prompt, **options)
    for mine, its in [
        ({"repetition_penalty": 0.5},) * 2,
        ({"logits_processors": [no_odd_tokens_after_an_odd_count]}, {"logits_processor": [processor]}),
        ({"stop_token_ids": stops, "ignore_eos": True}, {"eos": stops}),
    ]:
        expected = theirs(model, prompt, **options, **its)
        assert token_ids(*ours(engine, [prompt], **options, **mine)) == expected != plain


@pytest.mark.real_model
@pytest.mark.slow
def test_a_real_model_s_beams_are_those_of_transformers(real_model):
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    engine = make_engine(real_model, **FLOAT32, max_model_len=64)
    text = "<|im_start|>user\nCorrect the grammar: He go home.<|im_end|>\n<|im_start|>assistant\n"
    prompt, eos = engine.tokenizer.encode(text), engine.tokenizer.eos_token_id
    reasons = set()
    for options in ({"num_beams": 3, "n": 3}, {"num_beams": 2, "length_penalty": 0, "early_stopping": True}):
        (outputs,) = ours(engine, [prompt], max_tokens=12, **options)
        assert token_ids(outputs) == theirs(model, prompt, 12, eos=[eos], **options)
        reasons |= {output["finish_reason"] for output in outputs}
    assert "stop" in reasons


@pytest.mark.parametrize("disable_prefix_cache", [False, True])
@pytest.mark.parametrize("ifb_mode", [False, True])
def test_the_prompt_is_computed_once_and_its_blocks_are_shared(tiny_model, disable_prefix_cache, ifb_mode):
    engine = make_engine(tiny_model, disable_prefix_cache=disable_prefix_cache, ifb_mode=ifb_mode)
    scheduler, pool = engine.scheduler, engine.scheduler.pool
    engine.add_request("k", None, greedy(60, num_beams=4), range(100))
    for step in range(1, 60):
        (output,) = engine.step()
        assert len(output["tokens"]) == 100 + step
        assert scheduler.counters.computed_tokens == 100 + 4 * (step - 1)
        assert [pool.holders(block) for block in scheduler.running[0].blocks[:6]] == [4] * 6
        # Beams hold one full block between them exactly if they agree up to its end.
        for one, other in itertools.combinations(scheduler.running, 2):
            for index in range(one.computed // 16):
                alike = one.tokens[: 16 * index + 16] == other.tokens[: 16 * index + 16]
                assert (one.blocks[index] == other.blocks[index]) == alike
    assert pool.holders(scheduler.running[0].blocks[6]) > 1, "a generated block is shared too"
    assert len(drain(engine)) == 1
    assert (scheduler.counters.passes, scheduler.counters.cached_tokens) == (60, 0)


def test_logprobs_follow_the_returned_beam(engine):
    prompt = PROMPTS[1]
    options = {"logprobs": 2, "prompt_logprobs": 2, "frequency_penalty": 1.0}
    (outputs,) = ours(engine, [prompt], num_beams=3, n=3, max_tokens=9, **options)
    for output in outputs:
        scored = generate(engine, prompt + output["token_ids"], greedy(1, prompt_logprobs=2))
        assert output["prompt_logprobs"] + output["logprobs"] == scored["prompt_logprobs"]


def choosing(engine, *steps):
    """A processor that allows, at each step, these letters with these scores."""

    def choose(generated, scores):
        scores[:] = -torch.inf
        for letter, score in steps[len(generated)].items():
            scores[engine.tokenizer.convert_tokens_to_ids(letter)] = score
        return scores

    return [choose]


def test_a_stop_string_ends_one_beam_and_the_others_go_on(engine):
    steps = choosing(engine, {"x": 0}, {"a": -1, "b": -2}, {"c": 0}, {"d": -1})
    (outputs,) = ours(engine, [[1]], num_beams=2, n=2, max_tokens=4, stop="bc", logits_processors=steps)
    assert [(output["text"], output["finish_reason"]) for output in outputs] == [
        ("xacd", "length"),
        ("x", "stop"),
    ]


def test_a_beam_with_no_way_on_is_dropped(engine):
    def dead_end(generated, scores):
        return scores - torch.inf if engine.tokenizer.decode(generated) == "a" else scores

    steps = [*choosing(engine, {"a": 0, "b": -1}, {"c": 0}), dead_end]
    assert generate(engine, "x", greedy(2, num_beams=2, logits_processors=steps))["text"] == "bc"


def test_an_error_stands_in_for_each_beam_that_cannot_be_had(engine):
    (outputs,) = ours(engine, [[1]], num_beams=3, n=2, logits_processors=[forcing(40, END)])
    assert [output["finish_reason"] for output in outputs] == ["stop", "error"]
    assert outputs[0]["token_ids"] == [40, END]
    assert "only 1 of 2" in outputs[1]["error"]


@pytest.mark.parametrize(
    "broken", [lambda x: x * torch.nan, lambda x: x + torch.inf, lambda x: x - torch.inf, lambda _: 1 / 0]
)
def test_a_search_that_breaks_fails_alone(engine, broken):
    processors = [lambda generated, scores: broken(scores) if len(generated) == 2 else scores]
    engine.add_request("bad", "x", greedy(5, num_beams=3, logits_processors=processors))
    engine.add_request("good", "x", greedy(5, num_beams=3))
    bad, good = drain(engine)
    assert (bad["finish_reason"], len(bad["token_ids"]), good["finish_reason"]) == ("error", 2, "length")


def test_the_context_ends_a_search_in_a_pool_that_holds_one_beam(tiny_model, engine):
    cramped = make_engine(tiny_model, max_model_len=32, num_kv_blocks=2)
    output = generate(cramped, [1] * 20, greedy(None, num_beams=4))
    assert output == generate(engine, [1] * 20, greedy(12, num_beams=4))
    assert output["finish_reason"] == "length"


def test_more_beams_than_seats_are_refused(tiny_model):
    engine = make_engine(tiny_model, max_num_seqs=3)
    with pytest.raises(InputError, match=r"num_beams must be at most max_num_seqs \(3\), not 4"):
        engine.add_request("k", "x", greedy(2, num_beams=4))
    assert len(generate(engine, "x", greedy(2, num_beams=3))["token_ids"]) == 2


@pytest.mark.parametrize("ifb_mode", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 7, 18])
def test_an_abort_takes_every_beam_and_leaves_the_rest_alone(tiny_model, engine, ifb_mode, steps):
    cramped = make_engine(
        tiny_model, max_model_len=64, num_kv_blocks=9, max_num_batched_tokens=5, ifb_mode=ifb_mode
    )
    for key in ("gone", "kept", "gone"):
        cramped.add_request(key, key * 2, greedy(30, num_beams=3))
    for _ in range(steps):
        cramped.step()
    cramped.abort_request("gone")
    assert cramped.get_num_unfinished_requests() == 1
    assert token_ids(drain(cramped)) == [generate(engine, "keptkept", greedy(30, num_beams=3))["token_ids"]]
