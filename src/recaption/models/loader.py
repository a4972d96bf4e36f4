"""Build a decoder from a checkpoint, a layer at a time. Plain weights are quantized as they are read."""

import torch
from torch import Tensor
from torch.nn import functional

from recaption.kernels.backend import AttentionLayer, Backend, RmsNorm
from recaption.models.checkpoint import Checkpoint
from recaption.models.config import DecoderConfig
from recaption.models.decoder import Decoder, DecoderLayer
from recaption.quant.formats.reader import WeightReader, padded_depth
from recaption.quant.linear import FloatLinear, Linear, quantized_linear
from recaption.quant.precision import PER_CHANNEL
from recaption.quant.rounding import round_weight
from recaption.quant.weights import QuantizedWeight

_EMBEDDINGS, _HEAD = "model.embed_tokens", "lm_head"


class DecoderLoader:
    """Loads weights of `bits`: 4, 8, or 16 for `float_dtype`. A quantized checkpoint needs its `reader`."""

    def __init__(
        self,
        config: DecoderConfig,
        checkpoint: Checkpoint,
        backend: Backend,
        bits: int,
        group_size: int = PER_CHANNEL,
        float_dtype: torch.dtype = torch.float32,
        reader: WeightReader | None = None,
    ) -> None:
        self._config, self._checkpoint, self._backend, self._reader = config, checkpoint, backend, reader
        self._bits, self._group_size, self._float_dtype = bits, group_size, float_dtype

    def weight_bytes(self) -> int:
        """What `load` will keep in memory, within about a percent."""
        config, table = self._config, self._stored_embeddings()
        total = table.numel() * (self._float_dtype if self._bits == 16 else table.dtype).itemsize
        if self._bits != 16 or self._has_own_head():
            total += self._matrix_bytes(_HEAD, *table.shape)
        for index in range(config.layers):
            for name, shape in config.projections(config.padded_head_size).items():
                total += self._matrix_bytes(f"model.layers.{index}.{name}", *shape)
        return total

    def load(self) -> Decoder:
        stored = self._stored_embeddings()
        dtype = self._float_dtype if self._bits == 16 else stored.dtype
        embeddings = stored.to(self._backend.device, dtype, copy=True)
        del stored
        norm = self._norm("model.norm")
        if self._has_own_head():
            head = self._linear([self._weight(_HEAD, *embeddings.shape)], [], norm)
        elif self._bits == 16:
            head = FloatLinear(embeddings, None, norm, gated=False)
        else:
            head = self._linear([self._rounded(_HEAD, embeddings)], [], norm)
        layers = [self._layer(index) for index in range(self._config.layers)]
        return Decoder(self._backend, embeddings, layers, head)

    def _stored_embeddings(self) -> Tensor:
        config = self._config
        name = _HEAD if config.tied_head and f"{_EMBEDDINGS}.weight" not in self._checkpoint else _EMBEDDINGS
        return self._checkpoint.read(f"{name}.weight", config.vocab_size, config.hidden_size)

    def _has_own_head(self) -> bool:
        """A quantizer that rotates the model unties the head, and may leave the config as it was."""
        if not self._config.tied_head:
            return True
        if self._reader is None or f"{_EMBEDDINGS}.weight" not in self._checkpoint:
            return False
        return any(name.startswith(f"{_HEAD}.") for name in self._checkpoint)

    def _layer(self, index: int) -> DecoderLayer:
        prefix = f"model.layers.{index}"

        def linear(*names: str, norm: str | None = None, gated: bool = False) -> Linear:
            weights, biases = self._projections(prefix, names)
            return self._linear(weights, biases, self._norm(f"{prefix}.{norm}") if norm else None, gated)

        return DecoderLayer(
            qkv=linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", norm="input_layernorm"),
            attention=self._attention(index, f"{prefix}.self_attn"),
            attention_out=linear("self_attn.o_proj"),
            gate_up=linear("mlp.gate_proj", "mlp.up_proj", norm="post_attention_layernorm", gated=True),
            down=linear("mlp.down_proj"),
        )

    def _attention(self, index: int, prefix: str) -> AttentionLayer:
        config = self._config
        query_norm = key_norm = centre = smoothing = None
        if config.head_norms:
            query_norm, key_norm = (self._norm(f"{prefix}.{x}_norm", config.head_size) for x in "qk")
        names = f"{prefix}.key_centre", f"{prefix}.key_smoothing"
        if any(name in self._checkpoint for name in names):
            centre, smoothing = (self._constants(name, config.kv_heads, config.head_size) for name in names)
            if not (smoothing > 0).all():
                raise self._checkpoint.fault(names[1], "holds values that are not positive")
        return AttentionLayer(index, config.window(index), query_norm, key_norm, centre, smoothing)

    def _projections(
        self, prefix: str, names: tuple[str, ...]
    ) -> tuple[list[Tensor | QuantizedWeight], list[Tensor]]:
        """The weights of projections that share an input, and their biases if they have any."""
        shapes = self._config.projections()
        weights = [self._weight(f"{prefix}.{name}", *shapes[name]) for name in names]
        if not any(
            self._config.has_bias(name) or f"{prefix}.{name}.bias" in self._checkpoint for name in names
        ):
            return weights, []
        biases = (self._constants(f"{prefix}.{name}.bias", shapes[name][0]) for name in names)
        return weights, [self._padded(name, bias) for name, bias in zip(names, biases, strict=True)]

    def _weight(self, prefix: str, outputs: int, inputs: int) -> Tensor | QuantizedWeight:
        if self._reader and self._reader.bits(prefix):
            return self._reader.read(prefix, outputs, inputs)
        weight = self._padded(prefix, self._checkpoint.read(f"{prefix}.weight", outputs, inputs))
        return weight if self._bits == 16 else self._rounded(prefix, weight)

    def _rounded(self, prefix: str, weight: Tensor) -> QuantizedWeight:
        return round_weight(self._backend, weight, self._rounded_bits(prefix), self._group_size)

    def _rounded_bits(self, prefix: str) -> int:
        """The head gets 8 bits, as does whatever a quantizer thought too delicate to touch."""
        return 8 if prefix == _HEAD or self._reader else self._bits

    def _linear(
        self,
        weights: list[Tensor | QuantizedWeight],
        biases: list[Tensor],
        norm: RmsNorm | None,
        gated: bool = False,
    ) -> Linear:
        bias = torch.cat(biases) if biases else None
        if floats := [weight for weight in weights if isinstance(weight, Tensor)]:
            return FloatLinear(
                torch.cat(floats).to(self._backend.device, self._float_dtype), bias, norm, gated
            )
        parts = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
        return quantized_linear(self._backend, parts, bias, norm, gated)

    def _matrix_bytes(self, prefix: str, outputs: int, inputs: int) -> int:
        if self._bits == 16:
            return outputs * inputs * self._float_dtype.itemsize
        is_tied = prefix == _HEAD and not self._has_own_head()
        bits = (self._reader and not is_tied and self._reader.bits(prefix)) or self._rounded_bits(prefix)
        groups = -(-inputs // self._group_size) if bits == 4 and self._group_size != PER_CHANNEL else 1
        return outputs * (padded_depth(inputs) * bits // 8 + 8 * groups)

    def _norm(self, name: str, size: int | None = None) -> RmsNorm:
        gain = self._constants(f"{name}.weight", size or self._config.hidden_size)
        return RmsNorm(gain, self._config.norm_epsilon)

    def _constants(self, name: str, *shape: int) -> Tensor:
        values = self._checkpoint.read(name, *shape).to(self._backend.device, torch.float32, copy=True)
        if not values.isfinite().all():
            raise self._checkpoint.fault(name, "holds values that are not finite")
        return values

    def _padded(self, projection: str, tensor: Tensor) -> Tensor:
        """A projection's weight or bias, for heads of the size that the kernels take."""
        size, padded_size = self._config.head_size, self._config.padded_head_size
        if size == padded_size or "self_attn" not in projection:
            return tensor
        if projection.endswith("o_proj"):
            return tensor if tensor.ndim == 1 else self._pad_heads(tensor.T.float()).T.contiguous()
        # Attention divides by the root of the padded size; the queries make up for it.
        gain = (padded_size / size) ** 0.5 if projection.endswith("q_proj") else 1.0
        return self._pad_heads(tensor.float() * gain)

    def _pad_heads(self, rows: Tensor) -> Tensor:
        """Add zero rows to each half of each head, which keeps RoPE's pairs together."""
        half, padded_half = self._config.head_size // 2, self._config.padded_head_size // 2
        halves = rows.reshape(len(rows) // half, half, -1)
        return functional.pad(halves, (0, 0, 0, padded_half - half)).reshape(-1, *rows.shape[1:])
