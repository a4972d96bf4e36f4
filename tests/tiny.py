"""Tiny random Llama models, saved as Hugging Face folders."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

BOS, START, END, THINK = 256, 257, 258, 259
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


def save_tiny_model(folder, chat_template=CHAT_TEMPLATE, shard_size="1GB", seed=0, **overrides):
    config = {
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
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**config | overrides)).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.generation_config = GenerationConfig(eos_token_id=model.config.eos_token_id)
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer(chat_template).save_pretrained(folder)
    return model
