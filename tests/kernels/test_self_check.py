"""The start-up check must notice a wrong kernel, and name it."""

import pytest
import torch

from recaption.errors import InputError
from recaption.kernels.backend import CacheShape
from recaption.kernels.choice import choose_backend
from recaption.kernels.matrices import FloatGroupMatrix, Int4Matrix, Int8Matrix
from recaption.kernels.self_check import SelfCheck
from tests.engines import needs_triton

pytestmark = needs_triton
SHAPE = CacheShape(3, 1, 32)


def off_by_one(method):
    """Shifts what a kernel gives by one place, however deep the call."""

    def wrong(*args):
        result = method(*args)
        if isinstance(result, torch.Tensor):
            return result.roll(1)
        if hasattr(result, "attend"):
            result.attend = off_by_one(result.attend)
            return result
        return off_by_one(result) if callable(result) else result._replace(codes=result.codes.roll(1))

    return wrong


@pytest.mark.parametrize(
    ("method", "check", "name"),
    [
        ("quantize", lambda each: each.quantizer(96), "quantize"),
        ("pack", lambda each: each.gemm(Int8Matrix, [3]), r"W8A8 GEMM \(3 rows\)"),
        ("pack", lambda each: each.gemm(Int4Matrix, [3]), "W4A8 GEMM"),
        pytest.param(
            "pack", lambda each: each.gemm(FloatGroupMatrix, [3]), "float-group", marks=pytest.mark.slow
        ),
        (
            "quantized_cache",
            lambda each: each.attention(SHAPE, 1, 4, torch.float32),
            "KV4 write or attention",
        ),
        ("float_cache", lambda each: each.attention(SHAPE, 1, 16, torch.float16), "KV16 write or attention"),
        ("pick", lambda each: each.sampler(300), "sampling"),
    ],
)
def test_a_right_kernel_passes_and_a_wrong_one_stops_the_run(method, check, name):
    backend = choose_backend("auto", "triton", 1)
    check(SelfCheck(backend))
    setattr(backend, method, off_by_one(getattr(backend, method)))
    with pytest.raises(InputError, match=f"^the {name}.* kernel is wrong .* --kernels reference"):
        check(SelfCheck(backend))
