"""A paged KV cache in plain torch: floats for the unquantized baseline, int8 for the reference."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from recaption.kernels.backend import PAGE_TOKENS, Batch, CacheShape
from recaption.kernels.memory import untouched_bytes


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(untouched_bytes(math.prod(shape) * dtype.itemsize)).view(dtype).view(shape)


class TorchCache:
    def __init__(self, shape: CacheShape, pages: int, rotary: Tensor, dtype: torch.dtype) -> None:
        self._shape, self._rotary = shape, rotary
        quantized = dtype == torch.int8
        self._compute = widest_float(rotary.device) if quantized else torch.float32
        slots = (pages, shape.layers, PAGE_TOKENS, 2 * shape.kv_heads)
        self._entries = _allocate((*slots, shape.head_size), dtype, rotary.device)
        self._scale_and_centre = _allocate((*slots, 2), torch.float32, rotary.device) if quantized else None

    def write(self, layer: int, qkv: Tensor, batch: Batch) -> None:
        _, keys, values = self._split(qkv)
        entries = torch.cat([self._apply_rotary(keys, batch), values], dim=1)
        pages = batch.page_table[batch.sequences, batch.positions // PAGE_TOKENS]
        slots = pages, layer, batch.positions % PAGE_TOKENS
        if self._scale_and_centre is not None:
            least, most = entries.aminmax(dim=-1, keepdim=True)
            scale = (most - least) / 255
            self._scale_and_centre[slots] = torch.cat([scale, least + 128 * scale], dim=-1)
            entries = ((entries - least) / scale).nan_to_num(0, 0, 0).round() - 128
        self._entries[slots] = entries.to(self._entries.dtype)

    def attend(self, layer: int, qkv: Tensor, batch: Batch) -> Tensor:
        queries = self._apply_rotary(self._split(qkv)[0], batch).to(self._compute)
        sequences, counts = batch.sequences.unique_consecutive(return_counts=True)
        runs = zip(
            sequences, queries.split(counts.tolist()), batch.positions.split(counts.tolist()), strict=True
        )
        outputs = []
        for sequence, its_queries, positions in runs:
            length = int(positions.max()) + 1
            keys, values = self._read(layer, batch.page_table[sequence], length).transpose(0, 1).chunk(2)
            visible = torch.arange(length, device=qkv.device) <= positions[:, None]
            output = functional.scaled_dot_product_attention(
                its_queries.transpose(0, 1)[None], keys[None], values[None], visible, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs).float()

    def copy_page(self, source: int, target: int) -> None:
        self._entries[target] = self._entries[source]
        if self._scale_and_centre is not None:
            self._scale_and_centre[target] = self._scale_and_centre[source]

    def _read(self, layer: int, page_table: Tensor, length: int) -> Tensor:
        pages = page_table[: math.ceil(length / PAGE_TOKENS)]
        entries = self._entries[pages, layer].flatten(0, 1)[:length].to(self._compute)
        if self._scale_and_centre is None:
            return entries
        scale, centre = self._scale_and_centre[pages, layer].flatten(0, 1)[:length].chunk(2, dim=-1)
        return entries * scale + centre

    def _split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads, count = qkv.unflatten(1, (-1, self._shape.head_size)), self._shape.kv_heads
        return heads[:, : -2 * count], heads[:, -2 * count : -count], heads[:, -count:]

    def _apply_rotary(self, heads: Tensor, batch: Batch) -> Tensor:
        cosine, sine = self._rotary[batch.positions, None].chunk(2, dim=-1)
        a, b = heads.chunk(2, dim=-1)
        return torch.cat([a * cosine - b * sine, b * cosine + a * sine], dim=-1)
