"""The constants that make a layer's keys easy to round: see AttentionLayer."""

from collections.abc import Iterable

import torch
from torch import Tensor


def key_constants(windows: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The centre and smoothing, from each window's queries and keys as [position, head, size]."""
    moments = []
    for queries, keys in windows:
        by_kv_head = queries.unflatten(1, (keys.shape[1], -1))
        variance, mean = torch.var_mean(keys, dim=0)
        moments.append(torch.stack([mean, variance, by_kv_head.square().mean((0, 2))]))
    means, variances, query_energies = torch.stack(moments).unbind(1)
    # RoPE's slow channels have hardly turned within a window. Pooling each pair, and counting a share of
    # the centre as spread, keeps the constants sound at later positions.
    centre = means.mean(0)
    key_energy = _pool_pairs(variances.mean(0) + means.var(0, correction=0) + 0.01 * centre.square())
    # The rounding error of a score is least when keys and queries are spread alike over the channels.
    smoothing = (key_energy / _pool_pairs(query_energies.mean(0))) ** 0.25
    return centre, smoothing / smoothing.median(dim=1, keepdim=True).values


def _pool_pairs(energy: Tensor) -> Tensor:
    pooled = energy + energy.roll(energy.shape[1] // 2, dims=1)
    return pooled + 1e-3 * pooled.median(dim=1, keepdim=True).values + 1e-20
