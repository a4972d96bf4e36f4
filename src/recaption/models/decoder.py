"""The one decoder. Precision belongs to its linear layers and its cache; shape to its config."""

from dataclasses import dataclass

from torch import Tensor

from recaption.kernels.backend import AttentionLayer, Backend, Batch, KVCache
from recaption.quant.linear import Linear


@dataclass(frozen=True)
class DecoderLayer:
    qkv: Linear
    attention: AttentionLayer
    attention_out: Linear
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Decoder:
    backend: Backend
    embeddings: Tensor
    layers: list[DecoderLayer]
    head: Linear
    """Turns what `forward` returns into logits."""

    def forward(self, tokens: Tensor, batch: Batch, cache: KVCache, wanted: Tensor) -> Tensor:
        """Store every row's keys and values, and return the last hidden state of the `wanted` rows."""
        take_rows = self.backend.take_rows
        hidden = take_rows(self.embeddings, tokens)
        for layer in self.layers:
            qkv = layer.qkv(hidden)
            cache.write(layer.attention, qkv, batch)
            if layer is self.layers[-1] and len(wanted) < len(hidden):
                # Nothing reads the other rows' last state.
                hidden, qkv, batch = take_rows(hidden, wanted), take_rows(qkv, wanted), batch.select(wanted)
                if not len(wanted):
                    break
            layer.attention_out(cache.attend(layer.attention, qkv, batch), add_to=hidden)
            layer.down(layer.gate_up(hidden), add_to=hidden)
        return hidden
