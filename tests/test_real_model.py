import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import accuracy
from recaption import SamplingParams
from recaption.conv_templates import get_conv_template, get_conv_template_name
from tests.engines import drain, make_engine

pytestmark = pytest.mark.real_model

QUESTIONS = [
    "What is the capital of France?",
    "Describe a lighthouse on a rocky coast at dusk, in one sentence.",
    "Shorten this: A brown dog with a red collar runs along a wet beach while gulls circle overhead.",
]


@pytest.fixture(scope="module")
def reference(real_model):
    return AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)


def ask_as_qserve_scripts_do(engine, model):
    prompts = []
    for key, question in enumerate(QUESTIONS):
        chat = get_conv_template(get_conv_template_name(model))
        chat.append_message(chat.roles[0], question)
        chat.append_message(chat.roles[1], "")
        prompts.append(chat.get_prompt())
        params = SamplingParams(temperature=0, max_tokens=40, stop_token_ids=[128001, 128009])
        assert engine.add_request(str(key), prompts[-1], params)
    return prompts, sorted(drain(engine), key=lambda output: output["id"])


def test_float32_gives_the_greedy_tokens_of_transformers(real_model, reference):
    engine = make_engine(real_model, precision="w16a16", dtype="float32", max_num_batched_tokens=24)
    for prompt, output in zip(*ask_as_qserve_scripts_do(engine, real_model), strict=True):
        inputs = engine.tokenizer(prompt, return_tensors="pt")
        expected = reference.generate(**inputs, do_sample=False, max_new_tokens=40)
        assert output["token_ids"] == expected[0, inputs.input_ids.shape[1] :].tolist()


@pytest.mark.parametrize("ifb_mode", [False, True])
def test_int8_answers_and_stops_by_itself(real_model, ifb_mode):
    _, outputs = ask_as_qserve_scripts_do(make_engine(real_model, ifb_mode=ifb_mode), real_model)
    assert "Paris" in outputs[0]["text"]
    assert outputs[0]["finish_reason"] == "stop"


def test_int8_accuracy(real_model, reference, shared_data):
    text = (shared_data / "wikitext2" / "wiki.test.raw").read_text(encoding="utf-8")
    result = accuracy.measure(make_engine(real_model), reference, text)
    assert result.mean_kl <= 0.006
    assert result.same_top_token >= 0.945
