"""The reference back end: the native kernels' integer results in plain torch, on any device. Slow."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from recaption.kernels.backend import ROTATION, CacheShape, Int8Matmul, Int8Rows, KVCache, RmsNorm
from recaption.kernels.torch_cache import TorchCache, widest_float

# float32 adds this many int8 products exactly, and unlike an integer matmul it runs everywhere.
_EXACT_DEPTH = 1024


class ReferenceBackend:
    """Computes in float64 where it can, so that torch's order of summation does not reach a result."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._wide = widest_float(device)
        step = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=self._wide, device=device)
        self._hadamard = functools.reduce(torch.kron, [step] * (ROTATION.bit_length() - 1)) / ROTATION**0.5

    def describe(self) -> str:
        return f"reference (plain torch) kernels on {self.device}"

    def take_rows(self, table: Tensor, rows: Tensor) -> Tensor:
        return table[rows].float()

    def quantize(self, x: Tensor, norm: RmsNorm | None = None) -> Int8Rows:
        x = x.to(self._wide)
        x = functional.pad(norm(x) if norm else x, (0, -x.shape[1] % ROTATION))
        rotated = (x.unflatten(1, (-1, ROTATION)) @ self._hadamard).flatten(1).float()
        scales = rotated.abs().amax(1) / 127
        codes = (rotated / scales[:, None]).nan_to_num(0, 0, 0).round().to(torch.int8)
        return Int8Rows(codes, scales, codes.sum(1, dtype=torch.int32))

    def pack(self, weight: Int8Rows, bias: Tensor | None = None, gated: bool = False) -> Int8Matmul:
        def matmul(rows: Int8Rows, add_to: Tensor | None = None) -> Tensor:
            slices = zip(rows.codes.split(_EXACT_DEPTH, 1), weight.codes.split(_EXACT_DEPTH, 1), strict=True)
            sums = functools.reduce(torch.add, ((a.float() @ b.float().T).int() for a, b in slices))
            y = sums.float() * (rows.scales[:, None] * weight.scales)
            if bias is not None:
                y += bias
            if gated:
                gate, up = y.to(self._wide).chunk(2, dim=1)
                y = (functional.silu(gate) * up).float()
            return y if add_to is None else add_to.add_(y)

        return matmul

    def int8_cache(self, shape: CacheShape, pages: int, rotary: Tensor) -> KVCache:
        return TorchCache(shape, pages, rotary, torch.int8)
