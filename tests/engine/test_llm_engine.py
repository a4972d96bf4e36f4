from collections import deque

import pytest
import torch

from recaption import ProfilingConfig, SamplingParams
from recaption.engine.params import ArrayProcessor
from recaption.errors import InputError
from tests.engines import drain, forcing, generate, greedy, make_engine
from tests.tiny import BOS, END, START, save_tiny_model


@pytest.fixture
def engine(tiny_model):
    return make_engine(tiny_model)


def saying(engine, text, **options):
    tokens = engine.tokenizer.encode(text, add_special_tokens=False)
    return SamplingParams(**{"max_tokens": len(tokens), "logits_processors": [forcing(*tokens)]} | options)


def test_running_and_finished_dicts(engine):
    prompt, (a, b) = engine.tokenizer.encode("hi"), engine.tokenizer.encode("ab", add_special_tokens=False)
    assert engine.add_request("long", None, greedy(1), [1] * 640) is False
    assert engine.add_request("k", "hi", saying(engine, "ab")) is True
    assert (len(engine.scheduler.waiting), engine.get_num_unfinished_requests()) == (1, 1)
    assert engine.step() == [{"id": 1, "key": "k", "tokens": [*prompt, a], "finished": False}]
    assert engine.step() == [
        {"id": 1, "key": "k", "text": "ab", "finished": True, "token_ids": [a, b], "finish_reason": "length"}
    ]
    assert engine.step() == []
    assert not engine.has_unfinished_requests()


def test_a_step_is_never_empty_during_a_chunked_prefill(tiny_model):
    engine = make_engine(tiny_model, max_num_batched_tokens=4)
    engine.add_request("k", "a prompt of many chunks", greedy(3))
    assert [output["finished"] for _ in range(3) for output in engine.step()] == [False, False, True]


@pytest.mark.parametrize("prompt", ["ab", "<s>ab"])
def test_one_bos(engine, prompt):
    engine.add_request("k", prompt, greedy(2))
    assert engine.step()[0]["tokens"][:-1] == [BOS, *engine.tokenizer.encode("ab", add_special_tokens=False)]


@pytest.mark.parametrize(
    ("said", "options", "text", "reason"),
    [
        ("ab<|im_end|>cd", {}, "ab", "stop"),
        ("ab<|im_end|>cd", {"skip_special_tokens": False}, "ab<|im_end|>", "stop"),
        ("ab<|im_end|>cd", {"ignore_eos": True}, "abcd", "length"),
        ("ab<|im_end|>", {}, "ab", "stop"),
        ("ab<|im_start|>cd", {"stop_token_ids": [START, 128009]}, "ab", "stop"),
        ("ab<|im_start|>cd", {"stop": "<|im_start|>"}, "ab", "stop"),
        ("one two three", {"stop": ["three", "tw"]}, "one ", "stop"),
        ("one two three", {"stop": "two", "include_stop_str_in_output": True}, "one two", "stop"),
        ("a long tail, then 🐈 and more", {"stop": "🐈"}, "a long tail, then ", "stop"),
        ("a<s><s>b", {"skip_special_tokens": False}, "a<s> <s>b", "length"),
        (
            "a<s><s>b",
            {"skip_special_tokens": False, "spaces_between_special_tokens": False},
            "a<s><s>b",
            "length",
        ),
    ],
)
def test_stops_and_text(engine, said, options, text, reason):
    output = generate(engine, "two", saying(engine, said, **options))
    assert (output["text"], output["finish_reason"]) == (text, reason)


def test_the_prompt_is_in_the_text_unless_omitted(tiny_model):
    engine = make_engine(tiny_model, omit_prompt=False)
    assert (
        generate(engine, "stop me: ", saying(engine, "now stop it", stop="stop"))["text"] == "stop me: now "
    )


def test_stop_tokens_come_from_the_config_and_the_tokenizer(tmp_path):
    save_tiny_model(tmp_path, eos_token_id=[7, 9])
    engine = make_engine(tmp_path)
    for stop in (7, 9, END):
        output = generate(engine, "x", SamplingParams(logits_processors=[forcing(40, stop)]))
        assert (output["token_ids"], output["text"]) == ([40, stop], engine.tokenizer.decode([40]))


def test_the_context_ends_a_request(tiny_model):
    output = generate(make_engine(tiny_model, max_model_len=32, num_kv_blocks=2), [1] * 20, greedy(None))
    assert (len(output["token_ids"]), output["finish_reason"]) == (12, "length")


def test_seeds_repeat_and_unseeded_requests_do_not(engine):
    def tokens(seed):
        return generate(engine, "x", SamplingParams(seed=seed, max_tokens=20, ignore_eos=True))["token_ids"]

    assert tokens(5) == tokens(5) != tokens(6)
    assert tokens(None) != tokens(None)


def test_best_of_returns_the_likeliest_of_the_same_samples(engine):
    def samples(**options):
        engine.add_request("k", "x" * 40, SamplingParams(seed=1, max_tokens=6, logprobs=0, **options))
        assert engine.get_num_unfinished_requests() == 1
        return sorted(drain(engine), key=lambda output: output["index"])

    five = samples(n=5)
    assert len({tuple(output["token_ids"]) for output in five}) == 5
    five.sort(key=lambda output: -sum(sum(position.values()) for position in output["logprobs"]))
    assert [output["token_ids"] for output in samples(n=2, best_of=5)] == [
        output["token_ids"] for output in five[:2]
    ]


def test_prompt_logprobs_are_whole_despite_the_cache_and_chunking(tiny_model):
    engine, prompt = make_engine(tiny_model, max_num_batched_tokens=7), list(range(50))
    cold, warm = (generate(engine, prompt, greedy(2, prompt_logprobs=2))["prompt_logprobs"] for _ in range(2))
    assert cold == warm
    assert cold[0] is None
    assert all(
        token in found and len(found) in (2, 3) for token, found in zip(prompt[1:], cold[1:], strict=True)
    )


class Favour(ArrayProcessor):
    def __call__(self, generated, logits):
        logits[40 + len(generated)] += 100
        return logits


def test_an_array_processor_works_in_place_and_leaves_the_logprobs_alone(engine):
    assert generate(engine, "x", greedy(3, logits_processors=[Favour()]))["token_ids"] == [40, 41, 42]
    in_place, through_torch = (
        generate(engine, "x", greedy(3, logprobs=2, logits_processors=[processor]))
        for processor in (Favour(), forcing(40, 41, 42))
    )
    assert in_place["logprobs"] == through_torch["logprobs"]


def test_parameters_are_copied(engine):
    params = saying(engine, "abc", stop=["z"])
    engine.add_request("k", "x", params)
    params.max_tokens = 1
    params.stop.append("b")
    params.logits_processors.clear()
    assert drain(engine)[0]["text"] == "abc"


def test_abort_takes_running_and_waiting_requests_by_key(tiny_model):
    engine = make_engine(tiny_model, max_num_seqs=2)
    for key in ("10", "1", "10", "0", "2"):
        engine.add_request(key, "x" * 30, greedy(5))
    engine.step()
    engine.abort_request("10")
    engine.abort_request(iter(["2", "unknown"]))
    assert sorted(output["key"] for output in drain(engine)) == ["0", "1"]


@pytest.mark.parametrize(
    "processor", [lambda _, logits: logits * torch.nan, lambda *_: 1 / 0, lambda *_: None]
)
def test_a_request_that_breaks_fails_alone(engine, processor):
    engine.add_request("bad", "x", greedy(3, logits_processors=[processor]))
    engine.add_request("good", "x", greedy(3))
    bad, good = drain(engine)
    assert (bad["finish_reason"], good["finish_reason"]) == ("error", "length")
    assert bad["error"]


@pytest.mark.parametrize(
    ("prompt", "options", "problem"),
    [
        (None, {}, "must be text"),
        ("a\ud800", {}, "lone surrogate"),
        (None, {"prompt_token_ids": []}, "empty"),
        (None, {"prompt_token_ids": [1, -200]}, "outside the vocabulary"),
        ("x", {"pil_image": object()}, "takes no image"),
    ],
    ids=["none", "surrogate", "empty", "id", "image"],
)
def test_a_bad_prompt_is_refused_with_its_cause(engine, prompt, options, problem):
    with pytest.raises(InputError, match=problem):
        engine.add_request("k", prompt, greedy(1), **options)
    assert not engine.has_unfinished_requests()


def test_static_mode_moves_a_frozen_batch_in_lockstep(tiny_model):
    engine = make_engine(tiny_model, ifb_mode=False, max_num_batched_tokens=8)
    for key, length in (("a", 1), ("b", 3)):
        engine.add_request(key, key * 20 * length, greedy(length))
    steps = [engine.step()]
    engine.add_request("late", "x", greedy(1))
    steps += [engine.step() for _ in range(4)]
    assert [[output["key"] for output in step] for step in steps] == [["a", "b"], ["b"], ["b"], ["late"], []]


@pytest.mark.parametrize("ifb_mode", [False, True])
def test_qserve_s_benchmark_loop(tiny_model, ifb_mode):
    engine = make_engine(tiny_model, ifb_mode=ifb_mode, benchmarking=True, max_num_batched_tokens=262144)
    engine.profiling_mode = True
    params = SamplingParams(top_p=0.95, top_k=40, temperature=0.7, stop_token_ids=list(range(260)))
    for i in range(5):
        engine.add_request(
            str(i), prompt=None, sampling_params=params, profiling_config=ProfilingConfig(100, 30)
        )
    engine.update_init_num_blocks(-(-130 // engine.cache_config.block_size))
    assert [len(engine.step()) for _ in range(31)] == [5] * 30 + [0]
    counters = engine.scheduler.counters
    assert counters.computed_tokens + counters.cached_tokens == 5 * 129


def test_only_aborting_a_waiting_request_walks_the_queue_and_only_once(tiny_model):
    walks = []

    class WatchedQueue(deque):
        def __iter__(self):
            walks.append(len(self))
            return super().__iter__()

    engine = make_engine(tiny_model, max_num_seqs=3)
    engine.scheduler.waiting = WatchedQueue()
    for key in range(100):
        engine.add_request(key, "x", greedy(2, num_beams=1 + key % 2))
    engine.step()
    engine.abort_request([1, 1, None])
    assert sum(output["finished"] for _ in range(6) for output in engine.step()) > 3
    assert walks == []
    engine.abort_request(range(98))
    assert (len(walks), engine.get_num_unfinished_requests()) == (1, 2)


def test_a_key_that_could_not_be_aborted_is_refused(engine):
    with pytest.raises(InputError, match="must be hashable"):
        engine.add_request(("a", []), "x", greedy(1))


def test_a_tuple_is_one_key_if_a_request_has_it(engine):
    for key in (("s", "7"), "7", "a", "b"):
        engine.add_request(key, "x", greedy(1))
    engine.abort_request(("s", "7"))
    engine.abort_request(("a", "b"))
    assert [output["key"] for output in drain(engine)] == ["7"]
