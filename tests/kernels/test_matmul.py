import random

import pytest
import torch

from recaption.kernels.backend import Int8Rows


def int8_rows(codes, scales=None):
    scales = torch.ones(len(codes)) if scales is None else scales
    return Int8Rows(codes.to(torch.int8), scales, codes.sum(1, dtype=torch.int32))


def random_rows(rows, depth, scaled=False):
    return int8_rows(torch.randint(-127, 128, (rows, depth)), torch.rand(rows) / 500 if scaled else None)


def exact_sums(rows, weight):
    return rows.codes.long() @ weight.codes.long().T


def test_sums_are_exact_at_ragged_shapes(backend):
    shapes = random.Random(0)
    for rows in [*range(1, 15), 97, 193, 401]:
        depth, channels = 64 * shapes.randint(1, 5), shapes.randint(1, 150)
        x, weight = random_rows(rows, depth), random_rows(channels, depth)
        assert torch.equal(backend.pack(weight)(x), exact_sums(x, weight).float()), (rows, depth, channels)


@pytest.mark.parametrize("depth", [64, 28672, 131008])
def test_extreme_values_neither_saturate_nor_overflow(backend, depth):
    alternating = torch.tensor([127, -127]).repeat(depth // 2)
    x = int8_rows(torch.stack([torch.full((depth,), 127), torch.full((depth,), -127), alternating]))
    weight = int8_rows(torch.cat([x.codes, torch.full((1, depth), -128)]))
    assert torch.equal(backend.pack(weight)(x), exact_sums(x, weight).float())


@pytest.mark.parametrize("channels", [2, 40, 128, 202])
@pytest.mark.parametrize("epilogue", ["store", "add", "gate"])
def test_scales_bias_and_epilogues(backend, channels, epilogue):
    x, weight, bias = random_rows(8, 192, True), random_rows(channels, 192, True), torch.randn(channels) * 3
    expected = exact_sums(x, weight) * x.scales.double()[:, None] * weight.scales + bias
    matmul = backend.pack(weight, bias, gated=epilogue == "gate")
    if epilogue == "add":
        result = torch.randn(8, channels)
        expected += result
        assert matmul(x, add_to=result) is result
    else:
        result = matmul(x)
    if epilogue == "gate":
        gate, up = expected.chunk(2, dim=1)
        expected = gate * gate.sigmoid() * up
    torch.testing.assert_close(result.double(), expected, rtol=2e-6, atol=2e-6)


def test_the_gate_survives_huge_inputs(backend):
    gates = torch.tensor([-1e4, -100.0, 100.0, 1e4])
    matmul = backend.pack(int8_rows(torch.zeros(8, 64)), torch.cat([gates, torch.ones(4)]), gated=True)
    torch.testing.assert_close(matmul(random_rows(1, 64))[0], gates.relu())


@pytest.mark.parametrize("gated", [False, True])
def test_a_row_does_not_depend_on_its_batch(backend, gated):
    x, matmul = random_rows(29, 320, True), backend.pack(random_rows(150, 320, True), torch.randn(150), gated)
    together = matmul(x)
    for size in (1, 2, 3, 4, 5, 7):
        parts = [matmul(Int8Rows(*part)) for part in zip(*(tensor.split(size) for tensor in x), strict=True)]
        assert torch.equal(torch.cat(parts), together)
