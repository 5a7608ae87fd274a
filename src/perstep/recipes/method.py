"""A recipe with its parts loaded and its settings chosen, ready to become stages."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from pydantic import Field

from perstep.credit.assign import assign
from perstep.episode import Episode
from perstep.errors import InputError, log, unknown
from perstep.judges import JUDGES
from perstep.judges.feedback import add_feedback
from perstep.learn import CRITIC, OBJECTIVES
from perstep.parts import (
    RESOURCES,
    Location,
    Metrics,
    Part,
    Setting,
    Stage,
    choose,
    load,
    resources_of,
    settings_of,
)
from perstep.policies.chat import open_chat
from perstep.recipes.schema import (
    AnyStage,
    CreditStage,
    JudgeStage,
    LearnStage,
    Recipe,
    RolloutStage,
    TransformStage,
)
from perstep.settings import TrainSettings

if TYPE_CHECKING:
    from perstep.learn.learner import Learner
    from perstep.rollout.groups import Rollouts

Lenders: TypeAlias = Mapping[str, Callable[[], Any]]
"""For each of `RESOURCES` that can be had, what makes it. It is called only if a part asks."""

_LENT_BY = {"engine": "a local --model", "rollouts": "--env and --model", "chat": "a --model"}
_OF_A_RUN = TrainSettings.model_fields.keys() - {"method"}


class Method:
    """A method's settings are its parts' keyword arguments, and each objective's weight by name."""

    def __init__(self, recipe: Recipe, *, learns: bool, lent: Collection[str] = ()) -> None:
        """Without `learns`, the stages that need a live run are left out, and so is torch.

        A live judge stays all the same if all that it borrows is among the resources `lent`.
        """
        self._stages = [s for s in recipe.stages if learns or not s.live or _can_judge(s, lent)]
        self._parts: dict[str, tuple[Part, Iterable[str]]] = {}
        self.offered: dict[str, Setting] = {}
        self.run_defaults: dict[str, Any] = {}
        for stage in self._stages:
            if isinstance(stage, LearnStage):
                for name, weight in stage.objectives.items():
                    self._add(name, load(name, "objective", OBJECTIVES), inputs=2)
                    self.offered[_short(name)] = Setting(Annotated[float, Field(ge=0)], weight)
            elif isinstance(stage, CreditStage):
                self._add(stage.credit, load(stage.credit, "estimator"), inputs=1)
            elif isinstance(stage, JudgeStage):
                self._add(stage.judge, load(stage.judge, "judge", JUDGES), inputs=1)
            elif isinstance(stage, RolloutStage):
                self._add(stage.rollout, load(stage.rollout, "rollout stage"), inputs=1)
            else:
                self._add(stage.transform, load(stage.transform, "transform"), inputs=1)
        for name, value in recipe.settings.items():
            if name in self.offered:
                self.offered[name] = self.offered[name]._replace(default=value)
            elif name in _OF_A_RUN:
                self.run_defaults[name] = value
            elif learns:
                known = {*self.offered, *_OF_A_RUN}
                raise unknown(f"setting of the recipe {recipe.name}:", name, known)

    @property
    def resources(self) -> set[str]:
        """What its stages ask of a run. One that asks for `rollouts` may branch."""
        return {name for _, names in self._parts.values() for name in names if name in RESOURCES}

    def choose(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return every setting's value: the given ones, checked, and the defaults."""
        return choose(self.offered, given)

    def stages(
        self,
        settings: Mapping[str, Any],
        learner: "Learner | None" = None,
        rollouts: "Rollouts | None" = None,
        lenders: Lenders | None = None,
    ) -> list[Stage]:
        """Return the stages after play, in order. An objective of weight 0 is never computed."""
        bound = partial(self._bound, settings, _of_a_run(learner, rollouts) | dict(lenders or {}))
        stages: list[Stage] = []
        for stage in self._stages:
            if isinstance(stage, JudgeStage):
                judge = bound(stage.judge)
                stages.append(partial(add_feedback, judge=judge, source=_short(stage.judge)))
            elif isinstance(stage, TransformStage):
                part = bound(stage.transform)
                stages.append(partial(_transform, part, stage.transform, aloud=not rollouts))
            elif isinstance(stage, CreditStage):
                stages.append(
                    partial(assign, estimator=bound(stage.credit), compares=stage.compares)
                )
            elif isinstance(stage, LearnStage) and learner:
                weighted = [(settings[_short(name)], bound(name)) for name in stage.objectives]
                stages.append(partial(learner.learn, objectives=[w for w in weighted if w[0]]))
        return stages

    def rollout_stages(
        self, settings: Mapping[str, Any], learner: "Learner | None", rollouts: "Rollouts"
    ) -> list[Part]:
        """Return the stages that have a say in play, outermost first."""
        names = [stage.rollout for stage in self._stages if isinstance(stage, RolloutStage)]
        bound = partial(self._bound, settings, _of_a_run(learner, rollouts))
        return [partial(_returning_episodes, bound(name), name) for name in names]

    def _bound(self, settings: Mapping[str, Any], lenders: Lenders, name: str) -> Part:
        part, names = self._parts[name]
        if judge_model := settings.get("judge_model"):
            lenders = {**lenders, "chat": partial(open_chat, judge_model)}
        if lacking := [needed for needed in resources_of(part) if needed not in lenders]:
            raise InputError(f"{name} needs {_LENT_BY[lacking[0]]}, or a run to be live in")
        values = {key: lenders[key]() if key in RESOURCES else settings[key] for key in names}
        return partial(part, **values)

    def _add(self, name: str, part: Part, inputs: int) -> None:
        offered = settings_of(part, inputs)
        self._parts[name] = part, offered
        self.offered |= {key: value for key, value in offered.items() if key not in RESOURCES}
        if "chat" in offered:
            self.offered["judge_model"] = Setting(Location | None, None)


def _can_judge(stage: AnyStage, lent: Collection[str]) -> bool:
    """A judge that reads what a run is learning has nothing to read on a log."""
    if not lent or not isinstance(stage, JudgeStage) or stage.judge == CRITIC:
        return False
    return set(resources_of(load(stage.judge, "judge", JUDGES))) <= set(lent)


def _of_a_run(learner: "Learner | None", rollouts: "Rollouts | None") -> dict[str, Part]:
    """A run lends its policy's engine, and as a judge the model that the policy started from."""
    lenders: dict[str, Part] = {"engine": lambda: learner.engine} if learner else {}
    if rollouts:
        lenders |= {
            "rollouts": lambda: rollouts,
            "chat": lambda: open_chat(rollouts.settings.model),
        }
    return lenders


def _short(name: str) -> str:
    return name.rpartition(":")[2]


def _returning_episodes(part: Part, name: str, given: Any) -> list[Episode]:
    return _episodes(part(given), f"rollout stage {name}")


def _episodes(result: Any, of: str) -> list[Episode]:
    if not isinstance(result, list) or not all(isinstance(item, Episode) for item in result):
        raise InputError(f"the {of} must return a list of episodes")
    return result


def _transform(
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
        log.warning("%s, of %d episodes: %s.", _short(name), size, ", ".join(told))
    return result, {f"{_short(name)}_{what}": n for what, n in counts.items()}


def _masked(episodes: Iterable[Episode]) -> int:
    return sum(not all(step.train for step in episode.own_steps) for episode in episodes)
