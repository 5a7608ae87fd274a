"""An update within one conversation: where it leads, and that nobody else ever sees it."""

import asyncio
import math

import pytest
import torch

import perstep
from perstep.core import threads
from perstep.core.episode import Tokens, text_of
from perstep.core.settings import PolicySettings
from perstep.engine.output_update import UpdatedNetwork, updated_matrix
from perstep.engine.packing import ScoreRequest
from perstep.engine.scoring import Scorer
from perstep.methods.rosa import Adapting
from perstep.models.local import LocalModel

import tiny
from helpers import Repeater

CONTEXT = [5, 6, 7, 8]


def model_of(path):
    kind, changes = tiny.FLAT["llama4-chunked"] if path == "flat" else ("llama", {})
    return tiny.model(kind, **changes)


def stock_with(update, path="tree"):
    """A stock model whose output matrix W really is W (1 + U)."""
    stock = model_of(path)
    head = stock.lm_head.weight.detach()
    stock.lm_head.weight = torch.nn.Parameter(head + head @ update)
    return stock


async def by_word(episode):
    return [{"bad": -1.0, "good": 1.0}.get(text_of(episode.steps[-1].observation))]


def adapting(engine, judge=by_word):
    return Adapting(LocalModel(engine, PolicySettings(max_tokens=5)), judge, beta=0.5)


async def talk(policy, seed, *answers):
    messages, steps = [], []
    with policy.conversation(seed) as act:
        for said in ("go", *answers):
            messages.append({"role": "user", "content": said})
            steps.append(await act(messages, [], None))
            messages.append(steps[-1].action)
    return steps


def together(*talks):
    async def every():
        return await asyncio.gather(*talks)

    return threads.run(every(), patience=600)


def ids(steps):
    return [step.tokens.action for step in steps]


def request_of(tokens):
    return ScoreRequest.of(*tokens.keyed(), tokens.allowed, 1.0)


def assert_drawn_from(stock, step):
    expected = tiny.stock_logprobs(stock, step.tokens.context, step.tokens.action)
    assert step.tokens.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("path", ["tree", "flat"])
@pytest.mark.parametrize("shift", [-1.0, 0.5])
@pytest.mark.parametrize("reply", [{"action": [9, 10, 11]}, {"action": [9], "allowed": [[9, 12]]}])
def test_one_step_takes_the_reply_to_the_target(path, shift, reply):
    network, tokens = tiny.engine(model_of(path)).network, Tokens(context=CONTEXT, **reply)
    update = updated_matrix(network, None, request_of(tokens), shift)
    before, after = (
        tiny.stock_logprobs(stock, CONTEXT, tokens.action, tokens.allowed).sum().exp().item()
        for stock in (model_of(path), stock_with(update, path))
    )
    target = before * math.exp(shift) / (1 - before + before * math.exp(shift))
    assert after == pytest.approx(target, rel=0.03)  # the step is of first order
    asked = ScoreRequest(tuple(CONTEXT), tuple(tokens.action), tokens.allowed and ((9, 12),))
    seen = Scorer(UpdatedNetwork(network, update), 64).logprobs([asked]).sum().exp().item()
    assert seen == pytest.approx(after, rel=1e-4)


def test_a_reply_that_had_no_alternative_moves_nothing():
    forced = Tokens(context=CONTEXT, action=[9], allowed=[[9]])
    assert updated_matrix(tiny.engine().network, None, request_of(forced), -1.0) is None


@pytest.mark.parametrize("path", ["tree", "flat"])
def test_each_reply_is_drawn_under_all_the_updates_before_it_and_no_stale_cache(path):
    engine = tiny.engine(model_of(path))
    [steps] = together(talk(adapting(engine), 0, "bad", "so so", "good"))
    first = updated_matrix(engine.network, None, request_of(steps[0].tokens), -2.0)
    both = updated_matrix(engine.network, first, request_of(steps[2].tokens), 2.0)
    assert [step.meta["updates"] for step in steps] == [0, 1, 1, 2]
    for step, update in zip(steps, [0 * first, first, first, both], strict=True):
        assert_drawn_from(stock_with(update, path), step)
    with pytest.raises(AssertionError):
        assert_drawn_from(model_of(path), steps[1])


@pytest.mark.parametrize("path", ["tree", "flat"])
def test_conversations_at_one_time_never_see_each_others_update(path):
    engine, scripts = tiny.engine(model_of(path)), [["bad"] * 2, ["good"] * 2, ["so so"] * 2]
    policy = adapting(engine)
    alone = [together(talk(policy, 0, *answers))[0] for answers in scripts]
    mixed = together(*(talk(policy, 0, *answers) for answers in scripts))
    for one, other in zip(alone, mixed, strict=True):
        assert ids(one) == ids(other)
        assert one[-1].tokens.logprobs == pytest.approx(other[-1].tokens.logprobs, abs=1e-4)
    for step in mixed[-1]:
        assert_drawn_from(model_of(path), step)


@pytest.mark.parametrize("path", ["tree", "flat"])
def test_nothing_is_left_behind_even_by_an_exception_under_the_update(path, monkeypatch):
    engine = tiny.engine(model_of(path))
    weights = {name: w.clone() for name, w in engine.network.model.state_dict().items()}
    [plain] = together(talk(policy := adapting(engine), 0))
    together(talk(policy, 0, "bad", "bad"))
    with monkeypatch.context() as patch:
        patch.setattr(UpdatedNetwork, "_shifted", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            together(talk(policy, 0, "bad"))
    now = engine.network.model.state_dict()
    assert all(torch.equal(now[name], weight) for name, weight in weights.items())
    assert all(weight.grad is None for weight in engine.network.model.parameters())
    [again] = together(talk(policy, 0, "so so"))
    assert ids(again[:1]) == ids(plain)
    assert_drawn_from(model_of(path), again[1])


def test_it_needs_a_local_model():
    with pytest.raises(perstep.InputError, match="needs a local --model"):
        Adapting(Repeater(), by_word)


class Stubborn:
    """Refuses every call, four times over."""

    def reset(self, *, seed, options):
        self.left = 4
        return "Call it.", {"choices": ["left", "right"]}

    def step(self, action):
        self.left -= 1
        return "That is wrong.", 0, not self.left, False, {}


def test_under_run_a_refused_reply_is_not_given_again(model_folder):
    given = {"env": Stubborn, "model": model_folder, "tasks": 4, "dtype": "float32"}
    for episode in perstep.run(search="rosa", beta=0.02, **given):
        assert [step.meta["updates"] for step in episode.steps][:2] == [0, 1]
        assert episode.steps[0].text != episode.steps[1].text
