"""Checks a GPU's kernels against the reference back end: a new card, driver or Triton may miscompile."""

from collections.abc import Collection

import torch
from torch import Tensor

from recaption.errors import InputError
from recaption.kernels.backend import (
    PAGE_TOKENS,
    AttentionLayer,
    Backend,
    Batch,
    CacheShape,
    GpuBackend,
    RmsNorm,
    RowFormat,
)
from recaption.kernels.matrices import FloatGroupMatrix, Int4Matrix, Int8Matrix, Matrix
from recaption.kernels.picking import Lean, Rule, pick_token
from recaption.kernels.reference import ReferenceBackend
from recaption.kernels.torch_cache import TorchCache

ROW_COUNTS = (3, 24, 50, 100, 12_000)
"""With so few channels, these reach each of the GEMM's tiles."""
_CHANNELS, _DEPTH, _GROUP = 256, 1024, 128
_PROMPT_TOKENS = 79


class SelfCheck:
    """Each method raises InputError if a kernel is wrong."""

    def __init__(self, backend: GpuBackend) -> None:
        self._backend, self._reference = backend, ReferenceBackend(backend.device)
        self._generator = torch.Generator().manual_seed(0)

    def quantizer(self, width: int) -> None:
        x = self._normal(3, width)
        for norm in (None, RmsNorm(self._normal(width), 1e-5)):
            ours, theirs = (each.quantize(x, norm) for each in self._both())
            self._compare("quantize", ours.codes * ours.scales, theirs.codes * theirs.scales, 2e-3)
            self._compare("quantize", ours.sums, ours.codes.sum(1, keepdim=True), 0)

    def gemm(self, kind: type[Matrix], row_counts: Collection[int] = ROW_COUNTS) -> None:
        name, matrix = self._matrix(kind)
        form = RowFormat(False, 64) if kind is FloatGroupMatrix else RowFormat()
        for gated in (False, True):
            products = [each.pack(matrix, None, gated) for each in self._both()]
            for count in row_counts:
                x = self._reference.quantize(self._normal(count, _DEPTH), None, form)
                start = None if gated else self._normal(count, _CHANNELS)
                ours, theirs = (each(x, None if start is None else start.clone()) for each in products)
                self._compare(f"{name} GEMM ({count} rows)", ours, theirs, 1e-5)

    def attention(self, shape: CacheShape, query_heads: int, bits: int, dtype: torch.dtype) -> None:
        """A prompt and then a decode, at 4, 8 or 16 bits."""
        shape, pages = CacheShape(1, shape.kv_heads, shape.head_size), (_PROMPT_TOKENS + 1) // PAGE_TOKENS
        angles = self._normal(_PROMPT_TOKENS + 1, shape.head_size // 2)
        rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
        if bits == 16:
            caches = [kind(shape, pages, rotary, dtype) for kind in (self._backend.float_cache, TorchCache)]
        else:
            caches = [each.quantized_cache(shape, pages, rotary, bits) for each in self._both()]
        table = torch.arange(pages, dtype=torch.int32, device=rotary.device).flip(0)[None]
        for start, end in ((0, _PROMPT_TOKENS), (_PROMPT_TOKENS, _PROMPT_TOKENS + 1)):
            positions = torch.arange(start, end, dtype=torch.int32, device=rotary.device)
            batch, layer = Batch(positions, torch.zeros_like(positions), table), AttentionLayer(0)
            qkv = self._normal(end - start, (query_heads + 2 * shape.kv_heads) * shape.head_size)
            for cache in caches:
                cache.write(layer, qkv, batch)
            ours, theirs = (cache.attend(layer, qkv, batch) for cache in caches)
            self._compare(f"KV{bits} write or attention", ours, theirs, 2e-2)

    def sampler(self, vocabulary: int) -> None:
        # Few tokens have weight, so that rounding does not move a draw across an edge.
        logits, last = self._normal(4, vocabulary) * 20, vocabulary - 1
        rules = [
            Rule(),
            Rule({last: 200.0}, Lean([0], 0.0, [last], 400.0)),
            Rule(temperature=10.0, top_k=5, draw=0.55),
            Rule(temperature=2.0, top_p=0.9, draw=0.7),
        ]
        theirs = [pick_token(row, rule).token for row, rule in zip(logits.cpu().numpy(), rules, strict=True)]
        self._compare("sampling", self._backend.pick(logits, rules)[:, 0].cpu(), torch.tensor(theirs), 0)

    def _matrix(self, kind: type[Matrix]) -> tuple[str, Matrix]:
        codes, scales = self._whole(16, _CHANNELS, _DEPTH).byte(), self._normal(_CHANNELS) / 1000
        levels = self._whole(16, _CHANNELS, _DEPTH // _GROUP).short()
        if kind is Int4Matrix:
            return "W4A8", Int4Matrix(codes, _GROUP, levels, -8 * levels, scales)
        if kind is FloatGroupMatrix:
            return "float-group W4A8", FloatGroupMatrix(codes, _GROUP, levels / 1000, levels.flip(1).float())
        return "W8A8", Int8Matrix((self._whole(256, _CHANNELS, _DEPTH) - 128).char(), scales)

    def _both(self) -> tuple[Backend, Backend]:
        return self._backend, self._reference

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._backend.device)

    def _whole(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, generator=self._generator).to(self._backend.device)

    def _compare(self, kernel: str, ours: Tensor, theirs: Tensor, tolerance: float) -> None:
        error = float((ours.double() - theirs.double()).norm() / theirs.double().norm().clamp(min=1e-30))
        if not error <= tolerance:
            raise InputError(
                f"the {kernel} kernel is wrong here ({self._backend.describe()}): it differs from the "
                f"reference by {error:.2g} of its size; --kernels reference runs without it (slow)"
            )
