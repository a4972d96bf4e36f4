import random

import pytest
import torch

from recaption.kernels.backend import Int8Rows
from recaption.kernels.matrices import FloatGroupMatrix, Int4Matrix, Int8Matrix

INTEGER_KINDS = ["int8", "int4", "int4 g128", "int4 g32"]
KINDS = [*INTEGER_KINDS, "float groups"]


def int8_rows(codes, group_size=None, scaled=False):
    sums = codes.unflatten(1, (-1, group_size or codes.shape[1])).sum(2, dtype=torch.int32)
    return Int8Rows(
        codes.to(torch.int8), torch.rand(sums.shape) / 500 if scaled else torch.ones(sums.shape), sums
    )


def random_rows(kind, rows, depth, scaled=False):
    return int8_rows(torch.randint(-127, 128, (rows, depth)), 64 if kind == "float groups" else None, scaled)


def random_matrix(kind, rows, depth, scaled=False):
    """A matrix, and its values in float64, worked out column by column."""
    scales, offsets = (torch.rand(rows) / 500, torch.randn(rows) / 99) if scaled else (torch.ones(rows), None)
    size = {"int4 g32": 32, "int4": depth}.get(kind, 128)
    group, shape = torch.arange(depth) // size, (rows, -(-depth // size))
    codes = torch.randint(0, 16, (rows, depth), dtype=torch.uint8)
    if kind == "float groups":
        scales, zeros = torch.rand(shape) / 30, torch.randint(0, 17, shape).float()
        return FloatGroupMatrix(codes, size, scales, zeros), (codes.double() - zeros[:, group]) * scales[
            :, group
        ]
    if kind == "int8":
        integers = torch.randint(-128, 128, (rows, depth))
        matrix = Int8Matrix(integers.to(torch.int8), scales, offsets)
    else:
        steps = torch.randint(0, 18, shape)
        bases = (torch.rand(shape) * (256 - 15 * steps)).long() - 128
        integers = codes * steps[:, group] + bases[:, group]
        matrix = Int4Matrix(codes, size, steps.short(), bases.short(), scales, offsets)
    return matrix, integers.double() * scales[:, None] + (offsets[:, None] if scaled else 0)


def values(rows):
    return (rows.codes.double().unflatten(1, (rows.scales.shape[1], -1)) * rows.scales[:, :, None]).flatten(1)


@pytest.mark.parametrize("kind", INTEGER_KINDS)
def test_sums_are_exact_at_ragged_shapes(backend, kind):
    shapes = random.Random(0)
    for rows in [*range(1, 20), 97, 193, 401]:
        depth, channels = 64 * shapes.randint(1, 5), shapes.randint(1, 150)
        x, (matrix, weight) = random_rows(kind, rows, depth), random_matrix(kind, channels, depth)
        assert torch.equal(backend.pack(matrix)(x), (values(x) @ weight.T).float()), (rows, depth, channels)


@pytest.mark.parametrize("copies", [1, 7])
@pytest.mark.parametrize("depth", [64, 28672, 131008])
def test_extreme_values_neither_saturate_nor_overflow(backend, depth, copies):
    signs = torch.stack([torch.ones(depth), -torch.ones(depth), torch.tensor([1, -1]).repeat(depth // 2)])
    x, extremes = int8_rows(127 * signs.repeat(copies, 1)), torch.where(signs > 0, 127, -128)
    steps, bases = (torch.full((3, 1), level, dtype=torch.int16) for level in (17, -128))
    nibbles = Int4Matrix(15 * (signs > 0).to(torch.uint8), depth, steps, bases, torch.ones(3))
    for matrix in (Int8Matrix(extremes.to(torch.int8), torch.ones(3)), nibbles):
        assert torch.equal(backend.pack(matrix)(x), (values(x) @ extremes.double().T).float())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("epilogue", ["store", "add", "gate"])
def test_scales_offsets_bias_and_epilogues(backend, kind, epilogue):
    for rows, channels in [(1, 2), (8, 40), (25, 128), (5, 202)]:
        x, (matrix, weight) = random_rows(kind, rows, 192, True), random_matrix(kind, channels, 192, True)
        torch.testing.assert_close(matrix.dequantize(), weight.float())
        bias = torch.randn(channels) * 3
        expected = values(x) @ weight.T + bias
        matmul = backend.pack(matrix, bias, gated=epilogue == "gate")
        if epilogue == "add":
            result = torch.randn(rows, channels)
            expected += result
            assert matmul(x, add_to=result) is result
        else:
            result = matmul(x)
        if epilogue == "gate":
            gate, up = expected.chunk(2, dim=1)
            expected = gate * gate.sigmoid() * up
        torch.testing.assert_close(result.double(), expected, rtol=3e-6, atol=5e-6)


def test_the_gate_survives_huge_inputs(backend):
    gates, zeros = torch.tensor([-1e4, -100.0, 100.0, 1e4]), torch.zeros(8, 64, dtype=torch.int8)
    matmul = backend.pack(Int8Matrix(zeros, torch.ones(8)), torch.cat([gates, torch.ones(4)]), gated=True)
    torch.testing.assert_close(matmul(random_rows("int8", 1, 64))[0], gates.relu())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("gated", [False, True])
def test_a_row_does_not_depend_on_its_batch(backend, kind, gated):
    x = random_rows(kind, 29, 320, True)
    matmul = backend.pack(random_matrix(kind, 150, 320, True)[0], torch.randn(150), gated)
    together = matmul(x)
    for size in (1, 2, 3, 4, 5, 7):
        parts = [matmul(Int8Rows(*part)) for part in zip(*(tensor.split(size) for tensor in x), strict=True)]
        assert torch.equal(torch.cat(parts), together)
