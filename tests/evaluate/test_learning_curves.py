"""Summing up learning curves over seeds."""

import numpy as np
import pytest
from scipy import stats

from perstep.evaluate.learning_curves import Point, compare_curves


def runs(*curves, seeds=None):
    """Each update costs 10 episodes and 2 seconds."""
    points = [[Point(v, 10 * n, 0, 2 * n) for n, v in enumerate(values)] for values in curves]
    return dict(zip(seeds or range(len(curves)), points, strict=True))


SLOW = runs([0, 0.2, 0.5, 0.9], [0, 0.1, 0.3, 0.4], [0, 0.5, 0.8, 0.7])
FAST = runs([0, 0.9, 0.9, 1.0], [0, 0.5, 0.9, 0.8], [0, 0.8, 1.0, 0.9])


def test_the_paired_interval_is_scipys():
    fast = compare_curves({"slow": SLOW, "fast": FAST}, "success").methods["fast"]
    test = stats.ttest_rel([1.0, 0.8, 0.9], [0.9, 0.4, 0.7])
    assert fast.difference.interval == pytest.approx(tuple(test.confidence_interval()))
    assert fast.after.interval == pytest.approx(
        tuple(stats.ttest_1samp([1.0, 0.8, 0.9], 0).confidence_interval())
    )


def test_costs_run_to_the_first_result_at_the_target_and_a_miss_counts_whole():
    comparison = compare_curves({"slow": SLOW, "fast": FAST}, "success")
    slow, fast = comparison.methods.values()
    assert comparison.target == pytest.approx(0.72)
    assert (slow.missed, fast.missed, slow.difference, slow.speedup) == (1, 0, None, {})
    assert slow.to_target["episodes"].value == pytest.approx(np.cbrt(30 * 30 * 20))
    assert fast.speedup["seconds"].value == pytest.approx(np.cbrt(3 * 1.5 * 2))
    assert "tokens" not in fast.to_target


def test_only_shared_seeds_are_paired_and_one_seed_has_no_interval():
    other = runs([0, 0.5], [0, 1.0], seeds=[1, 7])
    result = compare_curves({"slow": SLOW, "other": other}, "success").methods["other"]
    assert (result.difference.value, result.difference.interval) == (pytest.approx(0.1), None)
    assert result.after.value == 0.75


def test_without_a_gain_there_is_no_target():
    comparison = compare_curves({"a": runs([0.5, 0.4]), "b": runs([0.5, 0.5])}, "success")
    assert (comparison.target, comparison.methods["b"].to_target) == (None, {})
