import asyncio
import math
import random
import threading
import time
from contextlib import contextmanager
from fractions import Fraction

import numpy as np
import pytest

import perstep
from perstep import InputError
from perstep.rollout.statistics import counts
from perstep.transforms.filters import mask_truncated

from helpers import Repeater, advantages, play, scripted

START = ("o0", {"system": "rules"})


def turn(number, reward=0, ended=False, **info):
    return f"o{number}", reward, ended, False, info


def test_without_an_outcome_the_last_reward_moves_there():
    [episode] = play(scripted(START, turn(1, 0.25), turn(2, 1, True)))
    assert ([step.reward for step in episode.steps], episode.outcome) == ([0.25, 0], 1)


@pytest.mark.parametrize(
    ("rewards", "info", "success"),
    [
        ([0, 1], {}, True),
        ([0, 0], {}, False),
        ([0, -1], {}, False),
        ([0.25, 0.25], {}, None),
        ([1, 1], {}, None),
        ([0, 0.5], {}, None),
        ([-0.1, 10], {}, True),
        ([0.25, 0.25], {"success": True}, True),
        ([0.25, 0.25], {"outcome": 0.5}, False),
        ([0.25, 0.25], {"remarks": [{"outcome": 2}]}, True),
    ],
)
def test_rewards_alone_define_success_only_as_one_final_verdict(rewards, info, success, tmp_path):
    [episode] = play(scripted(START, turn(1, rewards[0]), turn(2, rewards[1], True, **info)))
    perstep.write([episode], tmp_path / "log.jsonl")
    [stored] = perstep.read(tmp_path / "log.jsonl")
    assert (episode.success, stored) == (success, episode)


@pytest.mark.parametrize(("cut_at", "status"), [(0, "done"), (1, "truncated")])
def test_an_episode_that_ends_on_a_cut_reply_is_truncated_and_keeps_its_score(cut_at, status):
    class Rambler:
        @contextmanager
        def conversation(self, seed, past=()):
            cuts = iter([cut_at == 0, cut_at == 1])

            async def act(messages, tools, choices):
                tokens = {"context": [0], "action": [1], "cut": next(cuts)}
                return perstep.Step(action="go", tokens=tokens)

            yield act

    [episode] = play(scripted(START, turn(1), turn(2, 1, True)), Rambler())
    assert (episode.status, episode.outcome, episode.success) == (status, 1, True)
    assert ("max_tokens" in (episode.reason or "")) == (status == "truncated")
    assert mask_truncated([episode])[0].steps[0].train == (status == "done")


def test_info_reaches_the_record():
    info = {"outcome": 0.5, "success": True, "feedback": "close", "mine": np.int64(3)}
    env = scripted(
        ("o0", {"state": {2, 1}, "reference": "gold"}), turn(1, np.float32(2), np.True_, **info)
    )
    [episode] = play(env, policy := Repeater())
    [step] = episode.steps
    assert (episode.outcome, episode.success, episode.reference) == (0.5, True, "gold")
    assert (step.state, step.reward, step.meta) == ("[1, 2]", 2, {"mine": 3})
    assert [(f.source, f.text) for f in step.feedback] == [("env", "close")]
    assert "gold" not in str(policy.prompts)


@pytest.mark.parametrize("last", [("o1", 0.5, False, True, {}), turn(1, 0.5)])
def test_an_episode_ended_by_a_limit_is_scored(last):
    [episode] = play(scripted(START, last), max_steps=1)
    assert (episode.status, episode.outcome) == ("truncated", 0.5)


@pytest.mark.parametrize("reward", [None, math.nan])
def test_a_missing_last_reward_is_an_unknown_outcome(reward):
    [episode] = play(scripted(START, turn(1, reward, True)))
    assert (episode.status, episode.outcome, episode.success) == ("done", None, None)


@pytest.mark.parametrize(
    ("history", "seen"),
    [
        ("full", "rules o0 go o1 go o2"),
        (2, "rules o0 go o1 go o2"),
        (1, "rules o1 go o2"),
        (0, "rules o2"),
    ],
)
def test_history(history, seen):
    [episode] = play(
        scripted(START, turn(1), turn(2), turn(3, 1, True)), policy := Repeater(), history=history
    )
    messages = policy.prompts[-1][0]
    assert " ".join(message["content"] for message in messages) == seen
    assert episode.steps[-1].context == (None if "o0" in seen else messages)


def test_choices_hold_until_they_are_replaced():
    env = scripted(("o0", {"choices": range(2)}), turn(1), turn(2, choices=None), turn(3, 1, True))
    play(env, policy := Repeater())
    assert [choices for *_, choices in policy.prompts] == [["0", "1"], ["0", "1"], None]


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        (["o0"], "reset must return (observation, info)"),
        ([(None, {})], "reset returned no observation"),
        ([(7, {})], "expected text or chat messages, got 7"),
        ([("o0", {"choices": "ab"})], "info.choices: input should be a valid list"),
        ([("o0", {"choices": []})], "choices'] is empty"),
        ([START, ("o1", 0, True, {})], "step must return (observation, reward, terminated,"),
        ([START, turn(1, "good")], "reward: input should be a valid number"),
        ([START, turn(1, math.inf)], "infinite reward"),
        ([START, turn(1, math.nan), turn(2, 1, True)], "reward of NaN"),
        ([START, KeyError("door")], "step raised KeyError: 'door' (helpers.py, line"),
        ([START, TimeoutError("theirs")], "step raised TimeoutError: theirs"),
        ([START, asyncio.CancelledError()], "step raised CancelledError"),
        ([({"role": "user", "tool_calls": "x"}, {})], "tool_calls must be a list"),
        ([START, SystemExit(3)], "step raised SystemExit"),
        ([START], "step raised StopIteration"),
    ],
)
def test_a_broken_environment_fails_the_episode_with_its_cause(answers, cause):
    [episode] = play(scripted(*answers))
    assert (episode.status, episode.outcome) == ("failed", None)
    assert cause in episode.reason


def test_an_infrastructure_failure_is_not_a_wrong_answer():
    good = scripted(START, turn(1), turn(2, 1, True))
    envs = iter([good, good, good, scripted(START, turn(1), ConnectionError("reset by peer"))])
    episodes = play(lambda: next(envs)(), samples=4, concurrency=1)
    assert advantages(episodes, "grpo") == [[0, 0]] * 3 + [[None, None]]
    assert counts(episodes)["failed"] == 1
    assert episodes[3].steps[0].observation == [{"role": "user", "content": "o1"}]


def test_a_hung_step_is_stopped_and_the_others_finish():
    stopped = threading.Event()

    class Spins:
        def reset(self, *, seed, options):
            self.seed = seed
            return START

        def step(self, action):
            try:
                while self.seed == 0:
                    time.sleep(0.01)
            except BaseException:
                stopped.set()
                raise
            return turn(1, 1, True)

    hung, *others = play(Spins, tasks=4, concurrency=2, step_timeout=1)
    assert "step hung for over 1 s" in hung.reason
    assert [episode.outcome for episode in others] == [1, 1, 1]
    assert stopped.wait(10)


def test_async_environments_run_side_by_side_up_to_the_concurrency():
    class Waits:
        now = most = closed = 0

        async def reset(self, *, seed, options):
            self.seed = seed
            return START

        async def step(self, action):
            Waits.now += 1
            Waits.most = max(Waits.most, Waits.now)
            await asyncio.sleep(999 if self.seed == 8 else 0.2)
            Waits.now -= 1
            return turn(1, 1, True)

        async def close(self):
            Waits.closed += 1

    episodes = play(Waits, tasks=9, concurrency=3, step_timeout=1)
    assert [episode.status for episode in episodes] == ["done"] * 8 + ["failed"]
    assert (Waits.most, Waits.closed) == (3, 9)


def test_it_works_inside_a_running_event_loop():
    async def notebook():
        return play(scripted(START, turn(1, 1, True)))

    assert asyncio.run(notebook())[0].success


def test_an_environment_that_ignores_its_seed_is_warned_of(caplog):
    play(lambda: scripted((str(random.random()), {}), turn(1, 1, True))(), samples=2)
    assert "began differently" in caplog.text


def test_a_users_lock_works_in_every_batch():
    turnstile = asyncio.Semaphore(1)

    class Queues(scripted(START)):
        async def step(self, action):
            async with turnstile:
                await asyncio.sleep(0.01)
            return turn(1, 1, True)

    assert all(episode.success for _ in range(2) for episode in play(Queues, samples=4))


def test_an_async_method_that_blocks_stops_the_run_with_a_message():
    release = threading.Event()

    class Blocks(scripted(START)):
        async def step(self, action):
            release.wait(30)

    with pytest.raises(InputError, match="hung without awaiting"):
        play(Blocks, step_timeout=0.5)
    assert play(scripted(START, turn(1, 1, True)))[0].success
    release.set()


def test_whatever_an_environment_returns_can_be_written_and_read(tmp_path):
    odd = {"state": {frozenset([1]): 2}, "reference": object(), "file": "a\udcff", "raw": b"\xff"}
    episodes = play(scripted(("a\udcff", odd), turn(1, Fraction(1, 2), True)))
    episodes += play(scripted(START, ValueError("a\udcff")))
    perstep.write(episodes, tmp_path / "log.jsonl")
    assert perstep.read(tmp_path / "log.jsonl") == episodes
    assert episodes[0].outcome == 0.5
