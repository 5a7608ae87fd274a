"""A recipe with its parts loaded and its settings chosen, ready to become stages."""

from collections.abc import Callable, Collection, Iterable, Mapping
from copy import copy
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias

from pydantic import Field

from perstep.credit.assign import assign
from perstep.episode import Episode
from perstep.errors import InputError, log, unknown
from perstep.judges import JUDGES
from perstep.judges.feedback import add_feedback
from perstep.learn import CRITIC, OBJECTIVES, POLICY
from perstep.learn.hacking import mean_score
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
    ModelSpec,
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

Learners: TypeAlias = Mapping[str, "Learner"]
"""The models in training, by name."""

_LENT_BY = {"engine": "a local --model", "rollouts": "--env and --model", "chat": "a --model"}
_OF_A_RUN = TrainSettings.model_fields.keys() - {"method"}
_OF_A_MODEL = sorted(ModelSpec.model_fields.keys() - {"kind", "heads", "average"})


class Method:
    """A method's settings are its parts' keyword arguments, and each objective's weight by name.

    Those of a model that it trains are `NAME.setting`.
    """

    def __init__(self, recipe: Recipe, *, learns: bool, lent: Collection[str] = ()) -> None:
        """Without `learns`, the stages that need a live run are left out, and so is torch.

        A live judge stays all the same if all that it borrows is among the resources `lent`.
        """
        self.recipe, self._learns = recipe, learns
        self._stages = [
            s for s in recipe.stages if learns or not (s.live or s.uses) or _can_judge(s, lent)
        ]
        self._parts: dict[str, tuple[Part, dict[str, Setting]]] = {}
        self.offered: dict[str, Setting] = {}
        self.run_defaults: dict[str, Any] = {}
        for stage in self._stages:
            self._take(stage)
        for name, spec in recipe.models.items() if learns else ():
            for key in _OF_A_MODEL:
                annotation = ModelSpec.model_fields[key].rebuild_annotation()
                self.offered[f"{name}.{key}"] = Setting(annotation, getattr(spec, key))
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

    @property
    def fixed_judges(self) -> list[str]:
        """The sources of those of its judges that do not learn with the policy."""
        return [_source(s) for s in self._stages if isinstance(s, JudgeStage) and not s.model]

    def choose(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return every setting's value: the given ones, checked, and the defaults."""
        return choose(self.offered, given)

    def models(self, settings: Mapping[str, Any]) -> dict[str, ModelSpec]:
        """Return the models that it trains besides the policy, with their chosen settings."""
        return {
            name: spec.model_copy(update={key: settings[f"{name}.{key}"] for key in _OF_A_MODEL})
            for name, spec in self.recipe.models.items()
        }

    def sifting(self) -> tuple[Self, Self]:
        """Cut it after its first stages that borrow nothing, and so can be run ahead of time."""
        return self._cut(lambda s: not s.uses and not s.live and not self._borrows(s))

    def labelling(self) -> tuple[Self, Self]:
        """Cut it before the first stage that uses a model in training."""
        return self._cut(lambda stage: not stage.uses)

    def stages(
        self,
        settings: Mapping[str, Any],
        learners: Learners | None = None,
        rollouts: "Rollouts | None" = None,
        lenders: Lenders | None = None,
    ) -> list[Stage]:
        """Return the stages after play, in order."""
        if not self._learns and not self.recipe.trains_policy:
            raise InputError(
                f"{self.recipe.name} trains a reward model, with `perstep train --data LOG`. "
                "To score a log with the result, give --judge reward_model --model RUN."
            )
        named = learners or {}
        lent = _of_a_run(named.get(POLICY), rollouts) | dict(lenders or {})
        stages: list[Stage] = []
        for stage in self._stages:
            own = _of_a_run(named.get(stage.uses or ""), None)
            bound = partial(self._bound, settings, lent | own)
            if isinstance(stage, JudgeStage):
                stages.append(partial(_judge, bound(stage.judge), _source(stage)))
            elif isinstance(stage, TransformStage):
                part, aloud = bound(stage.transform), not rollouts and not named
                stages.append(partial(_transform, part, stage.transform, aloud=aloud))
            elif isinstance(stage, CreditStage):
                estimator = bound(stage.credit)
                stages.append(partial(assign, estimator=estimator, compares=stage.compares))
            elif isinstance(stage, LearnStage) and named:
                objectives = self._weighted(settings, stage)
                stages.append(partial(_learn, named[stage.learn], stage.learn, objectives))
        return stages

    def first_objectives(self, settings: Mapping[str, Any]) -> list[tuple[float, Part]]:
        """Return the weighted objectives of its first stage, or none if that does not learn."""
        stages = (stage for stage in self._stages[:1] if isinstance(stage, LearnStage))
        return [weighted for stage in stages for weighted in self._weighted(settings, stage)]

    def rollout_stages(
        self, settings: Mapping[str, Any], learners: Learners | None, rollouts: "Rollouts"
    ) -> list[Part]:
        """Return the stages that have a say in play, outermost first."""
        names = [stage.rollout for stage in self._stages if isinstance(stage, RolloutStage)]
        bound = partial(self._bound, settings, _of_a_run((learners or {}).get(POLICY), rollouts))
        return [partial(_returning_episodes, bound(name), name) for name in names]

    def _weighted(self, settings: Mapping[str, Any], stage: LearnStage) -> list[tuple[float, Part]]:
        """An objective of weight 0 is never computed."""
        weights = {name: settings[_short(name)] for name in stage.objectives}
        return [(w, self._bound(settings, {}, name)) for name, w in weights.items() if w]

    def _bound(self, settings: Mapping[str, Any], lenders: Lenders, name: str) -> Part:
        """A resource whose default is None is lent only if it can be."""
        part, asked = self._parts[name]
        if judge_model := settings.get("judge_model"):
            lenders = {**lenders, "chat": partial(open_chat, judge_model)}
        values = {key: settings[key] for key in asked if key not in RESOURCES}
        wanted = [key for key in asked if key in RESOURCES]
        if lacking := [k for k in wanted if k not in lenders and asked[k].default is not None]:
            raise InputError(f"{name} needs {_LENT_BY[lacking[0]]}, or a run to be live in")
        return partial(part, **values, **{key: lenders[key]() for key in wanted if key in lenders})

    def _cut(self, leads: Callable[[AnyStage], bool]) -> tuple[Self, Self]:
        first, rest = copy(self), copy(self)
        first._stages = list(takewhile(leads, self._stages))
        rest._stages = self._stages[len(first._stages) :]
        return first, rest

    def _borrows(self, stage: AnyStage) -> bool:
        name = getattr(stage, "judge", None) or getattr(stage, "transform", None)
        return not name or bool(resources_of(self._parts[name][0]))

    def _take(self, stage: AnyStage) -> None:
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

    def _add(self, name: str, part: Part, inputs: int) -> None:
        offered = settings_of(part, inputs)
        self._parts[name] = part, offered
        self.offered |= {key: value for key, value in offered.items() if key not in RESOURCES}
        if "chat" in offered:
            self.offered["judge_model"] = Setting(Location | None, None)


def _can_judge(stage: AnyStage, lent: Collection[str]) -> bool:
    """The critic reads what a run is learning, and so has nothing to read on a log."""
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


def _source(stage: JudgeStage) -> str:
    return stage.source or _short(stage.judge)


def _judge(judge: Part, source: str, episodes: list[Episode]) -> tuple[list[Episode], Metrics]:
    episodes, metrics = add_feedback(episodes, judge, source)
    return episodes, metrics | mean_score(episodes, source)


def _learn(
    learner: "Learner", name: str, objectives: list[tuple[float, Part]], episodes: list[Episode]
) -> tuple[list[Episode], Metrics]:
    """The metrics of any model but the policy go by its name."""
    episodes, metrics = learner.learn(episodes, objectives)
    prefix = "" if name == POLICY else f"{name}_"
    return episodes, {prefix + key: value for key, value in metrics.items()}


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
