"""A tiny learner that has moved from where it started, and the gradient that it would take."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from perstep import Episode
from perstep.core.data import Data
from perstep.core.episode import Tokens
from perstep.core.settings import TrainSettings
from perstep.engine.core import Engine
from perstep.engine.scoring import Scores
from perstep.trainer.learner import Learner
from perstep.trainer.objectives import dpo, encoded

import tiny


def moved(folder, **settings):
    """Every weight learns, and all are a little off the reference."""
    chosen = TrainSettings(model=folder, lora_rank=0, learning_rate=1e-3, **settings)
    learner, generator = Learner(Engine.load(chosen, 0), chosen), torch.Generator().manual_seed(0)
    for weight in learner.engine.weights.values():
        weight.data = weight.data + 0.03 * torch.randn(weight.shape, generator=generator)
    return learner


def gradient(learner, data, *objectives):
    """Return the loss and the gradient by name, and leave the weights as they are."""
    losses = [(1.0, objective(data, learner.engine)) for objective in objectives]
    loss, weights = learner._pass(losses)["loss"], learner.engine.weights
    found = {name: weight.grad.clone() for name, weight in weights.items()}
    learner._optimiser.zero_grad()
    return loss, found


def assert_same(ours, theirs):
    """Compare two of what `gradient` returns."""
    a, b = (torch.cat([found[name].flatten() for name in ours[1]]) for _, found in (ours, theirs))
    assert ours[0] == pytest.approx(theirs[0], rel=1e-4, abs=1e-6), (ours[0], theirs[0])
    assert (a - b).norm() <= 1e-3 * b.norm()
    assert b.norm() > 1e-4


def of_stock(model, loss):
    loss.backward()
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters()}


def said(question, answer, task=None, **feedback):
    """One exchange, with a person's feedback on it."""
    step = {"action": answer, "feedback": [{"source": "human", **feedback}] if feedback else []}
    messages = [{"role": "user", "content": question}]
    return Episode(task=task or question, messages=messages, steps=[step])


def stock_of(learner):
    """The learner's present weights, in a plain `transformers` model."""
    model = tiny.model()
    model.load_state_dict(learner.engine.network.model.state_dict())
    return model


def on_table(monkeypatch, objective, episodes, rows, **settings):
    """Run an objective on given log-probs, a token to a pack. Return its loss and gradient.

    `rows` has for each episode its tokens' log-probs and those under the reference.
    """
    table, reference = (torch.tensor([x for row in rows for x in row[i]]).double() for i in (0, 1))
    starts = np.cumsum([0, *(len(row[0]) for row in rows)])
    ids = {id(e): list(range(*starts[i : i + 2])) for i, e in enumerate(episodes)}

    def of_steps(episode):
        runs = np.array_split(ids[id(episode)], len(episode.steps))
        return [Tokens(context=[0], action=run.tolist()) for run in runs]

    inputs = SimpleNamespace(of_steps=of_steps, warn=lambda: None, counts={})

    def read(values, requests):
        return values[[i for request in requests for i in request.action]]

    monkeypatch.setattr(encoded, "ModelInputs", lambda engine: inputs)
    monkeypatch.setattr(encoded.EncodedBatch, "column", lambda _, x: torch.tensor(list(x)).double())
    monkeypatch.setattr(dpo, "reference_logprobs", lambda _, asked: read(reference, asked))
    scorer = SimpleNamespace(logprobs=lambda asked: read(table.detach(), asked))
    network = SimpleNamespace(device="cpu")
    engine = SimpleNamespace(network=network, scorer=scorer, readout=None, has_words=True)
    loss = objective(Data(episodes), engine, **settings)
    scores = read(table.requires_grad_(), loss.requests)
    packs = (Scores(torch.tensor([i]), *[scores[i : i + 1]] * 5) for i in range(len(scores)))
    total = sum(loss.share(pack)[0] for pack in packs)
    total.backward()
    return total.item(), table.grad.tolist()
