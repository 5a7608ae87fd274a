"""Running a part as a stage: checking what it returns, and counting what it did."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from perstep.core.data import POLICY
from perstep.core.episode import Episode
from perstep.core.errors import InputError, log
from perstep.core.loading import describe
from perstep.core.protocols import Metrics, Part
from perstep.judges.feedback import add_feedback
from perstep.pipeline.recipe import JudgeStage, LearnStage, short
from perstep.trainer.reward_hacking import mean_score
from perstep.transforms.lessons import LEARNER, is_lesson

if TYPE_CHECKING:
    from perstep.trainer.learner import Learner


def run_judge(
    judge: Part, stage: JudgeStage, episodes: list[Episode]
) -> tuple[list[Episode], Metrics]:
    try:
        episodes, metrics = add_feedback(episodes, judge, stage.name)
    except Exception as error:
        if isinstance(error, InputError) or ".py:" not in stage.judge:
            raise
        raise InputError(f"{stage.judge} raised {describe(error)}") from error
    return episodes, metrics | mean_score(episodes, stage.name)


def run_learn(
    learner: "Learner",
    stage: LearnStage,
    objectives: list[tuple[float, Part]],
    episodes: list[Episode],
) -> tuple[list[Episode], Metrics]:
    """The metrics of any model but the policy go by its name."""
    if stage.restart:
        learner.restart()
    metrics = learner.learn(meant_for(stage.learn, learner, episodes), objectives)[1]
    prefix = "" if stage.learn == POLICY else f"{stage.learn}_"
    return episodes, {prefix + key: value for key, value in metrics.items()}


def meant_for(name: str, learner: "Learner", episodes: list[Episode]) -> list[Episode]:
    """An episode that names no learner is for the policy and for reward models."""
    default = name if learner.engine.readout else POLICY
    return [episode for episode in episodes if episode.meta.get(LEARNER, default) == name]


def run_rollout(part: Part, name: str, given: Any) -> list[Episode]:
    return _episodes(part(given), f"rollout stage {name}")


def _episodes(result: Any, of: str) -> list[Episode]:
    if not isinstance(result, list) or not all(isinstance(item, Episode) for item in result):
        raise InputError(f"the {of} must return a list of episodes")
    return result


def run_transform(
    part: Part, name: str, episodes: list[Episode], *, aloud: bool
) -> tuple[list[Episode], Metrics]:
    """Run a transform, which may return counts of its own too, and count what it did."""
    size, masked = len(episodes), _masked(episodes)
    result = part(episodes)
    result, own = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    result = _episodes(result, f"transform {name}")
    changes = {"added": len(result) - size, "masked": _masked(result) - masked}
    counts = {"dropped": max(0, size - len(result))} | {k: n for k, n in changes.items() if n > 0}
    counts |= own
    if aloud and (told := [f"{n:g} {what}" for what, n in counts.items() if n]):
        log.warning("%s, of %d episodes: %s.", short(name), size, ", ".join(told))
    return result, {f"{short(name)}_{what}": n for what, n in counts.items()}


def _masked(episodes: Iterable[Episode]) -> int:
    return sum(not all(s.train for s in e.own_steps) for e in episodes if not is_lesson(e))
