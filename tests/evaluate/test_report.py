import json
import tracemalloc
from itertools import combinations

import numpy as np
import pytest
from scipy.stats import kendalltau

import perstep
from perstep.core.errors import InputError
from perstep.evaluate import autocorrelation
from perstep.evaluate.report import EvalSettings, facts_of, report
from perstep.evaluate.success import evaluate
from perstep.evaluate.trials import pass_at_k

from helpers import episode, vectors


def measure(episodes, **given):
    settings = EvalSettings.checked(given)
    return report(facts_of(episodes, settings), settings)


def trials(**tasks):
    return [episode(outcome, task=task) for task, outcomes in tasks.items() for outcome in outcomes]


def signals(outcome=None, task=None, **series):
    steps = [
        dict(zip(series, values, strict=True)) for values in zip(*series.values(), strict=True)
    ]
    return perstep.Episode(steps=steps, outcome=outcome, task=task)


def test_pass_at_k_matches_the_authors():
    for case in vectors("learning/pass_at_k"):
        n, c = (np.array(case["inputs"][key]) for key in ("num_samples", "num_correct"))
        assert pass_at_k(n, c, **case["params"]) == pytest.approx(case["expected"]["per_task"])


def test_pass_hat_k_matches_the_authors():
    for case in vectors("learning/pass_hat_k"):
        result = measure(
            episode(reward, task=task, success=abs(reward - 1) <= 1e-6)
            for task, rewards in enumerate(case["inputs"]["rewards"])
            for reward in rewards
        ).model_dump(mode="json")
        assert result["pass_hat_k"] == pytest.approx(case["expected"]["pass_hat_k"])
        assert result["outcome"]["mean"] == pytest.approx(case["expected"]["average_reward"])


@pytest.mark.parametrize("named", [False, True])
def test_reciprocal_rank_matches_the_authors(named):
    for case in vectors("learning/mrr_recall"):
        log = [signals(None if named else max(s), reward=s) for s in case["inputs"]["solved"]]
        result = measure(log, solved="reward" if named else None).model_dump()
        suffix = "_after_first" * case["params"]["exclude_solved_at_first_attempt"]
        found = {key: result[key + suffix] for key in ("mrr", "recall")}
        assert found == pytest.approx(case["expected"])


def test_the_turn_test_matches_the_authors():
    for case in vectors("learning/turn_autocorrelation"):
        given, expected, function = case["inputs"], case["expected"], case["params"]["function"]
        if function == "lag1":
            series = np.array([x for x in given["series"] if x is not None])
            rho = autocorrelation.lag_one(series, np.zeros(len(series), int))
            assert rho == pytest.approx([expected["rho"]])
        elif function == "chelton":
            size = autocorrelation.effective_size(given["n"], given["rho"], case["params"]["n_min"])
            p = autocorrelation.p_value(given["r"], size)
            assert {"n_eff": size, "p": p} == pytest.approx(expected)
        else:
            log = [signals(**conversation) for conversation in given["conversations"]]
            test = measure(log, metric="metric", truth="binary").turn_test
            assert expected["exact"] == pytest.approx(
                {"r_obs": test.r, "p_naive": test.p_naive, "p_corrected": test.p_corrected}
                | {"n_total": test.steps, "n_eff": test.effective_steps}
                | {"mean_autocorr": test.autocorrelation}
            )
            drawn = expected["monte_carlo"]
            assert (test.p_bootstrap, test.p) == pytest.approx(
                (drawn["p_boot"], drawn["p_final"]), abs=0.08
            )
            assert test.r_interval == pytest.approx(drawn["boot_ci_95"], abs=0.05)


def test_uneven_trials_equal_counting_every_subset():
    tasks = {"a": [1, 0, 1, 1], "b": [0, 1, 0], "c": [1, 1, 0], "d": [1]}
    result = measure(trials(**tasks))
    assert result.tasks_with_k == {1: 4, 2: 3, 3: 3}
    for k in result.tasks_with_k:
        subsets = [np.array(list(combinations(t, k))) for t in tasks.values() if len(t) >= k]
        assert result.pass_at_k[k] == pytest.approx(np.mean([s.any(1).mean() for s in subsets]))
        assert result.pass_hat_k[k] == pytest.approx(np.mean([s.all(1).mean() for s in subsets]))
    alike = result.success, result.mean_return, result.recall, result.success_by_turn[1]
    assert (alike, result.trials) == (pytest.approx([11 / 16] * 4), (1, 4))
    assert result.success_interval == evaluate(trials(**tasks)).interval
    assert measure(trials(**tasks), k=4).pass_at_k == {4: 1}
    with pytest.raises(InputError, match="no task has more than 4"):
        measure(trials(**tasks), k=[1, 5])


def test_episodes_that_broke_or_have_no_outcome_are_not_losses():
    result = measure([*trials(a=[1, None], b=[None]), episode(0, task="a", status="failed")])
    assert (result.episodes, result.scored, result.unscored, result.failed) == (4, 1, 2, 1)
    assert (result.success, result.pass_hat_k, result.mrr, result.tasks) == (1, {1: 1}, 1, 2)


def test_a_log_with_no_outcomes_has_its_costs():
    steps = [
        {"usage": {"input_tokens": 10, "output_tokens": 3}, "observation": "Error: no"},
        {"tokens": {"context": [1, 2], "action": [3]}, "continues": True},
    ]
    total = perstep.Episode(steps=[{}, {}, {}], usage={"input_tokens": 8})
    result = measure([perstep.Episode(steps=steps), total, episode(None)])
    assert (result.success, result.pass_at_k, result.success_by_turn) == (None, {}, {})
    assert (result.steps, result.turns.total, result.tool_errors) == (6, 5, 1)
    assert (result.input_tokens.mean, result.output_tokens.mean) == (10, 4)
    json.dumps(result.model_dump(), allow_nan=False)


def test_copied_steps_count_once():
    step = {"observation": "Error: no", "usage": {"output_tokens": 5}, "sure": 0.5}
    trunk = perstep.Episode(id="a", steps=[step] * 3, outcome=0)
    branch = perstep.Episode(steps=[step] * 4, outcome=1, parent={"episode": "a", "shared": 2})
    result = measure([trunk, branch], confidence="sure", bins=2)
    assert (result.steps, result.tool_errors, result.output_tokens.total) == (5, 5, 25)
    assert [level.steps for level in result.calibration.levels] == [1, 4]
    assert result.success_by_turn == {1: 0, 2: 0, 3: 0, 4: 0.5}


def test_a_bonus_on_the_way_does_not_solve_a_lost_episode():
    log = [episode(0, "abc", [1, 0, 0]), episode(1, "abc", [0, 0.5, 0])]
    assert measure(log).success_by_turn == {1: 0, 2: 0, 3: 0.5}


def test_a_retry_is_the_next_use_of_the_tool_that_failed():
    def use(**results):
        made = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in results]
        seen = [{"role": "tool", "tool_call_id": n, "content": r} for n, r in results.items()]
        return {"action": {"role": "assistant", "tool_calls": made}, "observation": seen}

    steps = [use(look="ok", book="Error"), use(look="ok"), use(book="Error"), use(book="ok")]
    result = measure([perstep.Episode(steps=steps, outcome=1), episode(0)])
    assert (result.errors_by_tool, result.calls_by_tool) == ({"book": 2}, {"book": 3, "look": 2})
    recovery = result.recovery
    assert (recovery.retries, recovery.retries_without_error) == (2, 1)
    assert (recovery.success, recovery.success_without_errors) == (1, 0)


def test_info_ece_bins_by_progress():
    log = [signals(1, sure=[0.2, 0.4, 0.9, None]), signals(0, sure=[0.6, 0.5])]
    fit = measure(log, confidence="sure", bins=2).calibration
    assert fit.info_ece == pytest.approx((abs(2 / 3 - 0.4) + abs(1 / 2 - 0.7)) / 2)
    assert (fit.monotonicity, fit.steps, fit.skipped) == (0, 5, 1)


def test_monotonicity_is_kendalls_tau_against_time():
    series = [np.random.default_rng(n).random(n).tolist() for n in (1, 2, 7, 30)]
    fit = measure([signals(1, sure=s) for s in series], confidence="sure").calibration
    taus = [kendalltau(range(len(s)), s).statistic for s in series[1:]]
    assert fit.monotonicity == pytest.approx(np.mean(taus))


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"confidence": "suer"}, "Did you mean 'sure'"),
        ({"solved": "passed"}, "unknown signal 'passed'"),
        ({"confidence": "sure"}, "from 0 to 1, and sure holds 80"),
        ({"metric": "sure"}, "needs 20 steps"),
        ({"truth": "sure"}, "set one of those too"),
    ],
)
def test_a_signal_that_cannot_serve_is_named(given, cause):
    with pytest.raises(InputError, match=cause):
        measure([signals(1, sure=[80, 90])], **given)


def test_no_text_is_kept():
    steps = ([{"action": str(i) * 20_000}] for i in range(1000))
    tracemalloc.start()
    result = measure(perstep.Episode(steps=s, outcome=1, task="t") for s in steps)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert result.episodes == 1000
    assert peak < 3e6  # of 58 MB of text
