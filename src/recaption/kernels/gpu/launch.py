"""What every launch has in common."""

from typing import Any

from torch import Tensor

from recaption.kernels.gpu.lanes import INTERPRETED

OPTIONS: dict[str, Any] = {"enable_fp_fusion": False}
"""The compiler could fuse differently for each tile shape."""
TILE_ELEMENTS = 32768 if INTERPRETED else 1024
"""For kernels that work on each row or head alone. The interpreter's time goes by the number of programs."""


def dense(x: Tensor) -> Tensor:
    """Triton compiles a kernel anew for an unaligned tensor, and that one may add in another order."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x
