"""Which credit method suits an environment and a model. This imports torch."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from perstep.api.candidates import Candidates
from perstep.api.rollouts import rollouts_of
from perstep.audit import agreement, exact, sampled
from perstep.audit.ranking import Estimate, ceiling, merged, rank
from perstep.audit.report import Audit
from perstep.audit.sketch import Sketch
from perstep.config.resolve import Config
from perstep.core.arrays import Floats
from perstep.core.data import Data
from perstep.core.episode import Episode
from perstep.core.errors import InputError, log, warning_once
from perstep.core.settings import AuditSettings, TrainSettings
from perstep.core.steps import is_choice
from perstep.credit.batch import number
from perstep.engine.core import Engine
from perstep.engine.hardware import explaining_memory
from perstep.evaluate.success import evaluate
from perstep.models.loading import open_model
from perstep.models.local import LocalModel
from perstep.pipeline.pipeline import Pipeline
from perstep.rollout.groups import Rollouts
from perstep.rollout.statistics import require_some
from perstep.rollout.tasks import Task
from perstep.trainer.context import Context, run_stages


class _Credited(NamedTuple):
    episodes: list[Episode]
    cost: float


class _InexactError(Exception):
    """What exact values need, and this audit lacks."""


@warning_once()
@explaining_memory()
def audit(config: Config[AuditSettings], tasks: Sequence[Task], candidates: Candidates) -> Audit:
    """Play the tasks, find each step's true advantage, and rank the candidates against it."""
    settings = config.settings
    engine = Engine.load(settings, TrainSettings().lora_rank, settings.seed)
    rollouts = rollouts_of(config, engine)
    with rollouts.snapshots():
        played = rollouts.collect(tasks, settings.samples, "audit")
        require_some(played)
        episodes = [episode for episode in played if episode.score is not None and episode.steps]
        _require_signal(episodes)
        credited = {
            name: _credit(episodes, *given, rollouts, engine) for name, given in candidates.items()
        }
        truth, how = _truth(config, tasks, episodes, rollouts)
    engine.sampler.reset()
    everything = (e for found in credited.values() for e in found.episodes)
    sketch = Sketch([*episodes, *everything], engine, settings.directions, settings.seed)

    groups = list(dict.fromkeys(episode.group for episode in episodes))
    task = number(episode.group for episode in episodes for _ in episode.steps)
    true = Estimate(truth, sketch.gradients(_given(episodes, truth.mean(0)), groups))
    estimates = {
        name: _estimate(episodes, found, sketch.gradients(found, groups), cost)
        for name, (found, cost) in credited.items()
    }
    distinct, same = merged(estimates)
    if not distinct:
        raise InputError(f"no step got any credit from {', '.join(estimates)}")
    return Audit(
        truth=how,
        ceiling=ceiling(true),
        tasks=len(groups),
        episodes=len(episodes),
        unscored=len(played) - len(episodes),
        steps=len(task),
        success=evaluate(played).success,
        methods=rank(distinct, true, task),
        same_as=same,
        without_credit=[name for name in estimates if name not in {*distinct, *same}],
    )


def _require_signal(episodes: Sequence[Episode]) -> None:
    returns: dict[str | None, set[float | None]] = {}
    for episode in episodes:
        returns.setdefault(episode.group, set()).add(episode.score)
    if (mixed := sum(len(seen) > 1 for seen in returns.values())) < 2:
        raise InputError(
            f"the episodes of only {mixed} of {len(returns)} tasks differ in their return, "
            "too little to rank methods on: raise tasks or samples, or choose another model"
        )


def _truth(
    config: Config[AuditSettings], tasks: Sequence[Task], episodes: list[Episode], play: Rollouts
) -> tuple[Floats, str]:
    settings = config.settings
    if settings.exact and hasattr(config.make_env(), "transitions"):
        try:
            return np.tile(_exact(config, tasks, episodes, play), (2, 1)), "exact"
        except _InexactError as needed:
            log.warning("Exact values need %s, so rollouts stand in for them.", needed)
    return sampled.advantages(episodes, play, settings.truth_rollouts), "rollouts"


def _exact(
    config: Config[AuditSettings], tasks: Sequence[Task], episodes: list[Episode], play: Rollouts
) -> Floats:
    assert isinstance(play.policy, LocalModel)
    if config.settings.history != 0:
        raise _InexactError("history=0")
    if config.settings.instructions or config.settings.guidance:
        raise _InexactError("a run without instructions or guidance")
    if not all(is_choice(s) and s.state for e in episodes for s in e.steps):
        raise _InexactError("a 'state' and 'choices' at every step")
    found, luck, horizon = [], [], config.settings.max_steps
    for index, task in enumerate(tasks):
        rules = exact.rules_of(config.make_env(), task)
        group = [e for e in episodes if e.group == f"{play.prefix}audit/{index}"]
        policy = play.policy.score_choices(rules.prompts)
        found.append(rules.advantages(group, policy, horizon))
        luck.append(agreement.luck(rules, group, policy, horizon))
        if not agreement.explains(rules, group, policy):
            raise _InexactError("the model to see the same thing whenever it is in one state")
    if len(episodes) == len(tasks) * config.settings.samples:  # or the lucky may be the survivors
        agreement.require_fair(*sum(luck, np.zeros(2)))
    return np.concatenate(found)


def _credit(
    episodes: list[Episode],
    method: Pipeline,
    settings: Mapping[str, Any],
    rollouts: Rollouts,
    engine: Engine,
) -> _Credited:
    """Run a method's stages up to learning, and count the steps that they play besides."""
    audited, before = sum(len(episode.steps) for episode in episodes), rollouts.spent["steps"]
    episodes = _given(episodes, [None] * audited)
    chat = partial(open_model, rollouts.settings.model, rollouts.settings)
    context = Context(engine=lambda: engine, chat=chat, rollouts=lambda: rollouts)
    with _quiet():
        episodes = run_stages(method.stages(settings, context), Data(episodes), context).episodes
    return _Credited(episodes, 1 + (rollouts.spent["steps"] - before) / audited)


def _given(episodes: Sequence[Episode], advantages: Iterable[float | None]) -> list[Episode]:
    """Return copies of the episodes whose steps have these advantages."""
    values = iter(advantages)
    return [
        episode.model_copy(
            update={
                "steps": [s.model_copy(update={"advantage": next(values)}) for s in episode.steps]
            }
        )
        for episode in episodes
    ]


def _estimate(
    audited: Sequence[Episode], credited: Sequence[Episode], gradients: Floats, cost: float
) -> Estimate:
    """An audited step has the credit 0 where the method would not learn from it.

    Gradients are shrunk to the audited steps' share of all the credit. Otherwise a tree's branches
    would lengthen its gradient, and that would pass for bias.
    """
    found = {
        (episode.id, t): step.advantage
        for episode in credited
        for t, step in enumerate(episode.steps)
        if step.train and step.advantage
    }
    own = np.array([found.get((e.id, t), 0.0) for e in audited for t in range(len(e.steps))])
    share = np.abs(own).sum() / (sum(map(abs, found.values())) or 1)
    return Estimate(own, share * gradients, cost)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back each method's warnings of signals that it lacks: the report lists those methods."""
    was, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was
