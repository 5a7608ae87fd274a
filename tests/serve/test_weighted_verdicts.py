"""A program whose verdict is a weighted sum of rewards."""

from functools import partial

import httpx
import pytest

import perstep
from perstep.evaluate.success import evaluate
from perstep.serve.agent import AgentEnv

import helpers


def played(weights, outcomes, **stated):
    left = list(outcomes)

    def run(task, url):
        request = {"messages": [{"role": "user", "content": "hi"}]}
        httpx.post(f"{url}/chat/completions", json=request, trust_env=False)
        parts = [{"source": f"r{w}", "score": 1, "meta": {"weight": w}} for w in weights]
        return {"outcome": left.pop(), "feedback": parts} | stated

    return helpers.play(partial(AgentEnv, run), tasks=len(left))


@pytest.mark.parametrize("weights", [[1, 0.5], [1]])
def test_the_return_leads_and_no_episode_is_left_out(weights, cli):
    episodes = played(weights, [0, 0.5, 1])
    held_out = evaluate(episodes)
    assert (held_out.measure, held_out.score, held_out.unscored) == ("return", 0.5, 0)
    perstep.write(episodes, "log.jsonl")
    status, out, _ = cli("eval log.jsonl")
    assert status == 0
    assert "0.5" in out
    assert "unscored" not in out
    assert "33" not in out  # the share that reached 1 is no success rate


def test_a_lone_reward_of_0_or_1_is_a_verdict():
    assert evaluate(played([1, 0], [0, 1])).success == 0.5


def test_a_stated_success_stands_beside_parts_that_are_only_logged():
    assert evaluate(played([0], [0.5, 1], success=True)).success == 1
