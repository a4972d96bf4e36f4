"""Stand-ins on the int8 kernels for the modules of a vision tower. Their sums are exact integers, so a
picture's rows do not depend on the thread count."""

from typing import Any

import torch
from torch import Tensor, nn

from recaption.kernels.backend import Backend, Int8Matmul, RowFormat
from recaption.kernels.encoder import encoder_kernels
from recaption.kernels.matrices import Int8Matrix
from recaption.quant.precision import PER_CHANNEL
from recaption.quant.rounding import round_weight

_UNROTATED = RowFormat(rotated=False)


def _pack(backend: Backend, weight: Tensor, bias: Tensor | None) -> Int8Matmul:
    return backend.pack(round_weight(backend, weight, 8, PER_CHANNEL).matrix, bias)


def _pack_after_norm(backend: Backend, norm: nn.LayerNorm, weight: Tensor, bias: Tensor) -> Int8Matmul:
    """The norm's bias goes through the matrix once, here, and is never rounded."""
    return _pack(backend, weight, (bias + weight.double() @ norm.bias.double()).float())


class Int8Linear(nn.Module):
    def __init__(self, backend: Backend, linear: nn.Linear) -> None:
        super().__init__()
        self._quantize, self._matmul = backend.quantize, _pack(backend, linear.weight, linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        """It gives float64, in which an activation between two of these is the same on any thread."""
        rows = self._quantize(x.flatten(0, -2).float().contiguous())
        return self._matmul(rows).view(*x.shape[:-1], -1).double()


class Int8Patches(nn.Module):
    """A convolution whose stride is its size. Pixels have no outliers, and a rotation would make one."""

    def __init__(self, backend: Backend, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.weight = convolution.weight[:0].clone()  # transformers asks for its type.
        self._quantize, self._size = backend.quantize, convolution.kernel_size[0]
        codes, scales, _ = backend.quantize(convolution.weight.flatten(1), None, _UNROTATED)
        self._matmul = backend.pack(Int8Matrix(codes, scales[:, 0]), convolution.bias)

    def forward(self, x: Tensor) -> Tensor:
        size = self._size
        patches = x.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5)
        rows = self._quantize(patches.flatten(3).flatten(0, 2).contiguous(), None, _UNROTATED)
        return self._matmul(rows).view(*patches.shape[:3], -1).permute(0, 3, 1, 2)


class Int8Layer(nn.Module):
    """An encoder layer of CLIP, SigLIP or SmolVLM, in four products. It takes one tile, and overwrites it."""

    def __init__(self, backend: Backend, layer: Any, config: Any) -> None:
        super().__init__()
        self._quantize, self._kernels = backend.quantize, encoder_kernels(backend)
        self._heads, self._activation = config.num_attention_heads, config.hidden_act
        self._epsilon = config.layer_norm_eps
        attention, mlp, first, second = layer.self_attn, layer.mlp, layer.layer_norm1, layer.layer_norm2
        self._gains = first.weight, second.weight
        parts = attention.q_proj, attention.k_proj, attention.v_proj
        # What all keys share leaves the softmax as it is, and would only cost them precision.
        no_key_bias = -(attention.k_proj.weight.double() @ first.bias.double())
        bias = torch.cat([attention.q_proj.bias, no_key_bias, attention.v_proj.bias])
        self._qkv = _pack_after_norm(backend, first, torch.cat([part.weight for part in parts]), bias)
        self._out = _pack(backend, attention.out_proj.weight, attention.out_proj.bias)
        self._up = _pack_after_norm(backend, second, mlp.fc1.weight, mlp.fc1.bias)
        self._down = _pack(backend, mlp.fc2.weight, mlp.fc2.bias)

    def forward(self, hidden: Tensor, attention_mask: None) -> Tensor:
        kernels, (rows,) = self._kernels, hidden.contiguous()
        qkv = self._qkv(kernels.quantize_normed(rows, self._gains[0], self._epsilon))
        rows = self._out(self._quantize(kernels.attend_fully(qkv, self._heads)), rows)
        inner = self._up(kernels.quantize_normed(rows, self._gains[1], self._epsilon))
        return self._down(kernels.quantize_activated(inner, self._activation), rows)[None]
