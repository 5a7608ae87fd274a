import json
import random
from itertools import count

import numpy as np
import pytest

from perstep.audit.ranking import UPDATE, Estimate, ceiling, merged, rank
from perstep.audit.report import Audit

TASKS, STEPS = 400, 10
TASK = np.repeat(np.arange(TASKS), STEPS)


@pytest.fixture(scope="module")
def ranked():
    """A task's true gradient is (2, 0). Methods have known noise, bias, scale and cost."""
    rng = np.random.default_rng(0)
    true, gradient = rng.normal(size=len(TASK)), np.tile([2.0, 0.0], (TASKS, 1))
    noisy = Estimate(true + rng.normal(size=len(TASK)), gradient + rng.normal(size=(TASKS, 2)))
    methods = {
        "backwards": Estimate(-true, -gradient),
        "biased": Estimate(true, gradient + np.array([0, 1])),
        "costly": noisy._replace(cost=4),
        "noisy": noisy,
        "scaled": Estimate(9 * true, 9 * gradient),
    }
    return {m.name: m for m in rank(methods, Estimate(np.tile(true, (2, 1)), gradient), TASK)}


def test_the_figures_are_the_known_ones(ranked):
    assert list(ranked) == ["scaled", "noisy", "costly", "biased", "backwards"]
    assert [method.worse_than_best for method in ranked.values()] == [False, *[True] * 4]
    assert ranked["scaled"].error.value == pytest.approx(0, abs=1e-6)
    assert ranked["biased"].bias.value == pytest.approx(0.5)
    noisy = ranked["noisy"]
    assert noisy.correlation.interval[0] < 0.5**0.5 < noisy.correlation.interval[1]
    assert noisy.variance.interval[0] < 2 / 4 / UPDATE < noisy.variance.interval[1]
    assert noisy.bias.value < 0.05
    assert ranked["costly"].variance.value == pytest.approx(4 * noisy.variance.value)
    assert ranked["backwards"].error.value is None


def test_a_tie_goes_to_the_cheapest_and_then_to_the_best_correlated(ranked):
    def recommended(*tied):
        methods = [
            m.model_copy(update={"worse_than_best": n not in tied}) for n, m in ranked.items()
        ]
        return Audit.model_construct(methods=methods).recommended

    assert recommended("noisy") == recommended("costly", "noisy") == "noisy"
    assert recommended("noisy", "biased") == "biased"


def test_the_ceiling_is_the_correlation_of_the_truth_with_its_estimate():
    true, *errors = np.random.default_rng(0).normal(size=(3, 20_000))
    halves = true + 2 * np.array(errors)
    reached = np.corrcoef(true, halves.mean(0))[0, 1]
    assert ceiling(Estimate(halves, None)) == pytest.approx(reached, abs=0.02)


def test_copies_and_silent_methods_are_set_apart():
    a = np.array([1.0, -1, 0])
    given = {"a": a, "twice": 2 * a, "other": a[::-1], "silent": 0 * a}
    distinct, same = merged({name: Estimate(x, None) for name, x in given.items()})
    assert (list(distinct), same) == (["a", "other"], {"twice": "a"})


class Doors:
    """Three doors in a row. Each pays if it is the left one."""

    def reset(self, *, seed, options):
        self.state = 0
        return "Door 0.", {"state": 0, "choices": ["left", "right"]}

    def step(self, action):
        [(_, result)] = Doors.transitions(self, self.state, action)
        self.state += 1
        return result

    def transitions(self, state, action):
        info = {"state": state + 1}
        return [(1, (f"Door {state + 1}.", float(action == "left"), state == 2, False, info))]


class Async(Doors):
    async def reset(self, *, seed, options):
        return super().reset(seed=seed, options=options)

    async def transitions(self, state, action):
        return super().transitions(state, action)


class Mislisted(Doors):
    def transitions(self, state, action):
        return super().transitions(state, "left")


class Unfair(Doors):
    """It lists a chance of 1 in 10 for what always happens."""

    def transitions(self, state, action):
        [(_, (seen, paid, *rest))] = super().transitions(state, action)
        return [(0.1, (seen, paid, *rest)), (0.9, (seen, paid - 1, *rest))]


class Lottery(Doors):
    """It lists a prize so rare that no audit sees it."""

    def transitions(self, state, action):
        [(_, (seen, paid, *rest))] = super().transitions(state, action)
        return [(0.9999, (seen, paid, *rest)), (0.0001, (seen, paid + 100, *rest))]


class Chatty(Doors):
    def step(self, action):
        seen, *rest = super().step(action)
        return f"{seen} You went {action}.", *rest


class FreeText(Doors):
    def reset(self, *, seed, options):
        return super().reset(seed=seed, options=options)[0], {"state": 0}

    def step(self, action):
        return super().step("left" if len(action) % 2 else "right")


class Flaky(Doors):
    calls = count()

    def step(self, action):
        if random.Random(next(self.calls)).random() < 0.1:
            raise ConnectionError
        return super().step(action)


@pytest.fixture
def audit(cli, model_folder):
    line = f"audit --env {__file__}:Doors --model {model_folder} --tasks 8 --set history=0"
    return lambda more: cli(f"{line} --set directions=8 {more}")


@pytest.mark.parametrize("exact", [True, False])
def test_step_credit_beats_episode_credit_and_extra_rollouts_are_charged(audit, exact):
    methods = "--method grpo --method graph --method vineppo --set value_rollouts=2"
    status, out, _ = audit(f"{methods} --json --set exact={str(exact).lower()}")
    found = json.loads(out)
    by_name = {method["name"]: method for method in found["methods"]}
    assert (status, found["truth"]) == (0, "exact" if exact else "rollouts")
    assert by_name["graph"]["correlation"]["value"] > by_name["grpo"]["correlation"]["interval"][1]
    assert (by_name["grpo"]["cost"], by_name["vineppo"]["cost"]) == (1, 5)
    assert found["recommended"] != "vineppo"


def test_a_trees_branches_do_not_pass_for_bias(audit):
    """Each step's own reward is its whole effect, so comparing candidates is unbiased."""
    [method] = json.loads(audit("--method tl-grpo --json")[1])["methods"]
    assert (method["cost"], method["bias"]["value"] < 0.3) == (4, True)


@pytest.mark.parametrize(
    ("env", "more", "truth"),
    [
        ("Async", "", "exact"),
        ("Lottery", "", "exact"),
        ("Chatty", "", "rollouts"),
        ("FreeText", "--set max_tokens=2", "rollouts"),
        ("Flaky", "--set exact=false", "rollouts"),
    ],
)
def test_the_truth_is_exact_only_where_it_can_be(audit, env, more, truth):
    line = f"--env {__file__}:{env} --method graph --samples 4 --set truth_rollouts=2 --json {more}"
    status, out, _ = audit(line)
    assert (status, json.loads(out)["truth"]) == (0, truth)


def test_equally_good_methods_are_seldom_called_worse():
    rng, task, wronged = np.random.default_rng(0), np.arange(32), 0
    for _ in range(12):
        true, *noises = rng.normal(size=(17, 32, 8))
        methods = {str(i): Estimate(true[:, 0], 1 + noise) for i, noise in enumerate(noises)}
        truth = Estimate(np.tile(true[:, 0], (2, 1)), np.ones((32, 8)))
        wronged += any(method.worse_than_best for method in rank(methods, truth, task))
    assert wronged <= 1


def test_it_ends_with_a_plot_and_a_recommendation(audit, tmp_path):
    status, out, _ = audit("")
    assert status == 0
    assert "Use --method" in out.strip().split("\n\n")[-1]
    assert (tmp_path / "audit-1.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("--method ppo", "learns its credit in training"),
        ("--method dapo", "changes which episodes are played"),
        (f"--env {__file__}:Mislisted --method grpo", "which transitions does not list"),
        (f"--env {__file__}:Unfair --method grpo", "draws by other chances"),
        ("--set gama=0.9", "Did you mean 'gamma'"),
        ("--set temperature=0.000001", "too little to rank"),
        ("--plot a.txt", "name a file that ends in"),
        ("log.jsonl", "takes no LOG"),
    ],
)
def test_what_cannot_be_audited_is_refused(audit, more, said):
    status, _, err = audit(more)
    assert status == 2
    assert said in err
