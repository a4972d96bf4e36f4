"""On seeded, synthetic timings: nothing here reads a clock."""

import math
import random
from collections import Counter

import pytest

from recaption.bench import intervals

TRIALS = 1000


def drifting_laps(seed, speedup, repeats=6):
    """Two arms in ABBA order, on a machine whose speed trends and wanders, with rows of varying cost."""
    rng, laps = random.Random(seed), ([], [])
    level, trend = 0.0, rng.gauss(0, 0.03)
    for repeat in range(repeats):
        cost = rng.lognormvariate(0, 0.2)
        for arm in (1, 0) if repeat % 2 else (0, 1):
            level += trend + rng.gauss(0, 0.06)
            laps[arm].append((32, cost * math.exp(level + rng.gauss(0, 0.03)) / speedup**arm))
    return laps


@pytest.mark.parametrize("repeats", [3, 6])
def test_the_interval_covers_the_true_ratio_95_times_in_100(repeats):
    found = (intervals.rate(*reversed(drifting_laps(seed, 1.3, repeats))).interval for seed in range(TRIALS))
    assert 0.935 <= sum(low <= 1.3 <= high for low, high in found) / TRIALS <= 0.985


@pytest.mark.parametrize(
    ("speedup", "verdict"),
    [(1, intervals.UNCLEAR), (1.3, intervals.FASTER), (1 / 1.3, intervals.SLOWER)],
)
def test_drift_neither_makes_nor_hides_a_difference(speedup, verdict):
    ratios = (intervals.rate(*reversed(drifting_laps(seed, speedup))) for seed in range(TRIALS))
    assert Counter(intervals.verdict(each.interval) for each in ratios)[verdict] >= 0.98 * TRIALS


def test_a_steady_but_tiny_difference_is_not_a_verdict():
    ratio = intervals.rate([(101, 1)] * 6, [(100, 1)] * 6)
    assert ratio.interval == pytest.approx((1.01, 1.01))
    assert intervals.verdict(ratio.interval) == intervals.UNCLEAR


def test_a_ratio_is_that_of_the_pooled_rates():
    ratio = intervals.rate([(10, 1), (0, 2), (20, 3)], [(4, 1), (3, 1), (3, 2)])
    assert ratio.value == pytest.approx((30 / 6) / (10 / 4))
    assert ratio.interval[0] < ratio.value < ratio.interval[1]


def test_too_little_gives_no_interval_and_nothing_gives_no_ratio():
    some, none = [(4, 1.0), (5, 1.0), (6, 1.0)], [(0, 1.0)] * 3
    assert intervals.rate(some[:2]) == intervals.Estimate(4.5)
    assert intervals.rate([(0, 1.0), (0, 1.0), (3, 1.0)], some).interval is None
    assert intervals.rate(none, some) == intervals.Estimate(0)
    assert intervals.rate(some, none) is intervals.rate([(0, 0.0)] * 3) is intervals.rate([]) is None


def test_against_published_tables():
    table = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 10: 2.228, 30: 2.042, 1000: 1.962}
    assert {freedom: round(intervals.student_t(freedom), 3) for freedom in table} == table
    assert intervals.proportion(81, 263).interval == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert intervals.proportion(0, 20).interval == pytest.approx((0, 0.1611), abs=1e-4)
    assert intervals.percentile(range(1, 201), 99) == 198
    assert intervals.percentile([3, 1, 2], 99) == 3
