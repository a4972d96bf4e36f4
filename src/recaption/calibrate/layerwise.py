"""Quantizes a model a layer at a time, carrying the calibration text through it twice.

One stream is the float model's. The other runs through the weights as they have been rounded, so that each
layer is fitted to the inputs that it will really get, and to the outputs that the float model would give.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from recaption.calibrate.float_layer import FloatLayer, Projection, gate
from recaption.calibrate.gptq import Moments, quantize_layer, smoothing_factors
from recaption.calibrate.key_constants import key_constants
from recaption.kernels.backend import RmsNorm
from recaption.kernels.matrices import Int4Matrix
from recaption.quant.weights import QuantizedWeight, take_rows

Stored = dict[str, Tensor | QuantizedWeight]
"""A layer's tensors by their names, and its quantized weights by their projections' names."""

Windows = list[Tensor]


@dataclass(frozen=True)
class _Rounded:
    """A projection's 4-bit weight, for inputs divided by `factors`."""

    source: Projection
    weight: QuantizedWeight
    factors: Tensor

    def as_float(self) -> Projection:
        return dataclasses.replace(
            self.source, weight=self.weight.dequantize(len(self.factors)) / self.factors
        )

    def with_last_outputs_divided(self, factors: Tensor) -> "_Rounded":
        matrix, bias = self.weight.matrix, self.source.bias
        assert isinstance(matrix, Int4Matrix)
        divisors = torch.cat([factors.new_ones(len(matrix.scales) - len(factors)), factors])
        source = dataclasses.replace(self.source, bias=None if bias is None else bias / divisors)
        weight = dataclasses.replace(
            self.weight, matrix=dataclasses.replace(matrix, scales=matrix.scales / divisors)
        )
        return _Rounded(source, weight, self.factors)

    def stored(self) -> Stored:
        source = self.source
        if source.norm:
            source = dataclasses.replace(
                source, norm=RmsNorm(source.norm.gain / self.factors, source.norm.epsilon)
            )
        return unquantized_parts(source) | {
            name: take_rows(self.weight, rows) for name, rows in _parts(source)
        }


def unquantized_parts(projection: Projection) -> Stored:
    stored: Stored = {projection.norm_name: projection.norm.gain} if projection.norm else {}
    if projection.bias is not None:
        stored |= {f"{name}.bias": projection.bias[rows].clone() for name, rows in _parts(projection)}
    return stored


def _parts(projection: Projection) -> Iterator[tuple[str, slice]]:
    start = 0
    for name, size in projection.sizes.items():
        yield name, slice(start, start + size)
        start += size


def run_float(layer: FloatLayer, windows: Windows) -> None:
    """Take each window through the layer, in place."""
    for hidden in windows:
        hidden += layer.attention_out(layer.attend(layer.qkv(hidden)))
        hidden += layer.down(gate(layer.gate_up(hidden)))


def attention_constants(layer: FloatLayer, windows: Windows) -> Stored:
    centre, smoothing = key_constants(layer.heads(layer.qkv(hidden))[:2] for hidden in windows)
    stored: Stored = {name: norm.gain for name, norm in layer.head_norms.items()}
    return stored | {
        f"{layer.name}.self_attn.key_centre": centre,
        f"{layer.name}.self_attn.key_smoothing": smoothing,
    }


def round_to_4_bits(layer: FloatLayer, exact: Windows, rounded: Windows, group_size: int) -> Stored:
    """Quantize the layer, and take both streams through it, in place."""
    qkv = _round_entry(layer.qkv, exact, rounded, group_size)
    project = qkv.as_float()
    inner = [
        (layer.attend(layer.qkv(x)), layer.attend(project(y))) for x, y in zip(exact, rounded, strict=True)
    ]
    # Smoothing these inputs would have to go through the values, which query heads share.
    attention_out = _round_exit(layer.attention_out, inner, exact, rounded, group_size, smooth=False)

    gate_up = _round_entry(layer.gate_up, exact, rounded, group_size)
    project = gate_up.as_float()
    inner = [(gate(layer.gate_up(x)), gate(project(y))) for x, y in zip(exact, rounded, strict=True)]
    down = _round_exit(layer.down, inner, exact, rounded, group_size, smooth=True)
    gate_up = gate_up.with_last_outputs_divided(down.factors)
    return qkv.stored() | attention_out.stored() | gate_up.stored() | down.stored()


def _round_entry(projection: Projection, exact: Windows, rounded: Windows, group_size: int) -> _Rounded:
    """A projection that reads the residual stream. Its smoothing goes into its norm's gain."""
    pairs = (map(projection.inputs, pair) for pair in zip(exact, rounded, strict=True))
    of_inputs = Moments.of((y, x - y) for x, y in pairs)
    moments = Moments(of_inputs.inputs, projection.weight @ of_inputs.shortfall)
    factors = smoothing_factors(projection.weight, moments)
    return _Rounded(projection, quantize_layer(projection.weight, moments, factors, group_size), factors)


def _round_exit(
    projection: Projection,
    inner: list[tuple[Tensor, Tensor]],
    exact: Windows,
    rounded: Windows,
    group_size: int,
    smooth: bool,
) -> _Rounded:
    """A projection that adds to the residual stream, and so can take back the error gathered there."""

    def chunks() -> Iterator[tuple[Tensor, Tensor]]:
        for (exact_input, rounded_input), x, y in zip(inner, exact, rounded, strict=True):
            x += projection(exact_input)
            # The next norm divides by this. Without it, a few tokens with huge values decide everything.
            weights = x.square().mean(1, keepdim=True).clamp(min=1e-20).rsqrt()
            yield rounded_input * weights, (x - y - projection(rounded_input)) * weights

    moments = Moments.of(chunks())
    factors = (
        smoothing_factors(projection.weight, moments) if smooth else torch.ones_like(projection.weight[0])
    )
    result = _Rounded(projection, quantize_layer(projection.weight, moments, factors, group_size), factors)
    project = result.as_float()
    for (_, rounded_input), y in zip(inner, rounded, strict=True):
        y += project(rounded_input)
    return result
