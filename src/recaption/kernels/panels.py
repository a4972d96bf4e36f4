"""Packs a matrix into the panels that csrc/kernels.h describes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from recaption.kernels import _native
from recaption.kernels.matrices import FloatGroupMatrix, Int8Matrix, Matrix
from recaption.kernels.memory import Arena


def pack_panels(
    kernels: _native.Kernels, arena: Arena, matrix: Matrix, bias: Tensor | None, gated: bool
) -> _native.PackedMatrix:
    (rows, depth), parts = matrix.codes.shape, 2 if gated else 1
    channels = _panel_channels(rows, kernels.panel_width, parts)
    kind, group_size, lanes = _lanes(kernels, matrix)
    panels = arena.take(channels.size * lanes[0].nbytes).reshape(len(channels), -1)
    for panel, its_channels in zip(panels, channels, strict=True):
        panel.view(lanes.dtype).reshape(-1, kernels.panel_width)[:] = lanes[its_channels].T
    if isinstance(matrix, Int8Matrix) and kernels.weight_offset:
        panels += np.uint8(kernels.weight_offset)
    scales, offsets = (
        (None, None) if isinstance(matrix, FloatGroupMatrix) else (matrix.scales, matrix.offsets)
    )
    by_channel = (
        None if tensor is None else tensor.numpy()[channels.ravel()] for tensor in (scales, offsets, bias)
    )
    return kernels.packed(kind, panels.view(np.int8), depth, rows // parts, gated, group_size, *by_channel)


def _panel_channels(rows: int, panel_width: int, parts: int) -> NDArray[np.intp]:
    """The matrix row in each lane of each panel. Spare lanes, whose results are dropped, repeat one."""
    count, width = rows // parts, panel_width // parts
    columns = np.arange(count + -count % width).clip(max=count - 1).reshape(-1, width)
    return np.hstack([columns + part * count for part in range(parts)])


def _lanes(kernels: _native.Kernels, matrix: Matrix) -> tuple[_native.Format, int, NDArray[Any]]:
    """Each row as the sequence of words that its lane holds."""
    codes = matrix.codes.contiguous().numpy()
    if isinstance(matrix, Int8Matrix):
        return _native.Format.INT8, codes.shape[1], codes.view(f"u{kernels.dot_depth}")
    words = codes.view(np.uint32)
    nibbles = words[:, 0::2] | words[:, 1::2] << 4
    if isinstance(matrix, FloatGroupMatrix):
        kind, pairs = _native.Format.FLOAT_GROUPS, (matrix.scales, matrix.zeros)
    else:
        kind, pairs = _native.Format.INT4, (matrix.steps, matrix.bases)
    levels = np.stack([tensor.numpy() for tensor in pairs], axis=2).reshape(len(codes), -1)
    return kind, matrix.group_size, np.hstack([np.ascontiguousarray(levels).view(np.uint32), nibbles])
