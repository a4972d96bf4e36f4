"""The Hadamard rotation in plain torch. It is orthogonal, and its own inverse."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from recaption.kernels.backend import ROTATION


@functools.cache
def _matrix(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    step = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=dtype, device=device)
    return functools.reduce(torch.kron, [step] * (width.bit_length() - 1)) * float(width**-0.5)


def pad_columns(x: Tensor, width: int = ROTATION) -> Tensor:
    missing = -x.shape[-1] % width
    return functional.pad(x, (0, missing)) if missing else x


def rotate(x: Tensor, width: int = ROTATION) -> Tensor:
    """Pad the last axis with zeros to a multiple of `width`, and rotate each block of that width."""
    blocks: Tensor = pad_columns(x, width).unflatten(-1, (-1, width))
    return (blocks @ _matrix(width, x.dtype, x.device)).flatten(-2)


def rotate_heads(heads: Tensor) -> Tensor:
    """Rotate in the widest blocks that divide the head size."""
    return rotate(heads, heads.shape[-1] & -heads.shape[-1])
