"""Choices on vLLM, beside the same weights run here."""

import math
from collections import Counter

import pytest

from perstep.api.rollouts import policy_of
from perstep.core import threads
from perstep.core.settings import RunSettings

from samplers import Sampler

ASKED = [{"role": "user", "content": "It is cold. What now?"}]
CHOICES = ["heat", "heat more", "cool"]


def draws(model, count):
    policy = policy_of(RunSettings(model=model, temperature=0.7))
    for seed in range(count):
        with policy.conversation(seed) as act:
            yield threads.run(act(ASKED, [], CHOICES), patience=60)


def test_a_choice_has_the_ids_and_the_odds_that_it_has_locally(model_folder):
    local = {step.text: step.tokens for step in draws(str(model_folder), 30)}
    with Sampler(model_folder, "vllm") as server:
        served = list(draws(server.url, 60))
    assert local.keys() == {step.text for step in served} == set(CHOICES)
    for step in served:
        there, here = step.tokens, local[step.text]
        assert (there.context, there.action) == (here.context, here.action)
        assert there.allowed == here.allowed
        assert there.logprobs == pytest.approx(here.logprobs, abs=1e-4)
    for choice, count in Counter(step.text for step in served).items():
        assert count / 60 == pytest.approx(math.exp(sum(local[choice].logprobs)), abs=0.2)
