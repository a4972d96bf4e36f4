import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from recaption.errors import InputError
from tests.engines import KERNEL_SETS, generate, greedy, make_engine
from tests.tiny import save_tiny_model

PROMPT = list(range(20, 120))
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "plain": {},
    "tied": {"tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "ungrouped heads": {"num_key_value_heads": 6, "head_dim": 64},
    "padded heads": {"head_dim": 20, "attention_bias": True},
    "llama3 rope": {"rope_parameters": LLAMA3_ROPE},
    "yarn rope": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 2.0,
            "original_max_position_embeddings": 320,
        }
    },
    "sharded": {"shard_size": "200KB"},
}


def divergence(model, folder, **options):
    """The mean KL divergence from transformers over the prompt."""
    engine = make_engine(folder, max_num_batched_tokens=37, **options)
    found = generate(engine, PROMPT, greedy(1, prompt_logprobs=260))["prompt_logprobs"][1:]
    ours = torch.tensor(
        [[position[token] for token in range(260)] for position in found], dtype=torch.float64
    )
    with torch.no_grad():
        theirs = model(torch.tensor([PROMPT])).logits[0, :-1].double().log_softmax(-1)
    return (theirs.exp() * (theirs - ours)).sum(-1).abs().mean()


@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_transformers(tmp_path, variant):
    model = save_tiny_model(tmp_path, **VARIANTS[variant])
    assert divergence(model, tmp_path, precision="w16a16", dtype="float32") < 1e-7
    assert 1e-6 < divergence(model, tmp_path) < 2e-3


@pytest.mark.parametrize("kernels", KERNEL_SETS)
@pytest.mark.parametrize("precision", ["w8a8", "w16a16kv8"])
def test_every_kernel_set_stays_close(tmp_path, kernels, precision):
    assert divergence(save_tiny_model(tmp_path), tmp_path, precision=precision, kernels=kernels) < 2e-3


@pytest.mark.parametrize("dtype", ["auto", "half", "bfloat16"])
def test_16_bit_baselines_stay_close(tmp_path, dtype):
    assert 1e-7 < divergence(save_tiny_model(tmp_path), tmp_path, precision="w16a16", dtype=dtype) < 1e-3


def test_weights_come_from_quant_path(tmp_path, tiny_model):
    other = save_tiny_model(tmp_path, seed=1)
    assert divergence(other, tiny_model, quant_path=str(tmp_path)) < 2e-3 < divergence(other, tiny_model)


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def edit_weights(change):
    def edit(folder):
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return edit


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (edit_config(model_type="gpt2"), "model type 'gpt2' is not supported"),
        (edit_config(quantization_config={"quant_method": "awq"}), "quantized checkpoint"),
        (edit_config(hidden_size="wide"), "not a valid Llama config"),
        (edit_config(intermediate_size=64), r"gate_proj.weight has shape \[168, 96\]"),
        (
            edit_config(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
            "'dynamic'",
        ),
        (edit_weights(lambda tensors: tensors.pop("model.norm.weight")), "lack the tensor model.norm.weight"),
        (
            edit_weights(lambda t: t.update({"lm_head.weight": t["lm_head.weight"].to(torch.int8)})),
            "torch.int8",
        ),
        (cut("model.safetensors"), "model.safetensors is cut short"),
        (cut("config.json"), "config.json is not valid JSON"),
        (cut("tokenizer.json"), "tokenizer"),
        (lambda folder: (folder / "model.safetensors").unlink(), "holds no weights"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
    ],
)
def test_a_broken_model_is_refused_in_one_line(tmp_path, damage, problem):
    save_tiny_model(tmp_path)
    damage(tmp_path)
    with pytest.raises(InputError, match=problem) as raised:
        make_engine(tmp_path)
    assert "\n" not in str(raised.value)
