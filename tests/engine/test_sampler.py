import numpy as np
import pytest
import torch
import transformers

from recaption import SamplingParams
from recaption.engine.sampler import SamplingError, choose_token, log_probabilities, uniform

LOGITS = np.random.default_rng(0).normal(0, 2, 40).astype(np.float32)
PROMPT, GENERATED = [int(LOGITS.argmax()), 3], [5, 5, 5, 8]
DRAWS = 2000


def frequencies(**options):
    params, tokens = SamplingParams(**options), PROMPT + GENERATED
    picks = [choose_token(LOGITS, params, tokens, len(PROMPT), (i + 0.5) / DRAWS) for i in range(DRAWS)]
    return np.bincount(picks, minlength=len(LOGITS)) / DRAWS


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.4},
        {"top_k": 5},
        {"top_k": 500},
        {"top_p": 0.7},
        {"top_p": 1e-6},
        {"min_p": 0.1},
        {"min_p": 1.0},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 1.3, "temperature": 1.7, "top_k": 12, "top_p": 0.9, "min_p": 0.2},
    ],
    ids=str,
)
def test_the_distribution_is_that_of_transformers(options):
    steps = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = torch.tensor(LOGITS)[None]
    for name, value in options.items():
        scores = steps[name](value)(torch.tensor([PROMPT + GENERATED]), scores)
    np.testing.assert_allclose(frequencies(**options), scores[0].softmax(0), atol=1.01 / DRAWS)


def test_presence_and_frequency_penalties_count_generated_tokens_only():
    expected = torch.tensor(LOGITS)
    expected[5] += 0.5 + 3 * 1.0
    expected[8] += 0.5 + 1 * 1.0
    found = frequencies(presence_penalty=-0.5, frequency_penalty=-1.0)
    np.testing.assert_allclose(found, expected.softmax(0), atol=1.01 / DRAWS)


@pytest.mark.parametrize("draw", [0.0, 1 - 2**-53])
@pytest.mark.parametrize("options", [{}, {"top_k": 3}, {"top_p": 0.999}])
def test_a_forbidden_token_is_never_drawn(draw, options):
    logits = np.array([-np.inf, 1, 1, -np.inf], np.float32)
    assert choose_token(logits, SamplingParams(**options), [0], 1, draw) in (1, 2)


@pytest.mark.parametrize("logits", [[1, np.nan, 5], [1, np.inf], [-np.inf, -np.inf]])
def test_broken_logits_are_an_error(logits):
    with pytest.raises(SamplingError):
        choose_token(np.array(logits, np.float32), SamplingParams(temperature=0), [0], 1, 0.5)


def test_draws_are_uniform_and_differ_by_each_argument():
    draws = [
        uniform(seed, sample, position)
        for seed in range(20)
        for sample in range(20)
        for position in range(25)
    ]
    assert len(set(draws)) == len(draws)
    assert np.abs(np.histogram(draws, 10, (0, 1))[0] - 1000).max() < 120


def test_log_probabilities_hold_the_token_and_the_top():
    expected, least = torch.tensor(LOGITS).log_softmax(0), int(LOGITS.argmin())
    found = log_probabilities(LOGITS, least, 3)
    assert list(found) == [*expected.topk(3).indices.tolist(), least]
    assert list(found.values()) == pytest.approx(expected[list(found)].tolist(), abs=1e-5)
