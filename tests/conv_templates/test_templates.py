import shutil

import pytest
from transformers import AutoTokenizer

from recaption.conv_templates import get_conv_template, get_conv_template_name, get_model_name_from_path
from tests.tiny import END, byte_tokenizer

VICUNA = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
CHATML = "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n"
LLAMA3 = (
    "<|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n"
)


def prompt(name, turns, system=None):
    chat = get_conv_template(name)
    if system:
        chat.set_system_message(system)
    for index, text in enumerate(turns):
        chat.append_message(chat.roles[index % 2], text)
    return chat.get_prompt()


@pytest.mark.parametrize("open_turn", ["", None])
@pytest.mark.parametrize(
    ("name", "system", "expected"),
    [
        ("raw", None, "U"),
        ("llama-2", None, "[INST] U [/INST]"),
        ("llama-2", "S", "[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]"),
        ("vicuna_v1.1", None, f"{VICUNA} USER: U ASSISTANT:"),
        ("zero_shot", None, VICUNA.replace("user", "human") + "\n### Human: U\n### Assistant:"),
        ("llama-3", None, f"<|begin_of_text|>{LLAMA3}"),
        (
            "llama-3",
            "S",
            f"<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>{LLAMA3}",
        ),
        ("Yi-34b-chat", None, CHATML),
        ("Yi-34b-chat", "S", f"S<|im_end|>\n{CHATML}"),
        ("qwen-7b-chat", None, f"<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{CHATML}"),
    ],
)
def test_qserve_s_prompts(name, system, expected, open_turn):
    assert prompt(name, ["U", open_turn], system) == expected


def test_second_turns():
    turns = ["U", "A", "V", None]
    assert prompt("llama-2", turns) == "[INST] U [/INST] A </s><s>[INST] V [/INST]"
    assert prompt("vicuna_v1.1", turns, "S") == "S USER: U ASSISTANT: A</s>USER: V ASSISTANT:"


def test_templates_and_copies_are_fresh():
    chat = get_conv_template("llama-3")
    chat.append_message("user", "one")
    copy = chat.copy()
    copy.update_last_message("two")
    copy.stop_token_ids.clear()
    assert (chat.messages, chat.stop_token_ids) == ([["user", "one"]], [128001, 128009])
    assert get_conv_template("llama-3").messages == []
    with pytest.raises(KeyError):
        get_conv_template("chatml")


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/absent/Yi-34B-Chat", "Yi-34b-chat"),
        ("/absent/Qwen1.5-72B", "qwen-7b-chat"),
        ("/absent/llama/vicuna-13b", "vicuna_v1.1"),
        ("/absent/yiming/Llama-3-8B-Instruct-QServe", "llama-3"),
        ("/absent/Llama3.1/checkpoint-5/", "llama-3"),
        ("/absent/llama-30b", "llama-2"),
        ("/absent/yiming/Mistral-7B", "zero_shot"),
    ],
)
def test_guesses_from_a_path(path, name):
    assert get_conv_template_name(path) == name


def test_a_model_s_own_template_wins(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "llama-3")
    name = get_conv_template_name(str(folder))
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    assert prompt(name, ["U", ""], "S") == expected
    assert get_conv_template(name).stop_token_ids == [END]


def test_a_model_without_one_gets_the_guess(tmp_path):
    byte_tokenizer(chat_template=None).save_pretrained(tmp_path / "vicuna")
    assert get_conv_template_name(str(tmp_path / "vicuna")) == "vicuna_v1.1"


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/m/Llama-3/", "Llama-3"),
        ("org/name", "name"),
        ("run/checkpoint-500/", "run_checkpoint-500"),
        ("checkpoint-500", "checkpoint-500"),
    ],
)
def test_model_names(path, name):
    assert get_model_name_from_path(path) == name
