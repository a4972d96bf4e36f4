"""A checkpoint's projections as the kernels take them: read or rounded, and with padded heads."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from recaption.kernels.backend import Backend, RmsNorm
from recaption.models.checkpoint import Checkpoint
from recaption.models.config import DecoderConfig
from recaption.quant.formats.reader import WeightReader, padded_depth, read_finite
from recaption.quant.linear import FloatLinear, Linear, quantized_linear
from recaption.quant.precision import PER_CHANNEL
from recaption.quant.rounding import round_weight
from recaption.quant.weights import QuantizedWeight

EMBEDDINGS, HEAD = "model.embed_tokens", "lm_head"
_GROUP_BYTES = 8


@dataclass(frozen=True)
class Projections:
    """They go by their names in the checkpoint, such as `model.layers.0.mlp.up_proj` and `lm_head`."""

    config: DecoderConfig
    checkpoint: Checkpoint
    backend: Backend
    bits: int
    """4, 8, or 16 for `float_dtype`."""
    group_size: int = PER_CHANNEL
    float_dtype: torch.dtype = torch.float32
    reader: WeightReader | None = None
    """That of a quantized checkpoint."""

    def linear(self, *names: str, norm: RmsNorm | None = None, gated: bool = False) -> Linear:
        """One layer from projections that share an input."""
        biased = any(self.config.has_bias(name) or f"{name}.bias" in self.checkpoint for name in names)
        bias = torch.cat([self.bias(name) for name in names]) if biased else None
        if self.bits == 16:
            weight = torch.cat([self._plain(name) for name in names])
            return FloatLinear(weight.to(self.backend.device, self.float_dtype), bias, norm, gated)
        return quantized_linear(self.backend, [self._quantized(name) for name in names], bias, norm, gated)

    def tied_head(self, embeddings: Tensor, norm: RmsNorm) -> Linear:
        if self.bits == 16:
            return FloatLinear(embeddings, None, norm, gated=False)
        name = EMBEDDINGS if f"{EMBEDDINGS}.weight" in self.checkpoint else HEAD
        weight = self._rounded(name, embeddings, 8)
        return quantized_linear(self.backend, [weight], None, norm, gated=False)

    def floats(self, name: str) -> Tensor:
        """The weight's values, however it is stored."""
        if self.reader and self.reader.bits(name):
            return self._quantized(name).dequantize(self._shape(name)[1])
        return self._plain(name)

    def bias(self, name: str) -> Tensor:
        bias = read_finite(self.checkpoint, f"{name}.bias", self._shape(name)[0])
        return self._padded(name, bias).to(self.backend.device)

    def loaded_bytes(self, name: str) -> int:
        outputs, inputs = self._shape(name, self.config.padded_head_size)
        if self.bits == 16:
            return outputs * inputs * self.float_dtype.itemsize
        bits = (self.reader and self.reader.bits(name)) or self._rounded_bits(name)
        groups = -(-inputs // self.group_size) if bits == 4 and self.group_size != PER_CHANNEL else 1
        return outputs * (padded_depth(inputs) * bits // 8 + groups * _GROUP_BYTES)

    def _quantized(self, name: str) -> QuantizedWeight:
        if self.reader and self.reader.bits(name):
            return self.reader.read(name, *self._shape(name))
        return self._rounded(name, self._plain(name), self._rounded_bits(name))

    def _rounded(self, name: str, values: Tensor, bits: int) -> QuantizedWeight:
        weight = round_weight(self.backend, values, bits, self.group_size)
        if not weight.matrix.scales.isfinite().all():
            raise self.checkpoint.fault(f"{name}.weight", "holds values that are not finite")
        return weight

    def _rounded_bits(self, name: str) -> int:
        """The head gets 8 bits, as does whatever a quantizer thought too delicate to touch."""
        return 8 if name == HEAD or self.reader else self.bits

    def _plain(self, name: str) -> Tensor:
        return self._padded(name, self.checkpoint.read(f"{name}.weight", *self._shape(name)))

    def _shape(self, name: str, head_size: int | None = None) -> tuple[int, int]:
        if name == HEAD:
            return self.config.vocab_size, self.config.hidden_size
        return self.config.projections(head_size)[name.split(".", 3)[3]]

    def _padded(self, name: str, tensor: Tensor) -> Tensor:
        """A weight or bias, for heads of the size that the kernels take."""
        size, padded_size = self.config.head_size, self.config.padded_head_size
        if size == padded_size or "self_attn" not in name:
            return tensor
        if name.endswith("o_proj"):
            return tensor if tensor.ndim == 1 else self._pad_heads(tensor.T).T.contiguous()
        # Attention divides by the root of the padded size; the queries make up for it.
        gain = (padded_size / size) ** 0.5 if name.endswith("q_proj") else 1.0
        return self._pad_heads(tensor.float() * gain)

    def _pad_heads(self, rows: Tensor) -> Tensor:
        """Add zero rows to each half of each head, which keeps RoPE's pairs together."""
        half, padded_half = self.config.head_size // 2, self.config.padded_head_size // 2
        halves = rows.reshape(len(rows) // half, half, -1)
        return functional.pad(halves, (0, 0, 0, padded_half - half)).reshape(-1, *rows.shape[1:])
