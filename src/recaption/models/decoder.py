"""The one decoder. Precision belongs to its linear layers and its cache; shape to its config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from recaption.kernels.backend import AttentionLayer, Backend, Batch, KVCache
from recaption.quant.linear import Linear


class Peers(Protocol):
    """The ranks that hold a model between them. All make the same calls, with tensors of the same shapes."""

    rank: int

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with rank 0's."""

    def sum(self, x: Tensor) -> Tensor:
        """The sum of all ranks' `x`, which it may overwrite."""


class Insert(NamedTuple):
    """A picture's rows, which replace the embeddings of a batch's tokens from `row` on."""

    row: int
    values: Tensor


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
    peers: Peers | None = None
    """With them, this is one rank's part, and only rank 0 has the embeddings' rows and the head."""

    def forward(
        self, tokens: Tensor, batch: Batch, cache: KVCache, wanted: Tensor, inserts: Sequence[Insert] = ()
    ) -> Tensor:
        """Store every row's keys and values, and return the last hidden state of the `wanted` rows."""
        take_rows = self.backend.take_rows
        hidden = self._embed(tokens, inserts)
        for layer in self.layers:
            qkv = layer.qkv(hidden)
            cache.write(layer.attention, qkv, batch)
            if layer is self.layers[-1] and len(wanted) < len(hidden):
                # Nothing reads the other rows' last state.
                hidden, qkv, batch = take_rows(hidden, wanted), take_rows(qkv, wanted), batch.select(wanted)
                if not len(wanted):
                    break
            hidden = self._add(hidden, layer.attention_out, cache.attend(layer.attention, qkv, batch))
            hidden = self._add(hidden, layer.down, layer.gate_up(hidden))
        return hidden

    def _embed(self, tokens: Tensor, inserts: Sequence[Insert]) -> Tensor:
        if self.peers and self.peers.rank:
            hidden = self.embeddings.new_empty(len(tokens), self.embeddings.shape[1], dtype=torch.float32)
        else:
            hidden = self.backend.take_rows(self.embeddings, tokens)
        for row, values in inserts:
            hidden[row : row + len(values)] = values
        if self.peers:
            self.peers.broadcast(hidden)
        return hidden

    def _add(self, hidden: Tensor, linear: Linear, x: Tensor) -> Tensor:
        if self.peers is None:
            return linear(x, add_to=hidden)
        return self.peers.sum(linear(x, add_to=None if self.peers.rank else hidden))
