import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import mannwhitneyu

from perstep.evaluate.labels import CLEAN, auc, best_threshold, first_below, first_errors, hits

from helpers import vectors


def measured(labels, predictions):
    return first_errors(hits(labels, predictions), np.equal(labels, CLEAN), np.ones(len(labels)))


def test_processbench_f1_matches_the_authors():
    for case in vectors("learning/processbench_f1"):
        result, expected = measured(**case["inputs"]), case["expected"]
        if case["name"] == "all_wrong":  # their 0/0
            expected["f1"] = 0
        theirs = [expected[key] for key in ("error_acc", "correct_acc", "f1")]
        theirs = [math.nan if value is None else value / 100 for value in theirs]
        assert [*result, result.f1] == pytest.approx(theirs, nan_ok=True), case["name"]


@pytest.mark.parametrize("seed", range(5))
def test_auc_is_mann_whitneys_u_with_ties_weights_and_gaps(seed):
    rng = np.random.default_rng(seed)
    good, weights = rng.random(80) < 0.6, rng.integers(0, 4, 80)
    scores = np.where(rng.random(80) < 0.1, np.nan, rng.integers(0, 6, 80) + good)
    a, b = (np.repeat(scores[c], weights[c]) for c in (good, ~good))
    a, b = a[~np.isnan(a)], b[~np.isnan(b)]
    expected = mannwhitneyu(a, b).statistic / (len(a) * len(b))
    assert auc(scores, good)(weights.astype(float)) == pytest.approx(expected)


def test_auc_of_one_class_is_undefined():
    assert math.isnan(auc(np.arange(3.0), np.ones(3, bool))(np.ones(3)))


def test_a_missing_score_matters_only_before_the_first_low_one():
    rows = [0, -1, np.nan], [0, np.nan, -1], [0, 1, 0]
    assert [first_below(np.array(row, float), 0) for row in rows] == [1, None, CLEAN]


_SCORES = st.lists(st.sampled_from([0, 1, 2, 3, math.nan]), min_size=3, max_size=3)


@given(st.lists(st.tuples(_SCORES, st.integers(-1, 2)), min_size=1, max_size=8))
def test_the_best_threshold_is_as_good_as_a_sweep(episodes):
    rows, labels = [np.array(row, float) for row, _ in episodes], [at for _, at in episodes]

    def quality(threshold):
        result = measured(labels, [first_below(row, threshold) for row in rows])
        return np.nanmax(result) if math.isnan(result.f1) else result.f1

    swept = max(map(quality, np.arange(-0.5, 4)))
    assert quality(best_threshold(rows, labels)) == pytest.approx(swept)
