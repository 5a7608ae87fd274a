"""Small builders that many tests share."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest

import perstep
from perstep.core.settings import RunSettings
from perstep.rollout.groups import Rollouts
from perstep.rollout.tasks import Tasks

ROOT = Path(__file__).parent.parent


def episode(outcome, states="s", rewards=None, group="g", **keys):
    """An episode with a step for each state."""
    rewards = rewards or [0] * len(states)
    steps = [{"state": s, "reward": r} for s, r in zip(states, rewards, strict=True)]
    return perstep.Episode(steps=steps, outcome=outcome, group=group, **keys)


def advantages(episodes, method, **settings):
    credited = perstep.assign_credit(episodes, method, **settings)
    return [[step.advantage for step in episode.steps] for episode in credited]


def near(rows, tolerance=1e-9):
    return [pytest.approx(row, abs=tolerance) for row in rows]


def vectors(name):
    """The cases of a file of reference numbers, made by the method's authors' own code."""
    return json.loads((ROOT / "tests" / "vectors" / f"{name}.json").read_text())["cases"]


class Repeater:
    """A policy that always says the same, and keeps what it was shown."""

    def __init__(self, action="go"):
        self.action = (
            {"role": "assistant", "content": action} if isinstance(action, str) else action
        )
        self.prompts = []

    @contextmanager
    def conversation(self, seed, past=()):
        async def act(messages, tools, choices):
            self.prompts.append((messages, tools, choices))
            return perstep.Step(action=self.action)

        yield act


def play(env, policy=None, tasks=1, samples=1, **settings):
    rollouts = Rollouts(policy or Repeater(), env, "test", RunSettings(**settings))
    return rollouts.collect(Tasks(0).held_out(tasks), samples, "test")


def scripted(first, *answers):
    """An environment that returns these in turn. One that is an exception is raised."""

    class Scripted:
        def reset(self, *, seed, options):
            self.answers = iter(answers)
            return first

        def step(self, action):
            if isinstance(answer := next(self.answers), BaseException):
                raise answer
            return answer

    return Scripted


def shared(path):
    """A file or folder of public data, such as "logs/swe-agent"."""
    found = ROOT.parent / "shared" / "data" / path
    if not found.exists():
        pytest.skip("the public data is not beside the repository")
    return found
