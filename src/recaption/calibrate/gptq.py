"""Rounds one linear layer to 4 bits so that its outputs, rather than its weights, change least."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from recaption.errors import InputError
from recaption.kernels.hadamard import rotate
from recaption.kernels.matrices import Int4Matrix
from recaption.quant.rounding import Int4Grid, in_groups
from recaption.quant.weights import QuantizedWeight

DAMPING = 0.01
CORRECTION = 0.6
"""The share of the error inherited from earlier layers that a layer is refitted to take back. All of it
would also fit the calibration text's noise."""
SMOOTHING = 0.25
_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.7, 0.6)
_BLOCK = 64


@dataclass(frozen=True)
class Moments:
    """What calibration says of one layer, with X its inputs in the quantized model."""

    inputs: Tensor
    """X^T X"""
    shortfall: Tensor
    """E^T X, where E is what the float weight's outputs lack of the float model's."""

    @staticmethod
    def of(chunks: Iterable[tuple[Tensor, Tensor]]) -> "Moments":
        """From (X, E) pairs."""
        inputs: Tensor | None = None
        for x, error in chunks:
            if inputs is None:
                inputs, shortfall = x.T @ x, error.T @ x
            else:
                inputs.addmm_(x.T, x)
                shortfall.addmm_(error.T, x)
        assert inputs is not None
        return Moments(inputs, shortfall)


def smoothing_factors(weight: Tensor, moments: Moments) -> Tensor:
    """What to divide each input by, and multiply its column by, to even out both before the rotation."""
    energy, columns = moments.inputs.diag(), weight.norm(dim=0)
    energy, columns = (x + 1e-3 * x.median() + 1e-20 for x in (energy, columns))
    factors = energy ** (SMOOTHING / 2) / columns ** (1 - SMOOTHING)
    return (factors / factors.median()).clamp(0.05, 20)


def quantize_layer(weight: Tensor, moments: Moments, factors: Tensor, group_size: int) -> QuantizedWeight:
    """The 4-bit weight for inputs that have been divided by `factors`."""
    hessian = rotate(rotate(moments.inputs / factors / factors[:, None]).T)
    order = hessian.diag().argsort()
    factor = _damped_cholesky(hessian[order][:, order])
    shortfall = rotate(moments.shortfall / factors)[:, order]
    target = rotate(weight * factors)
    target[:, order] += CORRECTION * torch.cholesky_solve(shortfall.T, factor).T
    grid = _fit_grid(target, hessian.diag(), group_size)
    # The columns with the largest inputs go first, while most others are left to make up for them.
    feedback = (factor / factor.diag()).flip(0, 1).T.contiguous()
    return QuantizedWeight(_round_in_order(target, grid, order.flip(0), feedback), rotated=True)


def _damped_cholesky(hessian: Tensor) -> Tensor:
    typical = hessian.diag().mean().clamp(min=1e-20)
    for _ in range(4):
        hessian.diagonal().add_(DAMPING * typical)
        factor: Tensor
        factor, failed = torch.linalg.cholesky_ex(hessian)
        if not failed:
            return factor
        typical = typical * 10
    raise InputError("the model's activations on the calibration text are not finite")


def _fit_grid(weight: Tensor, importance: Tensor, group_size: int) -> Int4Grid:
    """Clip each group as far as lowers its weighted error."""
    errors = []
    for shrink in _SHRINKS:
        grid = Int4Grid.fit(weight, group_size, shrink)
        error = (grid.nearest(weight).dequantize() - weight).square_().mul_(importance)
        errors.append(in_groups(error, grid.group_size).sum(2))
    return Int4Grid.fit(weight, group_size, weight.new_tensor(_SHRINKS)[torch.stack(errors).argmin(0)])


def _round_in_order(weight: Tensor, grid: Int4Grid, order: Tensor, feedback: Tensor) -> Int4Matrix:
    """Round a column at a time, each shifted by `feedback`'s blend of the errors made before it."""
    columns, least, step = (x.T[order].contiguous() for x in (weight, *grid.by_column(len(order))))
    codes, errors = torch.empty_like(columns), torch.empty_like(columns)
    for start in range(0, len(order), _BLOCK):
        block = slice(start, start + _BLOCK)
        shifted = torch.addmm(columns[block] - least[block], feedback[block, :start], errors[:start])
        for at, column in enumerate(shifted, start):
            code = torch.addmv(column, errors[start:at].T, feedback[at, start:at], out=codes[at])
            code.div_(step[at]).round_().clamp_(0, 15)
            torch.addcmul(columns[at] - least[at], code, step[at], value=-1, out=errors[at])
    return grid.with_codes(codes[order.argsort()].T.contiguous())
