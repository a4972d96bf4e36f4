"""The decoder's shape, read from a Hugging Face config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recaption.errors import InputError
from recaption.kernels.backend import HEAD_MULTIPLE, MAX_HEAD_SIZE, CacheShape
from recaption.models.files import read_json, stored_dtype

_STATIC_ROPE_SCALINGS = ("linear", "llama3", "yarn")


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    query_heads: int
    kv_heads: int
    head_size: int
    norm_epsilon: float
    context_length: int
    tied_head: bool
    stored_dtype: str
    eos_token_ids: frozenset[int]
    hf_config: Any

    @staticmethod
    def read(folder: Path) -> "DecoderConfig":
        from transformers import LlamaConfig

        path = folder / "config.json"
        raw = read_json(path)
        _refuse_unsupported(raw, path)
        try:
            hf_config: Any = LlamaConfig.from_dict(raw)
        except Exception as error:  # transformers raises validation errors of several unrelated types.
            raise InputError(f"{path} is not a valid Llama config: {' '.join(str(error).split())}") from error
        generation_path = folder / "generation_config.json"
        generation = read_json(generation_path) if generation_path.exists() else {}
        config = DecoderConfig(
            vocab_size=hf_config.vocab_size,
            hidden_size=hf_config.hidden_size,
            intermediate_size=hf_config.intermediate_size,
            layers=hf_config.num_hidden_layers,
            query_heads=hf_config.num_attention_heads,
            kv_heads=hf_config.num_key_value_heads,
            head_size=hf_config.head_dim,
            norm_epsilon=hf_config.rms_norm_eps,
            context_length=hf_config.max_position_embeddings,
            tied_head=hf_config.tie_word_embeddings,
            stored_dtype=stored_dtype(raw),
            eos_token_ids=_token_ids(hf_config.eos_token_id) | _token_ids(generation.get("eos_token_id")),
            hf_config=hf_config,
        )
        if config.head_size > MAX_HEAD_SIZE or config.head_size % 2 or config.query_heads % config.kv_heads:
            raise InputError(f"{path}: heads must be of even size up to {MAX_HEAD_SIZE}, in equal groups")
        if (kind := hf_config.rope_parameters["rope_type"]) not in ("default", *_STATIC_ROPE_SCALINGS):
            raise InputError(f"{path}: RoPE scaling of type {kind!r} is not supported")
        return config

    @property
    def padded_head_size(self) -> int:
        """The head size that the kernels see. The loader pads other sizes with zero weights."""
        return self.head_size + -self.head_size % HEAD_MULTIPLE

    @property
    def cache_shape(self) -> CacheShape:
        return CacheShape(self.layers, self.kv_heads, self.padded_head_size)

    def rotary_table(self, length: int) -> Tensor:
        """One row a position: the cosines of RoPE's angles, then their sines."""
        rope = self.hf_config.rope_parameters
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, self.head_size, 2, dtype=torch.float32) / self.head_size
            frequencies, gain = 1.0 / rope["rope_theta"] ** exponents, 1.0
        else:
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.hf_config)
        padded = torch.nn.functional.pad(frequencies, (0, self.padded_head_size // 2 - len(frequencies)))
        # The angles are rounded as transformers rounds them; float64 makes the rest the same on any CPU.
        angles = torch.outer(torch.arange(length, dtype=torch.float32), padded).double()
        return torch.cat([(angles.cos() * gain).float(), (angles.sin() * gain).float()], dim=1)


def _refuse_unsupported(raw: dict[str, Any], path: Path) -> None:
    if raw.get("model_type") != "llama":
        raise InputError(f"{path}: model type {raw.get('model_type')!r} is not supported, only 'llama'")
    if raw.get("quantization_config") or raw.get("compression_config"):
        raise InputError(
            f"{path} describes a quantized checkpoint; give the plain model, which is quantized on load"
        )
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        raise InputError(f"{path}: activation {raw['hidden_act']!r} is not supported, only 'silu'")


def _token_ids(value: int | list[int] | None) -> frozenset[int]:
    return frozenset([value] if isinstance(value, int) else value or ())
