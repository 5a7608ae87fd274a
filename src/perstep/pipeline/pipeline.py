"""A recipe with its parts loaded, which checks their settings and makes stages of them."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from functools import partial
from inspect import Parameter
from itertools import takewhile
from typing import Any, Self

from perstep.core.arguments import DEVICE, Setting, choose, resources_of
from perstep.core.errors import InputError, unknown, warn_of_slips
from perstep.core.prompts import PromptTexts
from perstep.core.protocols import Part
from perstep.core.registry import find_part
from perstep.core.settings import RewardSettings, TrainSettings
from perstep.pipeline.recipe import (
    CRITIC,
    AnyStage,
    JudgeStage,
    LearnStage,
    ModelSpec,
    Recipe,
    TransformStage,
)
from perstep.pipeline.searches import search_plan
from perstep.pipeline.slots import Slot, labelled_apart, slots_of
from perstep.pipeline.stages import (
    RemoteJudge,
    make_stage,
    objectives,
    rollout_stage,
    warn_of_unread,
)
from perstep.search.driver import play_by_search
from perstep.trainer.context import Context, Stage

_OF_A_RUN = TrainSettings.model_fields.keys() - {"method", "judge"}


class Pipeline:
    """A method's settings are its parts' keyword arguments, and each objective's weight by name.

    `key` reaches every part that takes it, and `STAGE.key` one. A model's are `MODEL.key`.
    """

    def __init__(self, recipe: Recipe, *, learns: bool, resources: Collection[str] = ()) -> None:
        """Without `learns`, the stages that need a live run are left out, and so is torch.

        A live judge stays all the same if all that it asks for is among the `resources`.
        """
        is_loss = ":" in recipe.name and ("objective", recipe.name) in recipe.stages[-1].parts
        if is_loss and not learns:
            raise InputError(f"{recipe.name} is a loss, which acts only in `train` and `compare`")
        self.recipe, self._learns = recipe, learns
        self._stages = [
            s for s in recipe.stages if learns or not (s.live or s.uses) or _can_judge(s, resources)
        ]
        self.slots = labelled_apart(
            slot for stage in self._stages for slot in slots_of(stage, recipe.settings)
        )
        self._shared = {"prompts": Setting(PromptTexts | None, recipe.settings.get("prompts"))}
        for name, spec in recipe.models.items() if learns else ():
            for key in _settings_of(spec):
                annotation = ModelSpec.model_fields[key].rebuild_annotation()
                default = recipe.settings.get(f"{name}.{key}", getattr(spec, key))
                self._shared[f"{name}.{key}"] = Setting(annotation, default)
        self.offered = {
            k: v for slot in self.slots for k, v in slot.settings.items()
        } | self._shared
        self.offered |= {
            f"{slot.label}.{key}": setting
            for slot in self.slots
            for key, setting in slot.settings.items()
            if key not in slot.fixed and f"{slot.label}.{key}" not in self._shared
        }
        self.run_defaults = self._run_defaults()

    @property
    def resources(self) -> set[str]:
        """What its stages ask of a context. One that asks for `rollouts` may branch."""
        return {name for slot in self.slots for name in slot.resources}

    @property
    def fixed_judges(self) -> list[str]:
        """The sources of those of its judges that do not learn with the policy."""
        return [s.name for s in self._stages if isinstance(s, JudgeStage) and not s.model]

    def choose(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return every setting's value: the given ones, checked, and the defaults.

        A setting is there as `key` if all its parts have one value, and else as each `STAGE.key`.
        """
        if strange := given.keys() - self.offered.keys():
            raise unknown("setting", min(strange), self.offered)
        chosen: dict[str, Any] = {}
        for key in dict.fromkeys(key for slot in self.slots for key in slot.settings):
            takers = [slot for slot in self.slots if key in slot.settings]
            free = [slot for slot in takers if key not in slot.fixed]
            values = {
                f"{slot.label}.{key}": _value(slot, key, given) for slot in free or takers[-1:]
            }
            first, *others = values.values()
            chosen |= {key: first} if all(other == first for other in others) else values
        return chosen | choose(self._shared, {k: given[k] for k in self._shared if k in given})

    def take(self, given: dict[str, Any]) -> dict[str, Any]:
        """Remove its own settings from `given`, and `choose` them. The device is the run's too."""
        own = [key for key in given if key in self.offered]
        return self.choose({key: given[key] if key == DEVICE else given.pop(key) for key in own})

    def setting_of(
        self, model: str, key: str, chosen: Mapping[str, Any], default: Any = None
    ) -> Any:
        """Return a setting as a model's objectives have it, or else as any other part does."""
        takers = [slot for slot in self.slots if key in slot.settings]
        own = [slot for slot in takers if slot.kind == "objective" and slot.stage.uses == model]
        return next((slot.values(chosen)[key] for slot in own or takers), default)

    def models(self, chosen: Mapping[str, Any]) -> dict[str, ModelSpec]:
        """Return the models that it trains besides the policy, with their chosen settings."""
        return {
            name: spec.model_copy(update={k: chosen[f"{name}.{k}"] for k in _settings_of(spec)})
            for name, spec in self.recipe.models.items()
        }

    def split_preprocessing(self) -> tuple[Self, Self]:
        """Cut it after its first stages that need no context, and so can be run ahead of time."""

        def stands_alone(stage: AnyStage) -> bool:
            is_plain = isinstance(stage, JudgeStage | TransformStage) and not (
                stage.uses or stage.live
            )
            return is_plain and not self.slots_in(stage)[0].resources

        return self._cut(stands_alone)

    def split_labelling(self) -> tuple[Self, Self]:
        """Cut it before the first stage that uses a model in training."""
        return self._cut(lambda stage: not stage.uses)

    def stages(
        self, chosen: Mapping[str, Any], context: Context, remote: RemoteJudge | None = None
    ) -> list[Stage]:
        """Return the stages after play, in order, each bound to what it needs of the context.

        `remote` runs the judges that need at most a frozen model.
        """
        if not self._learns and not self.recipe.trains_policy:
            raise InputError(
                f"{self.recipe.name} trains a reward model, with `perstep train --data LOG`. "
                "To score a log with the result, give --judge RUN."
            )
        steering = self.recipe.search[1] if self.recipe.search and self._learns else ()
        stages = []
        for stage in self._stages:
            if any(stage is judge for judge in steering):
                continue
            if isinstance(stage, LearnStage) and not context.learners:
                continue
            if made := make_stage(self.slots_in(stage), chosen, context, remote):
                stages.append(made)
        if context.learners and any(isinstance(stage, LearnStage) for stage in self._stages):
            stages.append(partial(warn_of_unread, self.slots))
        return stages

    def rollout_stages(self, chosen: Mapping[str, Any], context: Context) -> list[Part]:
        """Return the stages that have a say in play, outermost first."""
        slots = [slot for slot in self.slots if slot.kind == "rollout"]
        stages = [rollout_stage(slot, chosen, context) for slot in slots]
        if not self.recipe.search:
            return stages
        rollouts = context.get("rollouts")
        policy = rollouts.policy.eager()
        plan = search_plan(self.slots, chosen, policy, rollouts.settings, context)
        return [*stages, partial(play_by_search, plan, policy)]

    def first_objectives(self, chosen: Mapping[str, Any], model: str) -> list[tuple[float, Part]]:
        """Return the weighted objectives of its first stage, if that trains this model."""
        stages = (s for s in self._stages[:1] if isinstance(s, LearnStage) and s.learn == model)
        return objectives(slot.bind(chosen, Context()) for s in stages for slot in self.slots_in(s))

    def slots_in(self, stage: AnyStage) -> list[Slot]:
        """Return the parts of one of its stages."""
        return [slot for slot in self.slots if slot.stage is stage]

    def only(self, kind: str) -> Slot:
        """Return its part of a kind of which it has one: a search, or an optimiser."""
        return next(slot for slot in self.slots if slot.kind == kind)

    def _run_defaults(self) -> dict[str, Any]:
        defaults = {}
        for name, value in self.recipe.settings.items():
            if name in self.offered and name not in self._shared and "." in name:
                raise InputError(
                    f"the recipe {self.recipe.name} sets {name}: put that in its stage"
                )
            if name in self.offered:
                continue
            if name in _OF_A_RUN:
                defaults[name] = value
            elif self._learns:
                known = {*self.offered, *_OF_A_RUN}
                raise unknown(f"setting of the recipe {self.recipe.name}:", name, known)
            else:  # it may be of a stage that is left out
                warn_of_slips([name], self.offered, f"the recipe {self.recipe.name}")
        return defaults

    def _cut(self, leads: Callable[[AnyStage], bool]) -> tuple[Self, Self]:
        first, rest = copy(self), copy(self)
        first._stages = list(takewhile(leads, self._stages))
        rest._stages = self._stages[len(first._stages) :]
        return first, rest


def _value(slot: Slot, key: str, given: Mapping[str, Any]) -> Any:
    name = f"{slot.label}.{key}" if f"{slot.label}.{key}" in given else key
    if key in slot.fixed and name not in given and slot.settings[key].default is Parameter.empty:
        return None
    return choose({name: slot.settings[key]}, {name: given[name]} if name in given else {})[name]


def _settings_of(spec: ModelSpec) -> list[str]:
    """A language model has no readout to set."""
    fixed = RewardSettings.model_fields if spec.kind == "language" else {"kind", "heads", "average"}
    return sorted(ModelSpec.model_fields.keys() - fixed)


def _can_judge(stage: AnyStage, resources: Collection[str]) -> bool:
    """The critic reads what a run is learning, and so has nothing to read on a log."""
    if not resources or not isinstance(stage, JudgeStage) or stage.judge == CRITIC:
        return False
    return set(resources_of(find_part("judge", stage.judge))) <= set(resources)
