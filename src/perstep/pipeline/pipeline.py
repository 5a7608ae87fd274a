"""A recipe with its parts loaded and its settings chosen, ready to become stages."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias, cast

from pydantic import Field

from perstep.core.arguments import RESOURCES, Setting, choose, resources_of, settings_of
from perstep.core.data import POLICY
from perstep.core.errors import InputError, unknown, warn_of_slips
from perstep.core.loading import Location, load
from perstep.core.protocols import Part, Stage
from perstep.core.registry import JUDGES, PARTS
from perstep.core.settings import PolicySettings, RewardSettings, TrainSettings
from perstep.credit.assign import assign
from perstep.credit.judge_rewards import apply_judge_rewards
from perstep.judges.masking import masking
from perstep.models.base import Writer
from perstep.models.loading import open_chat
from perstep.pipeline.recipe import (
    CRITIC,
    AnyStage,
    CreditStage,
    JudgeStage,
    LearnStage,
    ModelSpec,
    OptimizeStage,
    Recipe,
    RolloutStage,
    SearchStage,
    TransformStage,
    short,
)
from perstep.pipeline.stages import run_judge, run_learn, run_rollout, run_transform
from perstep.search.core import SearchSettings
from perstep.search.driver import play_by_search, writers_of
from perstep.search.scoring import ENVIRONMENT, JudgePanel, PanelJudge, Relayed
from perstep.search.session import SearchPlan

if TYPE_CHECKING:
    from perstep.rollout.groups import Rollouts
    from perstep.trainer.learner import Learner

Lenders: TypeAlias = Mapping[str, Callable[[], Any]]
"""For each of `RESOURCES` that can be had, what makes it. It is called only if a part asks."""

Learners: TypeAlias = Mapping[str, "Learner"]
"""The models in training, by name."""

_LENT_BY = {
    "memory": "`perstep train`",
    "engine": "a local --model",
    "rollouts": "--env and --model",
    "chat": "a --model",
}
_OF_A_RUN = TrainSettings.model_fields.keys() - {"method", "judge"}


class Pipeline:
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
        self._search = recipe.search if learns else None
        for stage in self._stages:
            self._take(stage)
        for name, spec in recipe.models.items() if learns else ():
            for key in _settings_of(spec):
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
            else:  # it may be of a stage that is left out
                warn_of_slips([name], self.offered, f"the recipe {recipe.name}")

    @property
    def resources(self) -> set[str]:
        """What its stages ask of a run. One that asks for `rollouts` may branch."""
        return {name for _, names in self._parts.values() for name in names if name in RESOURCES}

    @property
    def fixed_judges(self) -> list[str]:
        """The sources of those of its judges that do not learn with the policy."""
        return [s.name for s in self._stages if isinstance(s, JudgeStage) and not s.model]

    def choose(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return every setting's value: the given ones, checked, and the defaults."""
        return choose(self.offered, given)

    def models(self, settings: Mapping[str, Any]) -> dict[str, ModelSpec]:
        """Return the models that it trains besides the policy, with their chosen settings."""
        return {
            name: spec.model_copy(update={k: settings[f"{name}.{k}"] for k in _settings_of(spec)})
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
        afar: Callable[[JudgeStage], Stage] | None = None,
    ) -> list[Stage]:
        """Return the stages after play, in order. `afar` runs judges that need nothing of ours."""
        if not self._learns and not self.recipe.trains_policy:
            raise InputError(
                f"{self.recipe.name} trains a reward model, with `perstep train --data LOG`. "
                "To score a log with the result, give --judge RUN."
            )
        named = learners or {}
        lent = _of_a_run(named.get(POLICY), rollouts) | dict(lenders or {})
        stages: list[Stage] = []
        steering = {id(judge) for judge in self._search[1]} if self._search else set()
        for stage in (stage for stage in self._stages if id(stage) not in steering):
            own = _of_a_run(named.get(stage.uses or ""), None)
            bound = partial(self._bound, settings, lent | own)
            if isinstance(stage, JudgeStage):
                if afar and set(resources_of(self._parts[stage.judge][0])) <= {"chat"}:
                    stages.append(afar(stage))
                else:
                    stages.append(self.judge(stage, settings, lent | own))
            elif isinstance(stage, TransformStage):
                part, aloud = bound(stage.transform), not rollouts and not named
                stages.append(partial(run_transform, part, stage.transform, aloud=aloud))
            elif isinstance(stage, CreditStage):
                credit = partial(assign, estimator=bound(stage.credit), compares=stage.compares)
                scales = stage.rewards and _scales(stage.rewards, settings["judge_scale"])
                if scales:
                    stages.append(
                        partial(apply_judge_rewards, credit, scales, averaged=stage.averaged)
                    )
                else:
                    stages.append(credit)
            elif isinstance(stage, LearnStage) and named:
                objectives = self._weighted(settings, stage)
                stages.append(partial(run_learn, named[stage.learn], stage, objectives))
        return stages

    def judge(self, stage: JudgeStage, settings: Mapping[str, Any], lenders: Lenders) -> Stage:
        judge = self._bound({**settings, **stage.settings}, lenders, stage.judge)
        return partial(run_judge, judge, stage)

    def first_objectives(self, settings: Mapping[str, Any], of: str) -> list[tuple[float, Part]]:
        """Return the weighted objectives of its first stage, if that trains the model `of`."""
        stages = (s for s in self._stages[:1] if isinstance(s, LearnStage) and s.learn == of)
        return [weighted for stage in stages for weighted in self._weighted(settings, stage)]

    def rollout_stages(
        self, settings: Mapping[str, Any], learners: Learners | None, rollouts: "Rollouts"
    ) -> list[Part]:
        """Return the stages that have a say in play, outermost first."""
        names = [stage.rollout for stage in self._stages if isinstance(stage, RolloutStage)]
        lent = _of_a_run((learners or {}).get(POLICY), rollouts)
        parts: list[Part] = [
            partial(run_rollout, self._bound(settings, lent, name), name) for name in names
        ]
        if not self._search:
            return parts
        policy = cast("Any", rollouts.policy).eager()
        lent = {"engine": lambda: policy.engine} | lent
        team = self.team(settings, policy, rollouts.settings, lent, learners)
        return [*parts, partial(play_by_search, team, policy)]

    @property
    def strategy(self) -> Part:
        assert self._search
        return self._parts[self._search[0].search][0]

    def team(
        self,
        settings: Mapping[str, Any],
        policy: Writer,
        sampling: PolicySettings,
        lenders: Lenders,
        learners: Learners | None = None,
    ) -> SearchPlan:
        """Return its search, with the judges that steer it. With none, what is revealed does."""
        assert self._search
        (search, judges), shared = self._search, search_settings(settings)
        if not judges and shared.reveal != "nothing":
            judges = [JudgeStage(judge=ENVIRONMENT)]
        panel = []
        for stage in judges:
            own = _of_a_run((learners or {}).get(stage.uses or ""), None)
            panel.append(self._panelist(stage, {**settings, **stage.settings}, {**lenders, **own}))
        strategy = self._bound(settings, {}, search.search)
        return SearchPlan(strategy, shared, JudgePanel(panel), writers_of(policy, sampling))

    def _panelist(
        self, stage: JudgeStage, settings: Mapping[str, Any], lenders: Lenders
    ) -> PanelJudge:
        if stage.judge == ENVIRONMENT and settings["reveal"] == "nothing":
            raise InputError("the judge environment needs reveal = 'feedback' or 'outcome'")
        asked = self._parts[stage.judge][1]
        wanted = [key for key in RESOURCES if key in asked]
        needed = [key for key in wanted if asked[key].default is not None] or wanted[:1]
        if len(needed) > 1 or set(needed) - {"engine", "chat"}:
            raise InputError(
                f"{stage.name} borrows {' and '.join(needed)}, and so cannot steer a search: that "
                "takes a judge that borrows one model at most, and never the environment"
            )
        judge: Any = self._bound(
            settings, {k: lenders[k] for k in needed if k in lenders}, stage.judge
        )
        if chat := judge.keywords.get("chat"):
            judge = partial(judge, chat=Relayed(chat))
        loads = "engine" if any(key.endswith("_model") for key in asked) else None  # one of its own
        borrows = next((key for key in ("chat", "engine") if key in judge.keywords), loads)
        return PanelJudge(stage.name, partial(run_judge, judge, stage), borrows)

    def _weighted(self, settings: Mapping[str, Any], stage: LearnStage) -> list[tuple[float, Part]]:
        """An objective of weight 0 is never computed."""
        weights = {name: settings[short(name)] for name in stage.objectives}
        return [(w, self._bound(settings, {}, name)) for name, w in weights.items() if w]

    def _bound(self, settings: Mapping[str, Any], lenders: Lenders, name: str) -> Part:
        """A resource whose default is None is lent only if it can be."""
        part, asked = self._parts[name]
        if judge_model := settings.get("judge_model"):
            lenders = {**lenders, "chat": partial(open_chat, judge_model)}
        values = {key: settings[key] for key in asked if key not in RESOURCES}
        wanted = [key for key in asked if key in RESOURCES]
        if lacking := [k for k in wanted if k not in lenders and asked[k].default is not None]:
            raise InputError(f"{name} needs {_LENT_BY[lacking[0]]}")
        lent = {key: lenders[key]() for key in wanted if key in lenders}
        if "chat" in lent:
            lent["chat"] = masking(lent["chat"], settings.get("keep_credentials"))
        return partial(part, **values, **lent)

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
                self._add(name, _objective(name), inputs=2)
                self.offered[short(name)] = Setting(Annotated[float, Field(ge=0)], weight)
        elif isinstance(stage, CreditStage):
            self._add(stage.credit, load(stage.credit, "estimator"), inputs=1)
            if stage.rewards:
                self.offered["judge_scale"] = Setting(float | list[float], 0.1)
        elif isinstance(stage, JudgeStage):
            self._add(stage.judge, load(stage.judge, "judge", JUDGES), inputs=1)
            asked = self._parts[stage.judge][1]
            choose({key: asked[key] for key in asked if key in stage.settings}, stage.settings)
        elif isinstance(stage, RolloutStage):
            self._add(stage.rollout, load(stage.rollout, "rollout stage"), inputs=1)
        elif isinstance(stage, SearchStage):
            part = load(stage.search, "search")
            if not inspect.isclass(part) and not inspect.iscoroutinefunction(part):
                raise InputError(f"the search {stage.search} must be an `async def`")
            self._add(stage.search, part, inputs=1 + inspect.isclass(part))
            self._add(ENVIRONMENT, load(ENVIRONMENT, "judge"), inputs=1)
            for name, field in SearchSettings.model_fields.items():
                self.offered[name] = Setting(field.rebuild_annotation(), field.default)
        elif isinstance(stage, OptimizeStage):
            self._add(stage.optimize, load(stage.optimize, "optimizer"), inputs=1)
        else:
            self._add(stage.transform, load(stage.transform, "transform"), inputs=1)

    def _add(self, name: str, part: Part, inputs: int) -> None:
        offered = settings_of(part, inputs)
        self._parts[name] = part, offered
        self.offered |= {key: value for key, value in offered.items() if key not in RESOURCES}
        if "chat" in offered:
            self.offered["judge_model"] = Setting(Location | None, None)
            self.offered["keep_credentials"] = Setting(bool | None, None)


def search_settings(settings: Mapping[str, Any]) -> SearchSettings:
    """Return those of a method's chosen settings that every search has."""
    return SearchSettings.checked({key: settings[key] for key in SearchSettings.model_fields})


def _objective(name: str) -> Part:
    part = load(name, "objective", PARTS["objective"])
    if list(settings_of(part))[1:2] != ["engine"]:
        raise InputError(f"{name} is no objective: put @perstep.token_loss above it")
    return part


def _settings_of(spec: ModelSpec) -> list[str]:
    """A language model has no readout to set."""
    fixed = RewardSettings.model_fields if spec.kind == "language" else {"kind", "heads", "average"}
    return sorted(ModelSpec.model_fields.keys() - fixed)


def _scales(sources: Sequence[str], given: float | list[float]) -> dict[str, float]:
    scales = given if isinstance(given, list) else [given] * len(sources)
    if len(scales) != len(sources):
        raise InputError(f"judge_scale takes one number, or one for each of {', '.join(sources)}")
    return dict(zip(sources, scales, strict=True))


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
            "chat": lambda: open_chat(rollouts.settings.model, rollouts.settings),
        }
    return lenders
