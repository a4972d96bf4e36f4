"""The decoder's shape, read from a Hugging Face config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from recaption.errors import InputError
from recaption.kernels.backend import HEAD_MULTIPLE, MAX_HEAD_SIZE, CacheShape
from recaption.models.files import stored_dtype
from recaption.models.vision.support import VISION_TYPES
from recaption.quant.formats.folder import read_json

# The class in transformers of each model type. Vicuna and Yi are of type llama.
_FAMILIES = {
    "llama": "LlamaConfig",
    "mistral": "MistralConfig",
    "qwen2": "Qwen2Config",
    "qwen3": "Qwen3Config",
    "qwen2_5_vl": "Qwen2_5_VLConfig",
    "qwen2_5_vl_text": "Qwen2_5_VLTextConfig",
}
_STATIC_ROPE_SCALINGS = ("linear", "llama3", "yarn")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "max_position_embeddings",
    "num_attention_heads",
    "num_key_value_heads",
)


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
    """Of the text model."""
    vision_model_config: Any = None
    """Of the whole model, if it has a vision tower that we run."""

    @staticmethod
    def read(folder: Path) -> "DecoderConfig":
        path = folder / "config.json"
        raw = read_json(path)
        whole_config = _parse(raw, path)
        hf_config = whole_config.get_text_config()
        if hf_config.model_type not in _FAMILIES:
            raise InputError(f"{path}: a language model of type {hf_config.model_type!r} is not supported")
        for name in _SIZES:
            if getattr(hf_config, name) < 1:
                raise InputError(f"{path}: {name} must be at least 1")
        generation_path = folder / "generation_config.json"
        generation = read_json(generation_path) if generation_path.exists() else {}
        config = DecoderConfig(
            vocab_size=hf_config.vocab_size,
            hidden_size=hf_config.hidden_size,
            intermediate_size=hf_config.intermediate_size,
            layers=hf_config.num_hidden_layers,
            query_heads=hf_config.num_attention_heads,
            kv_heads=hf_config.num_key_value_heads,
            head_size=getattr(hf_config, "head_dim", None)
            or hf_config.hidden_size // hf_config.num_attention_heads,
            norm_epsilon=hf_config.rms_norm_eps,
            context_length=hf_config.max_position_embeddings,
            tied_head=any(getattr(each, "tie_word_embeddings", False) for each in (whole_config, hf_config)),
            stored_dtype=stored_dtype(raw),
            eos_token_ids=_token_ids(hf_config.eos_token_id) | _token_ids(generation.get("eos_token_id")),
            hf_config=hf_config,
            vision_model_config=whole_config if raw["model_type"] in VISION_TYPES else None,
        )
        config._refuse_unsupported(path)
        return config

    def _refuse_unsupported(self, path: Path) -> None:
        if self.head_size > MAX_HEAD_SIZE or self.head_size % 2 or self.query_heads % self.kv_heads:
            raise InputError(f"{path}: heads must be of even size up to {MAX_HEAD_SIZE}, in equal groups")
        if self.head_norms and self.head_size % HEAD_MULTIPLE:
            raise InputError(f"{path}: the size of normalized heads must be a multiple of {HEAD_MULTIPLE}")
        if (kind := self.hf_config.rope_parameters["rope_type"]) not in ("default", *_STATIC_ROPE_SCALINGS):
            raise InputError(f"{path}: RoPE scaling of type {kind!r} is not supported")
        try:
            has_angles = bool(self.rotary_table(2).isfinite().all())
        except (TypeError, KeyError, ValueError, ArithmeticError):
            has_angles = False
        if not has_angles:
            raise InputError(f"{path}: the RoPE settings are not valid: {self.hf_config.rope_parameters}")
        if (activation := self.hf_config.hidden_act) not in ("silu", "swish"):
            raise InputError(f"{path}: activation {activation!r} is not supported, only 'silu'")
        if any(window is not None and window < 1 for window in map(self.window, range(self.layers))):
            raise InputError(f"{path}: sliding_window must be at least 1")

    @property
    def longest_context(self) -> int:
        """What may be asked for. Under linear RoPE scaling, configs often state the length before it."""
        rope = self.hf_config.rope_parameters
        factor = rope["factor"] if rope["rope_type"] == "linear" else 1
        return max(self.context_length, int(self.context_length * factor))

    @property
    def head_norms(self) -> bool:
        """Whether each query and key head is normalized, by `self_attn.q_norm` and `.k_norm`."""
        return bool(self.hf_config.model_type == "qwen3")

    def window(self, layer: int) -> int | None:
        """How many positions a query of this layer sees, its own included; None for all."""
        config = self.hf_config
        if config.model_type == "llama":
            return None
        kinds = getattr(config, "layer_types", None)
        slides = not kinds or kinds[layer] == "sliding_attention"
        return config.sliding_window if slides else None

    def projections(self, head_size: int | None = None) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each of a layer's projections."""
        hidden, inner, head_size = self.hidden_size, self.intermediate_size, head_size or self.head_size
        queries, keys = self.query_heads * head_size, self.kv_heads * head_size
        return {
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }

    def has_bias(self, projection: str) -> bool:
        family, is_attention = self.hf_config.model_type, "self_attn" in projection
        if family.startswith("qwen2"):
            return is_attention and not projection.endswith("o_proj")
        setting = "attention_bias" if is_attention else "mlp_bias"
        is_in_layer = projection.endswith("_proj")
        return (
            is_in_layer and hasattr(type(self.hf_config), setting) and bool(getattr(self.hf_config, setting))
        )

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


def _parse(raw: dict[str, Any], path: Path) -> Any:
    import transformers

    family, families = raw.get("model_type"), _FAMILIES | VISION_TYPES
    if not isinstance(family, str) or family not in families:
        raise InputError(f"{path}: model type {family!r} is not supported, only {', '.join(families)}")
    try:
        return getattr(transformers, families[family]).from_dict(raw)
    except Exception as error:  # transformers raises validation errors of several unrelated types.
        raise InputError(f"{path} is not a valid {family} config: {' '.join(str(error).split())}") from error


def _token_ids(value: int | list[int] | None) -> frozenset[int]:
    return frozenset([value] if isinstance(value, int) else value or ())
