import json
from collections import Counter
from contextlib import contextmanager
from functools import partial

import pytest

import perstep
from perstep.core.episode import Tokens
from perstep.core.grouping import groups
from perstep.core.settings import RunSettings
from perstep.engine.core import Engine
from perstep.methods.dapo import dynamic_sampling
from perstep.methods.dense_grpo import calibrated_noise
from perstep.methods.stepcoder import head_start
from perstep.methods.t2po import uncertainty_resampling
from perstep.models.local import LocalModel
from perstep.rollout.branches import Branch
from perstep.rollout.curricula import frontier
from perstep.rollout.plan import Plan
from perstep.rollout.tasks import Row, Tasks

from games import Coins
from helpers import Repeater
from players import rollouts_in


class Mixed:
    """Only every fourth seed gives a task in which the action matters."""

    def reset(self, *, seed, options):
        self.matters = seed % 4 == 0
        return "go", {"choices": ["a", "b"]}

    def step(self, action):
        return "end", float(self.matters and action == "a"), True, False, {}


def plan(rollouts, *stages, update=1, tasks=4, supply=None, **rest):
    supply = supply or Tasks(0)
    return Plan(update, supply.training(update, tasks), rollouts, supply, stages, **rest)


def mixed(episodes):
    return sum(len({e.outcome for e in group}) > 1 for group in groups(episodes))


def test_dynamic_sampling_plays_until_the_batch_is_full():
    planned = plan(rollouts_in(Mixed, samples=6), partial(dynamic_sampling, max_rounds=50))
    kept = planned.play()
    assert (len(kept), mixed(kept)) == (24, 4)
    assert mixed(planned.played[:-24]) < 4
    assert planned.metrics == {"groups_dropped": len(planned.played) / 6 - 4, "groups_flat": 0}
    assert len({e.id for e in planned.played}) == len(planned.played)
    assert len({e.seed for e in planned.played}) == len(planned.played) / 6
    assert min(e.seed for e in planned.played) >= 2**30  # none is held out


def test_dynamic_sampling_gives_up_and_counts_it():
    planned = plan(rollouts_in(Mixed, Repeater("b")), dynamic_sampling)
    assert len(planned.play()) == 16
    assert planned.metrics == {"groups_dropped": 12, "groups_flat": 4}


def test_extra_rounds_take_rows_for_training_only():
    supply = Tasks(0, [Row("a", 1), Row("b", 2)], [Row("held", 3)])
    assert Counter(task.data for task in supply.extra(1, 1, 6)) == {1: 3, 2: 3}


def test_a_turn_is_redrawn_while_its_uncertainty_barely_moves():
    class Listed:
        @contextmanager
        def conversation(self, seed, past=()):
            surprises = iter([1.0, 1.1, 0.9, 1.2, 1.25, 1.2])

            async def act(*_):
                tokens = Tokens(context=[], action=[0], logprobs=[-next(surprises)])
                return perstep.Step(action={"role": "assistant", "content": "left"}, tokens=tokens)

            yield act

    planned = plan(rollouts_in(Coins, Listed(), samples=1), uncertainty_resampling, tasks=1)
    [episode] = planned.play()
    assert [step.tokens.logprobs for step in episode.steps] == [[-1.0], [-1.2], [-1.2]]
    assert planned.metrics == {"redrawn": 3}


def test_a_discarded_draw_leaves_no_trace_in_the_context(model_folder):
    settings = RunSettings(model=str(model_folder), max_tokens=5)
    rollouts = rollouts_in(partial(Coins, free=True), LocalModel(Engine.load(settings), settings))
    planned = plan(rollouts, partial(uncertainty_resampling, min_change=99), tasks=1)
    episodes = planned.play()
    assert planned.metrics == {"redrawn": 4 * 2 * 2}
    for turn in (1, 2):
        undisturbed = rollouts.branch([Branch(e, turn) for e in episodes], "b")
        for episode, other in zip(episodes, undisturbed, strict=True):
            assert episode.steps[turn].tokens.context == other.steps[turn].tokens.context


def test_the_frontier_fills_its_share_with_tasks_that_teach():
    rollouts, memory, taught = rollouts_in(Mixed, samples=8), {}, []
    for update in range(1, 7):
        stage = partial(frontier, remember=5)
        planned = plan(rollouts, stage, update=update, tasks=8, memory=memory)
        taught.append(mixed(episodes := planned.play()))
        memory = json.loads(json.dumps(memory))
    assert (taught[0], taught[-1], planned.metrics) == (2, 5, {"revisited": 4})
    assert len({episode.seed for episode in episodes}) == 8
    assert len(memory["frontier"]) == 5


def test_stages_nest():
    stages = partial(dynamic_sampling, max_rounds=50), frontier
    planned = plan(rollouts_in(Mixed, samples=8), *stages)
    assert mixed(planned.play()) == 4
    assert planned.metrics["revisited"] > 0


class Spelling:
    def reset(self, *, seed, options):
        self.said = ""
        return "spell", {}

    def step(self, action):
        self.said += action
        return "ok", float(self.said == "baaa"), len(self.said) == 4, False, {}


def test_a_head_start_shrinks_while_the_task_is_solved():
    supply, memory, seen = Tasks(0, [Row("t", {"solution": list("baaa")})]), {}, []
    rollouts = rollouts_in(Spelling, Repeater("a"), samples=2)
    for update in range(1, 6):
        planned = plan(rollouts, head_start, update=update, tasks=1, supply=supply, memory=memory)
        episode, _ = planned.play()
        seen.append(([step.train for step in episode.steps].count(False), episode.success))
    assert seen == [(3, True), (2, True), (1, True), (0, False), (0, False)]
    assert rollouts.spent["steps"] == 2 * (1 + 2 + 3 + 4 + 4)
    with pytest.raises(perstep.InputError, match="has no solution"):
        plan(rollouts, head_start).play()


def test_the_least_noise_is_not_added_up_over_an_updates_rounds():
    class Denoiser(Repeater):
        def with_noise(self, scales):
            return self

    planned = plan(rollouts_in(Mixed, Denoiser("a")), calibrated_noise)
    planned.play()
    planned.again().play()
    assert planned.metrics == {"least_noise": 1.0}
