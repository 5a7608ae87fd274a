"""Running a recipe's parts as stages: checking what they return, and counting what they did."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from perstep.core.data import POLICY, Data
from perstep.core.episode import Episode
from perstep.core.errors import InputError, log
from perstep.core.loading import naming_errors
from perstep.core.prompts import replacing_prompts
from perstep.core.protocols import Part
from perstep.core.registry import short_name
from perstep.credit.assign import assign
from perstep.credit.shaped import Assign, apply_judge_rewards, apply_shaping
from perstep.formats.training_data import marked_examples
from perstep.judges.feedback import add_feedback, mean_score
from perstep.pipeline.recipe import CreditStage, JudgeStage, LearnStage
from perstep.pipeline.slots import BoundPart, Slot
from perstep.pipeline.transforms import is_episodes, run_transform
from perstep.rollout.plan import Plan
from perstep.trainer.context import Context, Stage

RemoteJudge: TypeAlias = Callable[[Slot], Stage]
"""What makes a stage of a judge that runs in other processes."""


def make_stage(
    slots: Sequence[Slot],
    chosen: Mapping[str, Any],
    context: Context,
    remote: RemoteJudge | None = None,
) -> Stage | None:
    """Return the stage of these parts, or None for one that has its say in play instead."""
    kind = slots[-1].kind
    if kind == "judge" and remote and set(slots[0].resources) <= {"chat"}:
        return remote(slots[0])
    if kind not in _RUNNERS:
        return None
    parts = [slot.bind(chosen, context) for slot in slots]
    if isinstance(credit := slots[-1].stage, CreditStage) and credit.rewards:
        _judge_scales(credit.rewards, parts[-1].values["judge_scale"])  # checked before any work

    def stage(data: Data, context: Context) -> Data:
        with replacing_prompts(chosen["prompts"]):
            return _RUNNERS[kind](parts, data, context)

    return stage


def rollout_stage(slot: Slot, chosen: Mapping[str, Any], context: Context) -> Part:
    """Return what has a rollout stage play a plan."""
    part = slot.bind(chosen, context).call

    def play(plan: Plan) -> list[Episode]:
        with replacing_prompts(chosen["prompts"]):
            episodes = part(plan)
        if not is_episodes(episodes):
            raise InputError(f"the rollout stage {slot.name} must return a list of episodes")
        return list(episodes)

    return play


def objectives(parts: Iterable[BoundPart]) -> list[tuple[float, Part]]:
    """Return a learn stage's objectives with their weights. One of weight 0 is never computed."""
    weighted = ((values[short_name(slot.kind, slot.name)], call) for slot, call, values in parts)
    return [(weight, call) for weight, call in weighted if weight]


def warn_of_unread(slots: Sequence[Slot], data: Data, context: Context) -> Data:
    """The last stage of a run, which says if it has made examples or pairs for no objective."""
    read = {getattr(slot.function, "reads", None) for slot in slots}
    if data.examples and "examples" not in read:
        log.warning("No objective learns from the SFT examples that were made: add likelihood.")
    if data.pairs and "pairs" not in read:
        log.warning("No objective learns from the pairs that were made: add dpo or ranking.")
    return data


def data_for(model: str, data: Data, context: Context) -> Data:
    """Return what a model learns from: what names it, and what names no model at all.

    The second is for the policy and for reward models. An episode names a language model other
    than the policy by having it as its agent.
    """
    default = model if context.learners[model].engine.readout else POLICY

    writers = {name for name, learner in context.learners.items() if not learner.engine.readout}
    other_agents = writers - {POLICY}

    def owner(episode: Episode) -> str:
        agent = next((str(step.agent) for step in episode.steps), "")
        return agent if agent in other_agents else default

    examples = data.examples + marked_examples(data)
    return Data(
        [episode for episode in data.episodes if owner(episode) == model],
        [example for example in examples if (example.model or default) == model],
        [pair for pair in data.pairs if (pair.model or default) == model],
    )


def _judge(parts: Sequence[BoundPart], data: Data, context: Context) -> Data:
    [(slot, judge, _)] = parts
    assert isinstance(slot.stage, JudgeStage)
    source = slot.stage.name
    with naming_errors(slot.name):
        episodes, metrics = add_feedback(data.episodes, judge, source)
    context.metrics.update(metrics | mean_score(episodes, source))
    return data.with_episodes(episodes)


def _credit(parts: Sequence[BoundPart], data: Data, context: Context) -> Data:
    *shapings, estimator = parts
    stage = estimator.slot.stage
    assert isinstance(stage, CreditStage)
    credit: Assign = partial(assign, estimator=estimator.call, compares=stage.compares)
    for shaping in shapings:
        credit = partial(apply_shaping, credit, shaping.call)
    if stage.rewards:
        scales = _judge_scales(stage.rewards, estimator.values["judge_scale"])
        credit = partial(apply_judge_rewards, credit, scales, averaged=stage.averaged)
    with naming_errors(" or ".join(part.slot.name for part in parts if ":" in part.slot.name)):
        episodes, metrics = credit(data.episodes)
    context.metrics.update(metrics)
    return data.with_episodes(episodes)


def _judge_scales(sources: Sequence[str], given: float | list[float]) -> dict[str, float]:
    """Return the weight of each judge whose scores count as rewards."""
    scales = given if isinstance(given, list) else [given] * len(sources)
    if len(scales) != len(sources):
        raise InputError(f"judge_scale takes one number, or one for each of {', '.join(sources)}")
    return dict(zip(sources, scales, strict=True))


def _learn(parts: Sequence[BoundPart], data: Data, context: Context) -> Data:
    """The metrics of any model but the policy go by its name."""
    stage = parts[0].slot.stage
    assert isinstance(stage, LearnStage)
    learner = context.learners[stage.learn]
    if stage.restart:
        learner.restart()
    metrics = learner.learn(data_for(stage.learn, data, context), objectives(parts))
    prefix = "" if stage.learn == POLICY else f"{stage.learn}_"
    context.metrics.update({prefix + key: value for key, value in metrics.items()})
    return data


_RUNNERS = {"judge": _judge, "transform": run_transform, "credit": _credit, "objective": _learn}
