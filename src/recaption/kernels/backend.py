"""What a back end provides, and the data that crosses into it. Activations cross as float32."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

ROTATION = 64
"""Width of a Hadamard block. Quantized rows are padded with zeros to a multiple of it."""
PAGE_TOKENS = 16
HEAD_MULTIPLE, MAX_HEAD_SIZE = 32, 256


class RmsNorm(NamedTuple):
    gain: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.epsilon) * self.gain


class Int8Rows(NamedTuple):
    """Rotated rows, as `codes * scales[:, None]`, with each row's sum of codes.

    The rotation is orthogonal, so activations and weights that both went through it multiply to the
    original product. It spreads outliers over 64 channels, which is what makes one scale a row enough.
    """

    codes: Tensor
    scales: Tensor
    sums: Tensor


@dataclass(frozen=True, eq=False)
class Batch:
    """The rows of one forward pass. All int32."""

    positions: Tensor
    sequences: Tensor
    """For each row, its sequence's row in `page_table`."""
    page_table: Tensor

    def select(self, rows: Tensor) -> "Batch":
        return Batch(self.positions[rows], self.sequences[rows], self.page_table)


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_size: int

    def page_bytes(self, dtype: torch.dtype) -> int:
        """The size of one page, over all layers. An int8 head carries a float scale and centre."""
        head_bytes = self.head_size + 8 if dtype == torch.int8 else self.head_size * dtype.itemsize
        return self.layers * 2 * self.kv_heads * PAGE_TOKENS * head_bytes


class KVCache(Protocol):
    """Pages of keys and values. A `qkv` row holds all query heads, then key heads, then value heads."""

    def write(self, layer: int, qkv: Tensor, batch: Batch) -> None:
        """Apply RoPE to the keys, and store them and the values."""

    def attend(self, layer: int, qkv: Tensor, batch: Batch) -> Tensor:
        """Apply RoPE to the queries, and attend to the stored positions up to each one's own."""

    def copy_page(self, source: int, target: int) -> None: ...


class Int8Matmul(Protocol):
    def __call__(self, rows: Int8Rows, add_to: Tensor | None = None) -> Tensor:
        """`rows @ weight.T + bias`. With `add_to`, the result is added to it in place."""


class Backend(Protocol):
    device: torch.device

    def describe(self) -> str: ...

    def take_rows(self, table: Tensor, rows: Tensor) -> Tensor:
        """`table[rows]` as float32."""

    def quantize(self, x: Tensor, norm: RmsNorm | None = None) -> Int8Rows:
        """Normalize, rotate, and round to -127..127 with one scale a row."""

    def pack(self, weight: Int8Rows, bias: Tensor | None = None, gated: bool = False) -> Int8Matmul:
        """Lay a weight out for this back end. A gated one stacks gate on up, and gives `silu(gate) * up`."""

    def int8_cache(self, shape: CacheShape, pages: int, rotary: Tensor) -> KVCache:
        """`rotary` has one row a position: the cosines of RoPE's angles, then their sines."""
