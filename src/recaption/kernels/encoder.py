"""What a vision tower needs beside the GEMMs, and its plain torch form."""

from collections.abc import Callable
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional

from recaption.kernels.backend import Backend, Int8Rows

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_pytorch_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
}
"""By their names in transformers."""


@runtime_checkable
class EncoderKernels(Protocol):
    def quantize_normed(self, x: Tensor, gain: Tensor, epsilon: float) -> Int8Rows:
        """A layer norm without its bias, then `Backend.quantize`."""

    def quantize_activated(self, x: Tensor, activation: str) -> Int8Rows:
        """One of ACTIVATIONS, then `Backend.quantize`."""

    def attend_fully(self, qkv: Tensor, heads: int) -> Tensor:
        """Each row attends to all rows. A row holds the query heads, then the keys, then the values."""


class TorchEncoderKernels:
    def __init__(self, backend: Backend) -> None:
        self._quantize = backend.quantize

    def quantize_normed(self, x: Tensor, gain: Tensor, epsilon: float) -> Int8Rows:
        return self._quantize(functional.layer_norm(x, gain.shape, gain, None, epsilon))

    def quantize_activated(self, x: Tensor, activation: str) -> Int8Rows:
        # On a CPU, float32 results would differ in the last bit with where the threads part the rows.
        return self._quantize(ACTIVATIONS[activation](x.double() if x.is_cpu else x).float())

    def attend_fully(self, qkv: Tensor, heads: int) -> Tensor:
        parts = (qkv.double() if qkv.is_cpu else qkv.half()).view(1, len(qkv), 3, heads, -1)
        attended = functional.scaled_dot_product_attention(*parts.permute(2, 0, 3, 1, 4))
        return attended[0].transpose(0, 1).flatten(1).float().contiguous()


def encoder_kernels(backend: Backend) -> EncoderKernels:
    return backend if isinstance(backend, EncoderKernels) else TorchEncoderKernels(backend)
