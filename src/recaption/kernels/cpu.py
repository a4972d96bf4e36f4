"""The native CPU back end: packs weights for the C++ kernels, and hands them arrays."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from recaption.kernels import _native
from recaption.kernels.backend import ROTATION, Batch, CacheShape, Int8Matmul, Int8Rows, KVCache, RmsNorm
from recaption.kernels.memory import Arena, untouched_bytes


class CpuBackend:
    def __init__(self, instruction_set: str, threads: int) -> None:
        self.device = torch.device("cpu")
        self._description = f"{instruction_set} kernels on {threads} thread{'s' * (threads > 1)}"
        self._kernels = _native.Kernels(instruction_set, threads)
        self._arena = Arena()

    def describe(self) -> str:
        return self._description

    def take_rows(self, table: Tensor, rows: Tensor) -> Tensor:
        # In numpy, because torch would wake its own threads, which then spin on the kernels' cores.
        if table.dtype == torch.bfloat16:
            upper_halves = table.view(torch.uint16).numpy()[rows.numpy()]
            return torch.from_numpy(np.left_shift(upper_halves, 16, dtype=np.uint32).view(np.float32))
        return torch.from_numpy(table.numpy()[rows.numpy()].astype(np.float32, copy=False))

    def quantize(self, x: Tensor, norm: RmsNorm | None = None) -> Int8Rows:
        rows, width = x.shape
        codes = np.empty((rows, width + -width % ROTATION), np.int8)
        scales, sums = np.empty(rows, np.float32), np.empty(rows, np.int32)
        gain, epsilon = (norm.gain.numpy(), norm.epsilon) if norm else (None, 0.0)
        self._kernels.quantize(x.numpy(), gain, epsilon, codes, scales, sums)
        return Int8Rows(torch.from_numpy(codes), torch.from_numpy(scales), torch.from_numpy(sums))

    def pack(self, weight: Int8Rows, bias: Tensor | None = None, gated: bool = False) -> Int8Matmul:
        return _PackedWeight(self._kernels, self._arena, weight, bias, gated)

    def int8_cache(self, shape: CacheShape, pages: int, rotary: Tensor) -> KVCache:
        return _Int8Cache(self._kernels, shape, pages, rotary)


class _PackedWeight:
    """A weight in the panels of csrc/kernels.h."""

    def __init__(
        self, kernels: _native.Kernels, arena: Arena, weight: Int8Rows, bias: Tensor | None, gated: bool
    ) -> None:
        self._kernels = kernels
        self._epilogue = _native.Epilogue.GATE if gated else _native.Epilogue.STORE
        parts = 2 if gated else 1
        self._columns = len(weight.codes) // parts
        part_width = kernels.panel_width // parts
        # The last panel is filled up with copies of the last channel, whose results are dropped.
        columns = np.arange(self._columns + -self._columns % part_width).clip(max=self._columns - 1)
        channels = np.hstack(
            [columns.reshape(-1, part_width) + part * self._columns for part in range(parts)]
        )
        self._scales = weight.scales.numpy()[channels.ravel()]
        self._bias = None if bias is None else bias.numpy()[channels.ravel()]

        lanes = weight.codes.numpy().view(f"u{kernels.dot_depth}")
        panels = arena.take(channels.size * weight.codes.shape[1]).reshape(len(channels), -1)
        for panel, its_channels in zip(panels, channels, strict=True):
            panel.view(lanes.dtype).reshape(-1, kernels.panel_width)[:] = lanes[its_channels].T
        if kernels.weight_offset:
            panels += np.uint8(kernels.weight_offset)
        self._panels = panels.view(np.int8)

    def __call__(self, rows: Int8Rows, add_to: Tensor | None = None) -> Tensor:
        if add_to is None:
            output, epilogue = (
                torch.empty(len(rows.codes), self._columns, dtype=torch.float32),
                self._epilogue,
            )
        else:
            output, epilogue = add_to, _native.Epilogue.ADD
        codes, scales, sums = rows.codes.numpy(), rows.scales.numpy(), rows.sums.numpy()
        self._kernels.matmul(
            codes, scales, sums, self._panels, self._scales, self._bias, epilogue, output.numpy()
        )
        return output


class _Int8Cache:
    """A page is contiguous over all layers, so memory is touched in the order that pages are used."""

    def __init__(self, kernels: _native.Kernels, shape: CacheShape, pages: int, rotary: Tensor) -> None:
        self._kernels = kernels
        self._rotary: NDArray[np.float32] = rotary.numpy()
        self._kv_width = 2 * shape.kv_heads * shape.head_size
        page_bytes = shape.page_bytes(torch.int8)
        # An odd number of cache lines apart, one head's pages do not compete for the same cache sets.
        stride = page_bytes | 64
        self._pages = untouched_bytes(pages * stride).reshape(pages, stride)[:, :page_bytes]
        self._layers = list(self._pages.reshape(pages, shape.layers, shape.kv_heads, -1).swapaxes(0, 1))
        self._checked: tuple[Batch, _native.Batch] | None = None

    def write(self, layer: int, qkv: Tensor, batch: Batch) -> None:
        self._kernels.write_kv(qkv.numpy(), self._native_batch(batch), self._rotary, self._layers[layer])

    def attend(self, layer: int, qkv: Tensor, batch: Batch) -> Tensor:
        output = torch.empty(len(qkv), qkv.shape[1] - self._kv_width, dtype=torch.float32)
        self._kernels.attend(
            qkv.numpy(), self._native_batch(batch), self._rotary, self._layers[layer], output.numpy()
        )
        return output

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target] = self._pages[source]

    def _native_batch(self, batch: Batch) -> _native.Batch:
        if self._checked is None or self._checked[0] is not batch:
            arrays = batch.positions.numpy(), batch.sequences.numpy(), batch.page_table.numpy()
            self._checked = batch, _native.Batch(*arrays)
        return self._checked[1]
