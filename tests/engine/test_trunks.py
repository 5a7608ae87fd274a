"""Packs that start alike, against stock `transformers` one sequence at a time."""

from functools import cache

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from perstep.engine import flex, scoring, trunks
from perstep.engine.network import Network
from perstep.engine.packing import ScoreRequest
from perstep.engine.scoring import Scorer
from perstep.engine.tree import Tree

import tiny


def episodes():
    """Two tasks of three trials under one prompt, an action within it, and a stranger."""
    generator = torch.Generator().manual_seed(0)

    def ids(count):
        return tuple(torch.randint(3, 300, (count,), generator=generator).tolist())

    prompt = ids(100)
    requests = [ScoreRequest(prompt[:20], prompt[20:25]), ScoreRequest(ids(90), ids(2))]
    for task in (prompt + ids(70), prompt + ids(80)):
        for _ in range(3):
            first = ScoreRequest(task + ids(5), ids(40))
            requests += [first, ScoreRequest(first.context + first.action + ids(30), ids(9))]
    return requests


def distinct(requests):
    tree = Tree()
    for request in sorted(requests, key=lambda r: r.context + r.action):
        tree.insert(request.context + request.action[:-1])
    return len(tree)


def stock_logprobs(stock):
    return torch.cat([tiny.stock_logprobs(stock, *request[:2]) for request in episodes()])


def gradient(model):
    return torch.cat([w.grad.flatten() for w in model.parameters() if w.grad is not None])


@cache
def of_stock(kind):
    """The log-probs, a weight for each, and the gradient of their weighted sum."""
    logprobs = stock_logprobs(stock := tiny.model(kind, **tiny.TREE[kind]))
    weights = torch.linspace(-1, 2, len(logprobs))
    (weights * logprobs).sum().backward()
    return logprobs.detach(), weights, gradient(stock)


KINDS = ["llama", "qwen3", "gpt_oss", "gemma4_text", "qwen3_5_text", "granitemoehybrid"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("cuts", [False, True], ids=["whole", "cut"])
def test_every_token_is_computed_once_and_the_gradient_is_whole(
    kind, checkpointing, cuts, monkeypatch
):
    """A piece that was cut off runs once more, in the backward pass."""
    monkeypatch.setattr(scoring, "PACK", 1)
    ours, (wanted, weights, want) = tiny.model(kind, **tiny.TREE[kind]), of_stock(kind)
    scorer, passed, count = Scorer(Network(ours), 70 if cuts else None, checkpointing), [], 0
    ours.model.embed_tokens.register_forward_hook(lambda _, x, y: passed.append(y.shape[1]))
    for scores in scorer.packs(episodes()):
        assert (scores.logprobs - wanted[scores.places]).abs().max() < 1e-5
        (weights[scores.places] * scores.logprobs).sum().backward()
        count += 1
    assert count >= 7
    assert scorer.computed == distinct(episodes())
    if cuts:
        assert max(passed) == 70
        assert scorer.computed < sum(passed) < 2 * scorer.computed
    else:
        assert sum(passed) == scorer.computed
    assert (gradient(ours) - want).norm() < 1e-5 * want.norm()


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_flex_attention_sees_a_trunk(monkeypatch):
    calls, kind = [], "qwen3"
    monkeypatch.setattr(flex, "_kernel", lambda: calls.append(1) or flex_attention)
    monkeypatch.setattr(flex, "LEAST", 1)
    monkeypatch.setattr(scoring, "STRETCH_UNLEARNED", 0)
    network = Network(tiny.model(kind, **tiny.TREE[kind]))
    network.fuses_scoring = True
    got = Scorer(network, 1).logprobs(episodes())
    assert (got - of_stock(kind)[0]).abs().max() < 1e-5
    assert len(calls) >= 2 * 5


def test_a_gradient_that_comes_too_late_is_refused():
    packs = list(Scorer(Network(tiny.model()), 1).packs(episodes()))
    with pytest.raises(RuntimeError, match="before taking the next"):
        packs[3].logprobs.sum().backward()


def test_a_short_start_is_computed_again(monkeypatch):
    monkeypatch.setattr(trunks, "LEAST", 101)
    scorer = Scorer(Network(tiny.model()), 1)
    for _ in scorer.packs(episodes()):
        pass
    assert scorer.computed == distinct(episodes()) + 100
