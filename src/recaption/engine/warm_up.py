"""What start-up does on a GPU before it plans the cache: check the kernels, and measure the largest pass."""

import torch

from recaption.engine.cache_layout import CacheLayout
from recaption.engine.runner import logit_rows
from recaption.kernels.backend import PAGE_TOKENS, Batch, GpuBackend
from recaption.kernels.matrices import Int8Matrix, Matrix
from recaption.kernels.self_check import SelfCheck
from recaption.models.config import DecoderConfig
from recaption.models.decoder import Decoder

_SLACK_BYTES = 256 << 20  # For the graphs themselves, and for holes between tensors.


def check_kernels(
    backend: GpuBackend, config: DecoderConfig, layout: CacheLayout, weights: type[Matrix] | None
) -> None:
    """Those that this model uses. `weights` is None if they are floats."""
    check = SelfCheck(backend)
    if weights:
        check.quantizer(config.hidden_size)
        for kind in dict.fromkeys((Int8Matrix, weights)):
            check.gemm(kind)
    if layout.bits < 16 or layout.float_dtype.itemsize == 2:
        query_heads = layout.shape.kv_heads * config.query_heads // config.kv_heads
        check.attention(layout.shape, query_heads, layout.bits, layout.float_dtype)
    check.sampler(config.vocab_size)


def working_bytes(
    model: Decoder, layout: CacheLayout, sizes: list[int], has_head: bool, has_graphs: bool
) -> int:
    """Run a pass of each size, which also compiles its kernels, and return the memory to keep for passes."""
    device = model.backend.device
    cache = layout.allocate(model.backend, 1)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    for size in sizes:
        rows = torch.arange(size, dtype=torch.int32, device=device)
        length = min(size, len(layout.rotary))
        table = rows.new_zeros((-(-size // length), -(-length // PAGE_TOKENS)))
        states = model.forward(
            torch.zeros_like(rows), Batch(rows % length, rows // length, table), cache, rows
        )
    forward = torch.cuda.max_memory_allocated(device) - before
    for _ in range(2 if has_head else 0):  # One part's logits still stand while the next part's are made.
        states = states.repeat(-(-logit_rows(device) // len(states)), 1)
        logits = model.head(states[: logit_rows(device)])  # noqa: F841
    peak = torch.cuda.max_memory_allocated(device) - before
    # Graphs keep their memory to themselves.
    return int(peak + forward * has_graphs + _SLACK_BYTES)
