import numpy as np
import pytest
import torch

from recaption.kernels.backend import RmsNorm, RowFormat

HADAMARD = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)]) / 8


@pytest.mark.parametrize("form", ["rotated", "plain", "groups of 32", "reordered groups of 64"])
@pytest.mark.parametrize("normed", [False, True])
def test_codes_are_the_transformed_row_to_within_half_a_step(backend, normed, form):
    for rows, width in [(1, 1), (1, 64), (3, 37), (5, 96), (9, 576), (2, 4103)]:
        x, gain = torch.randn(rows, width) * 10 ** (6 * torch.rand(rows, 1) - 3), torch.randn(width)
        order = torch.randperm(width, dtype=torch.int32) if "reordered" in form else None
        group_size = int(form[-2:]) if "groups" in form else None
        norm = RmsNorm(gain, 1e-5) if normed else None
        codes, scales, sums = backend.quantize(x, norm, RowFormat(form == "rotated", group_size, order))

        exact = x.double().numpy()
        if normed:
            exact = exact / np.sqrt((exact**2).mean(1, keepdims=True) + 1e-5) * gain.numpy()
        exact = np.pad(exact if order is None else exact[:, order.numpy()], ((0, 0), (0, -width % 64)))
        if form == "rotated":
            exact = exact.reshape(rows, -1, 64) @ HADAMARD
        exact = exact.reshape(rows, -1, group_size or codes.shape[1])
        codes, steps = codes.numpy().reshape(exact.shape), scales.numpy()[:, :, None]
        np.testing.assert_allclose(scales, np.abs(exact).max(2) / 127, rtol=1e-5)
        assert (np.abs(codes * steps - exact) <= 0.501 * steps).all()
        assert sums.tolist() == codes.sum(2).tolist()


def test_a_zero_row_stays_zero(backend):
    codes, scales, sums = backend.quantize(torch.zeros(1, 70), RmsNorm(torch.ones(70), 1e-5))
    assert (codes.abs().max(), scales[0], sums[0]) == (0, 0, 0)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("column", [0, 77, 199])
def test_a_broken_row_shows_in_its_own_scale_only(backend, poison, column):
    x = torch.randn(3, 200)
    x[1, column] = poison
    assert backend.quantize(x).scales[:, 0].isfinite().tolist() == [True, False, True]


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
