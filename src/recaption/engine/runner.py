"""Turns a plan into flat arrays and runs the model on them: the engine's only contact with a device."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from recaption.engine.sequence import Plan
from recaption.kernels.backend import PAGE_TOKENS, Batch, KVCache
from recaption.models.decoder import Decoder

LOGIT_ROWS = 96
"""Logits are made this many rows at a time, since a row is as wide as the vocabulary."""


class Runner:
    def __init__(self, model: Decoder, cache: KVCache, block_size: int) -> None:
        self._model, self._cache = model, cache
        self._pages_per_block = block_size // PAGE_TOKENS

    def run(self, plan: Plan) -> Iterator[NDArray[np.float32]]:
        """Run the pass, and return the logits of each span's wanted positions, in order."""
        pages = self._pages_per_block
        for source, target in plan.copies:
            for page in range(pages):
                self._cache.copy_page(source * pages + page, target * pages + page)

        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        blocks = np.zeros((len(plan.spans), max(len(span.sequence.blocks) for span in plan.spans)), np.int32)
        for its_blocks, span in zip(blocks, plan.spans, strict=True):
            its_blocks[: len(span.sequence.blocks)] = span.sequence.blocks
            tokens += span.sequence.tokens[span.start : span.end]
            positions += range(span.start, span.end)
            wanted += range(len(tokens) - len(span.wanted), len(tokens))
        sequences = np.repeat(range(len(blocks)), [span.end - span.start for span in plan.spans])
        page_table = (blocks[:, :, None] * pages + np.arange(pages)).reshape(len(blocks), -1)

        batch = Batch(self._tensor(positions), self._tensor(sequences), self._tensor(page_table))
        return self._logits(
            self._model.forward(self._tensor(tokens), batch, self._cache, self._tensor(wanted))
        )

    def _logits(self, hidden: Tensor) -> Iterator[NDArray[np.float32]]:
        for start in range(0, len(hidden), LOGIT_ROWS):
            yield from self._model.head(hidden[start : start + LOGIT_ROWS]).cpu().numpy()

    def _tensor(self, values: ArrayLike) -> Tensor:
        return torch.from_numpy(np.asarray(values, np.int32)).to(self._model.backend.device)
