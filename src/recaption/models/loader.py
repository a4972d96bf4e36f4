"""Build a decoder from a plain checkpoint, quantizing each matrix as it is read."""

import torch
from torch import Tensor
from torch.nn import functional

from recaption.kernels.backend import AttentionLayer, Backend, RmsNorm
from recaption.models.checkpoint import Checkpoint
from recaption.models.config import DecoderConfig
from recaption.models.decoder import Decoder, DecoderLayer
from recaption.quant.linear import FloatLinear, Linear, quantized_linear
from recaption.quant.rounding import round_weight


class DecoderLoader:
    def __init__(
        self, config: DecoderConfig, checkpoint: Checkpoint, backend: Backend, weight_dtype: torch.dtype
    ) -> None:
        self._config, self._checkpoint, self._backend, self._dtype = config, checkpoint, backend, weight_dtype

    def load(self) -> Decoder:
        config, name = self._config, "model.embed_tokens.weight"
        shape = config.vocab_size, config.hidden_size
        if config.tied_head and name not in self._checkpoint:
            name = "lm_head.weight"
        stored = self._checkpoint.read(name, *shape)
        dtype = stored.dtype if self._dtype == torch.int8 else self._dtype
        embeddings = stored.to(self._backend.device, dtype, copy=True)
        del stored
        head = self._linear(
            [embeddings if config.tied_head else self._checkpoint.read("lm_head.weight", *shape)],
            norm=self._norm("model.norm"),
            owned=config.tied_head,
        )
        layers = [self._layer(i) for i in range(config.layers)]
        return Decoder(self._backend, embeddings, layers, head)

    def _layer(self, index: int) -> DecoderLayer:
        prefix = f"model.layers.{index}"
        config, read = self._config, self._checkpoint.read
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.query_heads * config.head_size, config.kv_heads * config.head_size

        def weights_and_biases(inputs: int, **outputs: int) -> tuple[list[Tensor], list[Tensor]]:
            block = "mlp" if outputs.keys() <= {"gate", "up", "down"} else "self_attn"
            names = {f"{prefix}.{block}.{name}_proj": size for name, size in outputs.items()}
            biased = any(f"{name}.bias" in self._checkpoint for name in names)
            weights = [read(f"{name}.weight", size, inputs) for name, size in names.items()]
            return weights, [read(f"{name}.bias", size) for name, size in names.items() if biased]

        qkv = weights_and_biases(hidden, q=queries, k=keys, v=keys)
        (out,), out_bias = weights_and_biases(queries, o=hidden)
        if config.padded_head_size != config.head_size:
            qkv = self._pad_qkv(qkv[0]), self._pad_qkv(qkv[1])
            out = self._pad_heads(out.T).T.contiguous()
        return DecoderLayer(
            qkv=self._linear(*qkv, norm=self._norm(f"{prefix}.input_layernorm")),
            attention=AttentionLayer(index),
            attention_out=self._linear([out], out_bias),
            gate_up=self._linear(
                *weights_and_biases(hidden, gate=inner, up=inner),
                norm=self._norm(f"{prefix}.post_attention_layernorm"),
                gated=True,
            ),
            down=self._linear(*weights_and_biases(inner, down=hidden)),
        )

    def _linear(
        self,
        weights: list[Tensor],
        biases: list[Tensor] | None = None,
        *,
        norm: RmsNorm | None = None,
        gated: bool = False,
        owned: bool = False,
    ) -> Linear:
        """One layer from weights that share an input. An `owned` weight is not a view of the file."""
        device = self._backend.device
        bias = torch.cat(biases).to(device, torch.float32) if biases else None
        if self._dtype == torch.int8:
            parts = [round_weight(self._backend, weight, 8, -1) for weight in weights]
            return quantized_linear(self._backend, parts, bias, norm, gated)
        weight = weights[0] if owned else torch.cat(weights).to(device, self._dtype)
        return FloatLinear(weight, bias, norm, gated)

    def _norm(self, name: str) -> RmsNorm:
        gain = self._checkpoint.read(f"{name}.weight", self._config.hidden_size)
        return RmsNorm(gain.to(self._backend.device, torch.float32, copy=True), self._config.norm_epsilon)

    def _pad_qkv(self, qkv: list[Tensor]) -> list[Tensor]:
        padded = [self._pad_heads(tensor.float()) for tensor in qkv]
        # Attention divides by the root of the padded size; the queries make up for it.
        gain = (self._config.padded_head_size / self._config.head_size) ** 0.5
        return [queries * gain for queries in padded[:1]] + padded[1:]

    def _pad_heads(self, rows: Tensor) -> Tensor:
        """Add zero rows to each half of each head, which keeps RoPE's pairs together."""
        half, padded_half = self._config.head_size // 2, self._config.padded_head_size // 2
        halves = rows.reshape(len(rows) // half, half, -1)
        return functional.pad(halves, (0, 0, 0, padded_half - half)).reshape(-1, *rows.shape[1:])
