"""A search never spends more than its budget, by a count that is kept apart from its own."""

import asyncio
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import perstep
from perstep.core import threads
from perstep.core.episode import text_of
from perstep.core.protocols import ContextOverflowError
from perstep.engine import budget
from perstep.engine.budget import Budget, OutOfBudgetError
from perstep.models.base import Model
from perstep.models.concurrent import ask_each
from perstep.search.beam import beam, dvts
from perstep.search.greedy import greedy
from perstep.search.mcts import mcts
from perstep.search.sampling import best_of_n, step_best_of_n

from games import Coins, Echo, ForkedCoins
from searching import Writer, played, words
from servers import HANG, FakeServer, completion, quick  # noqa: F401


class Reader(Model):
    """A judge's model, which reads words and writes one."""

    def __init__(self):
        self.prompts = []

    async def generate(self, request):
        messages = request.messages
        async with budget.writing("reader", words(text_of(messages)), 3) as call:
            await asyncio.sleep(0)
            self.prompts.append(text_of(messages))
            call.wrote = words(said := str(len(text_of(messages)) % 3))
        return perstep.Step(action={"role": "assistant", "content": said})


def reads(episodes, chat):
    steps = [(e, n) for e in episodes for n in range(e.shared, len(e.steps))]

    async def ask(place):
        episode, n = place
        told = " ".join(step.text for step in episode.steps[: n + 1])
        return float((await chat.reply([{"role": "user", "content": f"Rate {told}"}]))["content"])

    scores = ask_each(ask, steps, "Reading")
    return [(e.steps[n], score) for (e, n), score in zip(steps, scores, strict=True)]


def tally(exchanges):
    """Count each word that was written, and each that was read after a prefix not met before."""
    known, tokens = set(), 0
    for read, wrote in exchanges:
        read, wrote = read.split(), wrote.split()
        tokens += sum(tuple(read[: n + 1]) not in known for n in range(len(read))) + len(wrote)
        known |= {tuple((read + wrote)[: n + 1]) for n in range(len(read + wrote))}
    return tokens


def ramble(prompt, rng):
    if prompt.choices:
        return rng.choice(prompt.choices)
    return "\n\n".join(" ".join(rng.choices("abc", k=2)) for _ in range(rng.randint(1, 3)))


async def asks_first(search):
    async def one(n):
        await search.ask([{"role": "user", "content": f"Think {n}"}], tokens=8)
        return await step_best_of_n(search, branches=2)

    return (await asyncio.gather(*map(one, range(3))))[0]


STRATEGIES = [best_of_n, step_best_of_n, beam, dvts, greedy, mcts, asks_first]
GAMES = [ForkedCoins, Coins, Echo, lambda: ForkedCoins(free=True)]


def spend(strategy, game, seed, **limits):
    writer, reader = Writer(ramble, max_tokens=8), Reader()
    result = played(
        strategy, game, writer, reads, chat=reader, seed=seed, side_effects=False, **limits
    )
    asked = [f"{text_of(prompt.messages)} {prompt.opening}" for prompt in writer.prompts]
    judged = tally((prompt, str(len(prompt) % 3)) for prompt in reader.prompts)
    tokens = tally(zip(asked, writer.said, strict=True)) + judged
    return result, {"tokens": tokens, "judge_tokens": judged, "calls": len(asked + reader.prompts)}


@settings(max_examples=80)
@given(
    st.sampled_from(STRATEGIES),
    st.sampled_from(GAMES),
    st.integers(0, 99),
    st.integers(1, 160),
    st.none() | st.integers(1, 40),
)
def test_no_search_exceeds_its_budget(strategy, game, seed, tokens, calls):
    result, counted = spend(strategy, game, seed, budget_tokens=tokens, budget_calls=calls)
    assert counted["tokens"] <= tokens
    assert counted["calls"] <= (calls or tokens)
    assert {key: result.one.meta["search"][key] for key in counted} == counted
    finished = [e for e in result.episodes if e.outcome is not None]
    assert result.one.status == ("done" if finished else "truncated")


@settings(max_examples=40)
@given(st.sampled_from(STRATEGIES), st.integers(0, 99), st.integers(1, 90))
def test_no_search_for_a_reply_exceeds_its_budget(strategy, seed, tokens):
    class Once(Echo):
        def step(self, action):
            return "", 1, True, False, {}

    result, counted = spend(strategy, lambda: Once(True), seed, budget_tokens=tokens, level="reply")
    assert counted["tokens"] == result.one.meta["search"]["tokens"] <= tokens


@pytest.mark.parametrize("strategy", [dvts, asks_first])
def test_what_a_tight_budget_buys_does_not_depend_on_timing(strategy):
    class Unsteady(ForkedCoins):
        async def step(self, action):
            await asyncio.sleep(random.SystemRandom().random() / 200)
            return super().step(action)

    def tree(game):
        episodes = spend(strategy, game, 3, budget_tokens=30)[0].episodes
        assert episodes[-1].meta["search"]["ran_out"]
        return [(e.id, e.parent, [(s.text, s.feedback) for s in e.steps]) for e in episodes]

    assert tree(Unsteady) == tree(Unsteady) == tree(ForkedCoins)


def test_a_search_with_nothing_finished_is_a_counted_failure():
    episode = spend(step_best_of_n, ForkedCoins, 0, budget_calls=9)[0].one
    assert (episode.status, episode.success, episode.outcome) == ("truncated", False, None)
    assert episode.reason.startswith("nothing was finished when budget_calls ran out")


def test_a_spent_budget_leaves_the_best_that_was_finished():
    def lefts(episodes):
        return [(e, sum(step.text == "left" for step in e.steps)) for e in episodes]

    result = played(best_of_n, ForkedCoins, Writer(), lefts, budget_calls=20)
    assert Counter(e.status for e in result.episodes) == {"done": 6, "open": 1}
    most = max(score for e, score in lefts(result.episodes) if e.status == "done")
    assert result.one.meta["search"]["score"] == lefts([result.one])[0][1] == most


def test_a_task_that_does_not_fit_the_context_ends_the_search():
    def full(*_):
        raise ContextOverflowError("too long")

    episode = played(best_of_n, ForkedCoins, Writer(full), lambda log: [], budget_seconds=1e6).one
    assert (episode.reason, episode.meta["search"]["calls"]) == ("context overflow: too long", 1)


def test_a_call_waits_for_room_that_others_may_give_back():
    async def call(wrote):
        async with budget.writing("m", [], 6) as own:
            await asyncio.sleep(0)
            own.wrote = [0] * wrote

    async def four():
        with limit.charged():
            return await asyncio.gather(*map(call, [2, 2, 1, 1]), return_exceptions=True)

    limit = Budget(tokens=10)
    assert list(map(type, threads.run(four(), 60))) == [type(None)] * 3 + [OutOfBudgetError]
    assert (limit.tokens, limit.calls) == (5, 3)


def test_no_call_starts_once_the_time_is_up(monkeypatch):
    writer = Writer()
    monkeypatch.setattr(budget, "monotonic", lambda: len(writer.prompts))
    result = played(best_of_n, ForkedCoins, writer, lambda log: [], budget_seconds=7)
    assert (len(writer.prompts), result.one.status) == (7, "done")


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("tokens", [3000, 5000, 9000])
def test_a_servers_policy_and_judge_keep_to_what_it_bills(tokens):
    billed = []

    def answer(body):
        billed.append(usage := (len(str(body["messages"])) // 2, 2))
        return completion("Yes" if body.get("logprobs") else "left", usage)

    with FakeServer(answer) as server:
        log = perstep.run(
            env=ForkedCoins, model=server.url, search="best-of-n", tasks=1, budget_tokens=tokens
        )
    spent = log[-1].meta["search"]
    assert 0 < spent["judge_tokens"] < spent["tokens"] == sum(map(sum, billed)) <= tokens
    assert (spent["calls"], spent["ran_out"]) == (len(billed), 1)


@pytest.mark.usefixtures("quick")
def test_a_server_that_never_answers_is_left_when_the_time_is_up():
    with FakeServer(HANG) as server:
        steered = perstep.steer("best-of-n", model=server.url, budget_seconds=0.2)
        with pytest.raises(perstep.RefusedError, match="budget_seconds ran out"):
            steered("Go.")
