"""A recipe with its parts loaded and its settings chosen, ready to become stages."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from perstep.credit.assign import assign
from perstep.episode import Episode
from perstep.errors import InputError, unknown
from perstep.judges import JUDGES
from perstep.judges.feedback import add_feedback
from perstep.learn import OBJECTIVES
from perstep.parts import (
    RESOURCES,
    Metrics,
    Part,
    Setting,
    Stage,
    choose,
    load,
    resources_of,
    settings_of,
)
from perstep.recipes.schema import CreditStage, JudgeStage, LearnStage, Recipe, TransformStage

if TYPE_CHECKING:
    from perstep.learn.learner import Learner
    from perstep.rollout.groups import Rollouts


class Method:
    """A method's settings are its parts' keyword arguments, and each objective's weight by name."""

    def __init__(self, recipe: Recipe, *, learns: bool) -> None:
        """Without `learns`, the stages that need a live run are left out, and so is torch."""
        self._stages = [s for s in recipe.stages if learns or not s.live]
        self._parts: dict[str, tuple[Part, Iterable[str]]] = {}
        self.offered: dict[str, Setting] = {}
        for stage in self._stages:
            if isinstance(stage, LearnStage):
                for name, weight in stage.objectives.items():
                    self._add(name, load(name, "objective", OBJECTIVES), inputs=2)
                    self.offered[_short(name)] = Setting(Annotated[float, Field(ge=0)], weight)
            elif isinstance(stage, CreditStage):
                self._add(stage.credit, load(stage.credit, "estimator"), inputs=1)
            elif isinstance(stage, JudgeStage):
                self._add(stage.judge, load(stage.judge, "judge", JUDGES), inputs=1)
            else:
                self._add(stage.transform, load(stage.transform, "transform"), inputs=1)
        for name, value in recipe.settings.items():
            if name in self.offered:
                self.offered[name] = self.offered[name]._replace(default=value)
            elif learns:
                raise unknown(f"setting of the recipe {recipe.name}:", name, self.offered)

    def choose(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return every setting's value: the given ones, checked, and the defaults."""
        return choose(self.offered, given)

    def stages(
        self,
        settings: Mapping[str, Any],
        learner: "Learner | None" = None,
        rollouts: "Rollouts | None" = None,
    ) -> list[Stage]:
        """Return the stages, to be run in order. An objective of weight 0 is never computed."""
        values = {**settings, "engine": learner and learner.engine, "rollouts": rollouts}

        def bound(name: str) -> Part:
            part, names = self._parts[name]
            if (needed := resources_of(part)) and not learner:
                raise InputError(f"{name} needs a run's {needed[0]}: mark its stage live = true")
            return partial(part, **{key: values[key] for key in names})

        stages: list[Stage] = []
        for stage in self._stages:
            if isinstance(stage, JudgeStage):
                judge = bound(stage.judge)
                stages.append(partial(add_feedback, judge=judge, source=_short(stage.judge)))
            elif isinstance(stage, TransformStage):
                stages.append(partial(_transform, bound(stage.transform), stage.transform))
            elif isinstance(stage, CreditStage):
                stages.append(
                    partial(assign, estimator=bound(stage.credit), compares=stage.compares)
                )
            elif learner:
                weighted = [(settings[_short(name)], bound(name)) for name in stage.objectives]
                stages.append(partial(learner.learn, objectives=[w for w in weighted if w[0]]))
        return stages

    def _add(self, name: str, part: Part, inputs: int) -> None:
        offered = settings_of(part, inputs)
        self._parts[name] = part, offered
        self.offered |= {key: value for key, value in offered.items() if key not in RESOURCES}


def _short(name: str) -> str:
    return name.rpartition(":")[2]


def _transform(part: Part, name: str, episodes: list[Episode]) -> tuple[list[Episode], Metrics]:
    result = part(episodes)
    if not isinstance(result, list) or not all(isinstance(item, Episode) for item in result):
        raise InputError(f"the transform {name} must return a list of episodes")
    return result, {f"{_short(name)}_dropped": max(0, len(episodes) - len(result))}
