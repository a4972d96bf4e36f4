import numpy as np
import pytest
import torch

from recaption.kernels.backend import RmsNorm

HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]) / 8


def rotate(x):
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % 64)))
    return (padded.reshape(len(x), -1, 64) @ HADAMARD).reshape(len(x), -1)


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (1, 64), (3, 37), (5, 96), (9, 576), (2, 4103)])
def test_codes_are_the_rotated_row_to_within_half_a_step(backend, rows, width, normed):
    x, gain = torch.randn(rows, width) * 10 ** (6 * torch.rand(rows, 1) - 3), torch.randn(width)
    codes, scales, sums = backend.quantize(x, RmsNorm(gain, 1e-5) if normed else None)

    exact = x.double().numpy()
    if normed:
        exact = exact / np.sqrt((exact**2).mean(1, keepdims=True) + 1e-5) * gain.numpy()
    exact = rotate(exact)
    np.testing.assert_allclose(scales, np.abs(exact).max(1) / 127, rtol=1e-5)
    assert np.abs(codes.numpy() - exact / scales.numpy()[:, None]).max() <= 0.501
    assert codes.abs().amax(1).tolist() == [127] * rows
    assert sums.tolist() == codes.long().sum(1).tolist()


def test_a_zero_row_stays_zero(backend):
    codes, scales, sums = backend.quantize(torch.zeros(1, 70), RmsNorm(torch.ones(70), 1e-5))
    assert (codes.abs().max(), scales[0], sums[0]) == (0, 0, 0)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("column", [0, 77, 199])
def test_a_broken_row_shows_in_its_own_scale_only(backend, poison, column):
    x = torch.randn(3, 200)
    x[1, column] = poison
    assert backend.quantize(x).scales.isfinite().tolist() == [True, False, True]


def test_a_row_does_not_depend_on_its_batch(backend):
    x, norm = torch.randn(23, 960), RmsNorm(torch.randn(960), 1e-5)
    together = backend.quantize(x, norm)
    for row in range(len(x)):
        for alone, batched in zip(backend.quantize(x[row : row + 1], norm), together, strict=True):
            assert torch.equal(alone[0], batched[row])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rows_are_taken_as_float32(backend, dtype):
    table, rows = torch.randn(9, 5).to(dtype), torch.tensor([8, 0, 8], dtype=torch.int32)
    torch.testing.assert_close(backend.take_rows(table, rows), table[rows].float(), rtol=0, atol=0)
