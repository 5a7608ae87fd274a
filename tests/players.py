"""Policies and rollouts that need no model."""

import math
import random
from contextlib import contextmanager

import perstep
from perstep.core.episode import Tokens
from perstep.core.settings import TrainSettings
from perstep.rollout.groups import Rollouts
from perstep.rollout.tasks import Tasks


class Uniform:
    """Picks any of the choices."""

    @contextmanager
    def conversation(self, seed, past=()):
        rng = random.Random(seed)

        async def act(messages, tools, choices):
            tokens = Tokens(context=[0], action=[1], logprobs=[-math.log(len(choices))])
            action = {"role": "assistant", "content": rng.choice(choices)}
            return perstep.Step(action=action, tokens=tokens)

        yield act


def rollouts_in(env, policy=None, **settings):
    return Rollouts(policy or Uniform(), env, "test", TrainSettings(**settings), "p/")


def roots(rollouts, tasks=1, samples=1):
    return rollouts.collect(Tasks(0).held_out(tasks), samples, "u1")
