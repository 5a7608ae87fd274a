import numpy as np
import pytest
from scipy.stats import binomtest

from perstep.evaluate.success import evaluate

from helpers import episode


@pytest.mark.parametrize("wins", [0, 7, 20])
def test_one_episode_a_task_gives_wilsons_interval(wins):
    result = evaluate([episode(int(i < wins), task=str(i)) for i in range(20)])
    assert result.interval == pytest.approx(binomtest(wins, 20).proportion_ci(method="wilson"))


def test_repeating_a_task_does_not_narrow_the_interval_if_it_always_ends_alike():
    log = [episode(i % 2, task=str(i)) for i in range(10)]
    assert evaluate(log * 30).interval == pytest.approx(evaluate(log).interval)


def test_the_interval_covers_the_truth_when_tasks_differ():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        wins = rng.random((20, 5)) < rng.beta(0.5, 0.5, (20, 1))
        low, high = evaluate(
            [episode(int(won), task=t) for (t, _), won in np.ndenumerate(wins)]
        ).interval
        covered += low <= 0.5 <= high
    assert 184 <= covered <= 198


def test_failed_and_unknown_episodes_are_not_losses():
    result = evaluate([episode(1), episode(None), episode(0, status="failed")])
    assert (result.success, result.episodes, result.failed) == (1, 1, 1)
    assert evaluate([episode(None)]).success is None
