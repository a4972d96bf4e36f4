"""Tiny random models, saved as Hugging Face folders, and ways to score and damage them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

from recaption.errors import InputError
from tests.engines import generate, greedy, make_engine

BOS, START, END, THINK = 256, 257, 258, 259
PROMPT = list(range(20, 120))
SHAPE = {
    "vocab_size": 260,
    "hidden_size": 96,
    "intermediate_size": 168,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 640,
    "initializer_range": 0.1,
    "bos_token_id": BOS,
    "eos_token_id": END,
}
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def byte_tokenizer(chat_template=CHAT_TEMPLATE):
    """One token a byte. It adds a BOS, and `<think>` is a control token that is not marked special."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["<think>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="<|im_end|>", chat_template=chat_template
    )


def perturb(model):
    """Move gains and biases off their initial ones and zeros, so that leaving them out would show."""
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def save_tiny_model(
    folder, chat_template=CHAT_TEMPLATE, shard_size="1GB", seed=0, family="llama", **overrides
):
    torch.manual_seed(seed)
    model = perturb(AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | overrides)))
    model.generation_config = GenerationConfig(eos_token_id=model.config.eos_token_id)
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer(chat_template).save_pretrained(folder)
    return model


def log_probabilities(folder, prompt=PROMPT, **options):
    """The engine's predictions along the prompt."""
    engine = make_engine(folder, max_num_batched_tokens=37, **options)
    found = generate(engine, prompt, greedy(1, prompt_logprobs=260))["prompt_logprobs"][1:]
    return torch.tensor(
        [[position[token] for token in range(260)] for position in found], dtype=torch.float64
    )


def divergence(model, folder, prompt=PROMPT, **options):
    """The mean KL divergence from transformers along the prompt."""
    with torch.no_grad():
        theirs = model(torch.tensor([prompt])).logits[0, :-1].double().log_softmax(-1)
    return (theirs.exp() * (theirs - log_probabilities(folder, prompt, **options))).sum(-1).abs().mean()


def refusal(folder, problem, **options):
    """Whether loading is refused in one line. It must be refused, for this reason."""
    with pytest.raises(InputError, match=problem) as raised:
        make_engine(folder, **options)
    return "\n" not in str(raised.value)


def edit_json(name, **changes):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return edit


def edit_tensors(change):
    def edit(folder):
        (path,) = folder.glob("*.safetensors")
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        change(tensors)
        save_file(tensors, path)

    return edit
