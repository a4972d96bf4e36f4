"""AVX2 sums byte products in 16 bits while a bound allows it. These inputs straddle each bound."""

import pytest
import torch

from recaption.kernels import _native
from recaption.kernels.backend import Int8Rows
from recaption.kernels.choice import choose_backend
from recaption.kernels.matrices import Int8Matrix

pytestmark = pytest.mark.skipif("avx2" not in _native.supported(), reason="this CPU lacks avx2")


@pytest.fixture
def check():
    torch.manual_seed(0)
    backend = choose_backend("cpu", "avx2", 2)

    def exact(codes, weights):
        codes, weights = codes.round().clamp(-127, 127), weights.round().clamp(-128, 127)
        rows = Int8Rows(codes.char(), torch.ones(len(codes), 1), codes.sum(1, keepdim=True).int())
        product = backend.pack(Int8Matrix(weights.char(), torch.ones(len(weights))))(rows)
        assert torch.equal(product, (codes.double() @ weights.double().T).float())

    return exact


@pytest.mark.parametrize("weight_spread", [0, 3, 35, 60, 1000])
@pytest.mark.parametrize("spread", [5, 30, 40, 50, 60, 1000])
def test_from_no_spills_to_split_tiles(check, spread, weight_spread):
    for rows, depth in [(1, 64), (3, 320), (4, 64), (6, 1024), (29, 192)]:
        check(torch.randn(rows, depth) * spread, torch.randn(50, depth) * weight_spread)


@pytest.mark.parametrize("spread", [30, 45, 60])
def test_rows_parallel_to_the_weights_reach_the_bound(check, spread):
    weights = torch.randn(1, 1024) * spread
    check(weights * torch.linspace(-2.5, 2.5, 101)[:, None], torch.cat([weights, -weights]))


@pytest.mark.parametrize("weight", [-128, -65, -64, 33, 64, 65, 127])
@pytest.mark.parametrize("start", [0, 240])
def test_one_full_segment_at_every_level(check, start, weight):
    codes = torch.zeros(255, 256)
    codes[:, start : start + 16] = torch.arange(-127, 128)[:, None]
    check(codes, torch.full((3, 256), float(weight)))


def test_every_pair_against_the_largest_weights(check):
    pairs = torch.cartesian_prod(*[torch.arange(-127.0, 128)] * 2)
    codes, weights = torch.zeros(len(pairs), 64), torch.zeros(4, 64)
    codes[:, 22:24], weights[:, 22:24] = pairs, torch.cartesian_prod(*[torch.tensor([-128.0, 127])] * 2)
    check(codes, weights)


def test_the_last_step_of_the_deepest_matrix_can_spill(check):
    codes = torch.zeros(7, 131008)
    codes[:, -4:] = 127
    check(codes, torch.randn(17, 131008) * 40)


def test_a_matrix_packed_for_other_kernels_is_refused():
    portable, avx2 = _native.Kernels("portable", 1), _native.Kernels("avx2", 1)
    panels, scales = torch.zeros(1, 64 * portable.panel_width).char(), torch.ones(portable.panel_width)
    matrix = portable.packed(
        _native.Format.INT8, panels.numpy(), 64, 8, False, 64, scales.numpy(), None, None
    )
    with pytest.raises(ValueError, match="packed for other kernels"):
        avx2.matmul(matrix, avx2.quantize(torch.ones(1, 64), None, 0, True, None, 0))
