"""Picks a token from one row of logits. A row is handled alone, so its batch cannot reach the result."""

import hashlib

import numpy as np
import torch
from numpy.typing import NDArray

from recaption.engine.params import GREEDY_BELOW, ArrayProcessor, LogitsProcessor, SamplingParams

Logits = NDArray[np.float32]


class SamplingError(Exception):
    """This request cannot go on; the others can."""


def uniform(seed: int, sample: int, position: int) -> float:
    """A number in [0, 1) that depends on its arguments alone."""
    digest = hashlib.blake2b(f"{seed},{sample},{position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def choose_token(
    logits: Logits, params: SamplingParams, tokens: list[int], prompt_length: int, draw: float
) -> int:
    """An `ArrayProcessor` may change `logits`."""
    logits = _adjust(logits, params, tokens, prompt_length)
    best = int(logits.argmax())  # NaN counts as the largest.
    if not np.isfinite(logits[best]):
        raise SamplingError(f"the largest logit is {logits[best]}")
    if params.temperature < GREEDY_BELOW:
        return best
    with np.errstate(over="ignore", under="ignore"):
        weights = np.exp((logits - logits[best]) * np.float32(1 / params.temperature))
    if params.top_k == -1 and params.top_p == 1 and not params.min_p:
        return _pick(weights, draw)
    candidates = _candidates(weights, params)
    return int(candidates[_pick(weights[candidates], draw)])


def best_continuations(
    logits: Logits, params: SamplingParams, tokens: list[int], prompt_length: int, count: int
) -> list[tuple[int, float]]:
    """A beam's `count` best next tokens with their scores, best first, less the forbidden ones.

    As in transformers, processors and penalties work on log-probabilities, which are not normalized again.
    """
    if not np.isfinite(best := logits.max()):
        raise SamplingError(f"the largest logit is {best}")
    scores = _adjust(logits - np.float32(_log_normalizer(logits)), params, tokens, prompt_length)
    if not (best := scores.max()) < np.inf:
        raise SamplingError(f"the largest logit is {best}")
    ids = _largest(scores, count)
    ids = ids[scores[ids] > -np.inf]
    return list(zip(ids.tolist(), scores[ids].tolist(), strict=True))


def log_probabilities(logits: Logits, token: int, top: int) -> dict[int, float]:
    """The model's own log-probabilities of `token` and of the `top` likeliest tokens, likeliest first."""
    normalizer = _log_normalizer(logits)
    ids = _largest(logits, top).tolist() if top else []
    ids += [token] * (token not in ids)
    return dict(zip(ids, (logits[ids].astype(np.float64) - normalizer).tolist(), strict=True))


def _log_normalizer(logits: Logits) -> float:
    best = logits.max()
    return float(best) + float(np.log(np.exp(logits - best).sum(dtype=np.float64)))


def _adjust(logits: Logits, params: SamplingParams, tokens: list[int], prompt_length: int) -> Logits:
    for processor in params.logits_processors or ():
        try:
            logits = _process(processor, tokens[prompt_length:], logits).reshape(len(logits))
        except Exception as error:
            raise SamplingError(f"a logits processor failed: {error!r}") from error
    if params.repetition_penalty != 1:
        logits, seen, penalty = logits.copy(), np.unique(tokens), np.float32(params.repetition_penalty)
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    if (params.presence_penalty or params.frequency_penalty) and len(tokens) > prompt_length:
        logits = logits.copy()
        generated, counts = np.unique(tokens[prompt_length:], return_counts=True)
        logits[generated] -= params.presence_penalty + params.frequency_penalty * counts
    return logits


def _process(processor: LogitsProcessor, generated: list[int], logits: Logits) -> Logits:
    if isinstance(processor, ArrayProcessor):
        return processor(generated, logits)
    processed = processor(generated, torch.from_numpy(logits.copy()))
    # A copy, since the next processor may write to it, and the caller may keep the tensor.
    return torch.as_tensor(processed).detach().to("cpu", torch.float32, copy=True).numpy()


def _largest(values: Logits, count: int) -> NDArray[np.intp]:
    """The indices of the largest values, in falling order; ties go to the lower index."""
    count = min(count, len(values))
    floor = np.partition(values, -count)[-count]
    indices = np.flatnonzero(values >= floor)
    # Those at the floor need no sorting, and after a mask they are nearly the whole vocabulary.
    above = values[indices] > floor
    return np.concatenate([_falling(values, indices[above]), indices[~above][:count]])[:count]


def _falling(values: Logits, indices: NDArray[np.intp]) -> NDArray[np.intp]:
    return indices[np.argsort(-values[indices], kind="stable")]


def _candidates(weights: Logits, params: SamplingParams) -> NDArray[np.intp]:
    """What top-k, then top-p, then min-p leave. The largest weight is 1."""
    if params.top_k != -1:
        ids = _largest(weights, params.top_k)
        total = weights[ids].sum(dtype=np.float64)
    else:
        total = weights.sum(dtype=np.float64)
        # Tokens below this floor together weigh less than top-p cuts off, so they need no sorting.
        floor = max(params.min_p, float((1 - params.top_p) * total / len(weights)))
        ids = _falling(weights, np.flatnonzero(weights >= floor))
    if params.top_p < 1:
        ids = ids[: np.searchsorted(weights[ids].cumsum(dtype=np.float64), params.top_p * total) + 1]
    return ids[weights[ids] >= params.min_p]


def _pick(weights: Logits, draw: float) -> int:
    cumulative = weights.cumsum(dtype=np.float64)
    return int(np.searchsorted(cumulative, draw * cumulative[-1], side="right"))
