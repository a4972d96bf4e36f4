"""Linear layers, one a weight precision. Each takes in the norm before it and the gate after it."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from recaption.kernels.backend import Backend, Int8Rows, RmsNorm

# Weights are widened to float32 this many elements at a time, to keep the peak of memory low.
_SLICE_ELEMENTS = 1 << 21


class Linear(Protocol):
    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """Float32 in and out. With `add_to`, the result is added to it in place."""


def _slices(weight: Tensor) -> list[Tensor]:
    return list(torch.split(weight, max(1, _SLICE_ELEMENTS // weight.shape[1])))


class Int8Linear:
    """W8A8 with no calibration: weight rows and activation rows go through the same quantizer."""

    def __init__(
        self, backend: Backend, weights: list[Tensor], bias: Tensor | None, norm: RmsNorm | None, gated: bool
    ) -> None:
        slices = [part for weight in weights for part in _slices(weight)]
        parts = [backend.quantize(part.to(backend.device, torch.float32)) for part in slices]
        quantized = Int8Rows(*map(torch.cat, zip(*parts, strict=True)))
        self._matmul = backend.pack(quantized, bias, gated)
        self._quantize, self._norm = backend.quantize, norm

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        return self._matmul(self._quantize(x, self._norm), add_to)


class FloatLinear:
    """The unquantized baseline, in the weight's own float type."""

    def __init__(self, weight: Tensor, bias: Tensor | None, norm: RmsNorm | None, gated: bool) -> None:
        self._weight, self._bias, self._norm, self._gated = weight, bias, norm, gated

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        y = self._multiply((self._norm(x) if self._norm else x).to(self._weight.dtype))
        if self._bias is not None:
            y += self._bias
        if self._gated:
            gate, up = y.chunk(2, dim=1)
            y = functional.silu(gate) * up
        return y if add_to is None else add_to.add_(y)

    def _multiply(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype != torch.float32 and len(x) > 4:
            # Most CPUs have no 16-bit arithmetic, and torch's stand-in is many times slower than this.
            wide = x.float()
            return torch.cat([functional.linear(wide, part.float()) for part in _slices(self._weight)], dim=1)
        return functional.linear(x, self._weight).float()
