import copy
import random
from contextlib import nullcontext
from functools import partial
from itertools import count

import pytest

import perstep
from perstep import InputError
from perstep.core.settings import RunSettings
from perstep.engine.core import Engine
from perstep.envs.frozen_lake import FrozenLake
from perstep.models.local import LocalModel
from perstep.rollout.branches import Branch
from perstep.rollout.tasks import Task

from games import Coins, Echo, ForkedCoins
from helpers import Repeater
from players import rollouts_in, roots

SLIPPERY = partial(FrozenLake, size=8, holes=0, slippery=True)


def tree(env, snapshots, **settings):
    """Roots, a branch from every state of each, and a branch from every state of those."""
    rollouts = rollouts_in(env, **settings)
    with rollouts.snapshots() if snapshots else nullcontext():
        levels = [roots(rollouts, 2, 2)]
        for label in "ab":
            points = [Branch(e, n) for e in levels[-1] for n in range(len(e.steps))]
            levels.append(rollouts.branch(points, label))
    return [episode for level in levels for episode in level]


@pytest.mark.parametrize(("env", "snapshots"), [(Coins, False), (ForkedCoins, True)])
def test_a_branch_is_the_episode_that_its_actions_would_have_played(env, snapshots):
    episodes = tree(env, snapshots)
    by_id = {episode.id: episode for episode in episodes}
    assert len(by_id) == 4 + 12 + 36
    for episode in episodes:
        game = Coins()
        game.reset(seed=episode.seed, options={})
        answers = [game.step(step.text) for step in episode.steps]
        assert [step.reward for step in episode.steps] == [answer[1] for answer in answers]
        assert (episode.status, episode.outcome) == ("done", answers[-1][4]["outcome"])
        if episode.parent:
            parent = by_id[episode.parent.episode]
            assert episode.steps[: episode.shared] == parent.steps[: episode.shared]
            assert (episode.group, episode.messages) == (parent.group, parent.messages)
    assert len({(e.group, *(step.text for step in e.steps)) for e in episodes}) > 10


def test_forks_and_replays_give_the_same_tree_at_any_concurrency_even_with_chance():
    forked = tree(SLIPPERY, True, max_steps=3)
    assert forked == tree(SLIPPERY, False, max_steps=3, concurrency=3)
    assert forked != tree(SLIPPERY, True, max_steps=3, seed=1)
    assert {len(episode.steps) for episode in forked} == {3}


def test_chance_differs_within_a_group_and_after_a_branch_but_the_map_does_not():
    rollouts = rollouts_in(SLIPPERY, Repeater("left"), max_steps=6)
    group = roots(rollouts, samples=8)
    branches = rollouts.branch([Branch(group[3], 1)] * 8, "b")
    for episodes in (group, branches):
        assert len({tuple(step.state for step in e.steps) for e in episodes}) > 4
        assert all(episode.reference == group[0].reference for episode in episodes)


def test_a_saved_tree_can_be_branched_from_by_another_run(tmp_path):
    perstep.write(tree(SLIPPERY, True, max_steps=3), tmp_path / "log.jsonl")
    points = [Branch(episode, 2) for episode in perstep.read(tmp_path / "log.jsonl")]
    assert not any(e.status == "failed" for e in rollouts_in(SLIPPERY).branch(points, "c"))


@pytest.mark.parametrize("env", [Coins, ForkedCoins])
def test_a_paused_branch_is_open_and_can_be_played_on(env):
    rollouts = rollouts_in(env)
    with rollouts.snapshots():
        [episode] = roots(rollouts)
        seen = []
        for shared in range(3):
            [episode] = rollouts.branch([Branch(episode, shared, steps=1)], f"t{shared}")
            seen.append((len(episode.steps), episode.status, episode.outcome is None))
    assert seen == [(1, "open", True), (2, "open", True), (3, "done", False)]
    assert (rollouts.spent["episodes"], rollouts.spent["steps"]) == (4, 6)


@pytest.mark.parametrize("shared", [-1, 3])
def test_there_is_no_branch_from_beyond_an_episode(shared):
    rollouts = rollouts_in(Coins)
    with pytest.raises(InputError, match=f"after {shared} steps: it has 3, and is done"):
        rollouts.branch([Branch(roots(rollouts)[0], shared)], "b")


def test_a_replay_gets_the_row_of_the_task_file():
    rollouts = rollouts_in(Echo)
    [root] = rollouts.collect([Task("t", 1, {"row": 7})], 1, "u1")
    assert rollouts.branch([Branch(root, 1)], "b")[0].meta["given"] == {"row": 7}


def drifting(part):
    ticks = count()

    class Drifting:
        def reset(self, *, seed, options):
            self.drift = {part: next(ticks)}.get
            return f"o{self.drift('opening', 0)}", {"choices": ["a"]}

        def step(self, action):
            seen, info = f"o{self.drift('observation', 0)}", {"state": self.drift("state", 0)}
            return seen, self.drift("reward", 0), bool(self.drift("ended", 0)), False, info

    return Drifting


@pytest.mark.parametrize("part", ["opening", "observation", "state", "reward", "ended"])
def test_a_replay_that_diverges_is_an_error(part):
    rollouts = rollouts_in(drifting(part), max_steps=2)
    [root] = roots(rollouts)
    with pytest.raises(InputError, match=f"a replay diverged: (the|it) {part}"):
        rollouts.branch([Branch(root, 0), Branch(root, 1)], "b")


def test_snapshots_are_taken_only_on_request_and_are_all_closed():
    alive = set()

    class Unrepeatable(Coins):
        def reset(self, *, seed, options):
            alive.add(self)
            return super().reset(seed=random.random(), options=options)

        def fork(self):
            alive.add(twin := copy.copy(self))
            return twin

        def close(self):
            alive.remove(self)

    rollouts = rollouts_in(Unrepeatable)
    roots(rollouts)
    assert not alive
    with rollouts.snapshots():
        points = [Branch(root, 1) for root in roots(rollouts, 5)]
        rollouts.branch(points, "a", keep=False)
        assert len(alive) == 5 * 3
        rollouts.branch(points, "b")
        assert len(alive) == 5 * 4
    assert not alive


def test_an_environment_that_breaks_in_a_replay_fails_that_branch_alone():
    made = count()

    def make():
        return 1 / 0 if next(made) == 2 else Coins()

    rollouts = rollouts_in(make)
    branches = rollouts.branch([Branch(roots(rollouts)[0], 2)] * 3, "b")
    assert sorted(episode.status for episode in branches) == ["done", "done", "failed"]


def test_a_fork_that_is_no_copy_is_named():
    class Same(Coins):
        def fork(self):
            return self

    rollouts = rollouts_in(Same)
    with rollouts.snapshots():
        assert "fork must return a new environment" in roots(rollouts)[0].reason


@pytest.mark.parametrize("history", ["full", 0, 1])
def test_a_branch_goes_on_from_the_ids_that_were_sampled(model_folder, history):
    """Random tokens seldom survive being decoded and encoded, so any slip shows in the context."""
    settings = RunSettings(model=str(model_folder), max_tokens=6)
    policy = LocalModel(engine := Engine.load(settings), settings)
    episodes = tree(partial(Coins, free=True), False, policy=policy, history=history)
    by_id = {episode.id: episode for episode in episodes}
    for branch in filter(lambda episode: episode.parent, episodes):
        old, new = (e.steps[branch.shared] for e in (by_id[branch.parent.episode], branch))
        assert (new.tokens.context, new.context) == (old.tokens.context, old.context)
        assert new.tokens.action != old.tokens.action
    actions = [step.tokens.action for episode in episodes for step in episode.steps]
    assert any(engine.tokenizer.encode(engine.tokenizer.decode(a)) != a for a in actions)
