"""A part in its place in a recipe, with its own settings. Only here is a part given arguments."""

import inspect
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from perstep.core.arguments import RESOURCES, Setting, choose, settings_of
from perstep.core.errors import InputError, unknown
from perstep.core.loading import Location
from perstep.core.protocols import Part
from perstep.core.registry import find_part, short_name
from perstep.models.loading import open_model
from perstep.models.masking import masking
from perstep.pipeline.recipe import AnyStage, CreditStage, JudgeStage, LearnStage, SearchStage
from perstep.search.core import SearchSettings
from perstep.trainer.context import Context

_COMES_FROM = {
    "memory": "`perstep train`",
    "engine": "a local --model",
    "rollouts": "--env and --model",
    "chat": "a --model or a judge_model",
}
_OF_A_JUDGE_MODEL = {
    "judge_model": Setting(Location | None, None),
    "keep_credentials": Setting(bool | None, None),
}


@dataclass(frozen=True)
class Slot:
    """One use of a part. Its setting `key` is also called `label.key`, which reaches no other part.

    Attributes:
        parameters: Those of the function after its inputs: settings, and resources.
        settings: What a user can set, with this stage's defaults. Some are the stage's to read.
    """

    stage: AnyStage
    kind: str
    name: str
    label: str
    function: Part
    parameters: Mapping[str, Setting]
    settings: Mapping[str, Setting]

    @property
    def fixed(self) -> Mapping[str, Any]:
        """The arguments that nothing overrides."""
        return self.stage.settings if isinstance(self.stage, JudgeStage) else {}

    @property
    def resources(self) -> list[str]:
        """What the part asks of the context."""
        return [name for name in RESOURCES if name in self.parameters]

    def values(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """Return this part's settings, from those that were chosen for the whole pipeline."""
        own = {key: chosen.get(f"{self.label}.{key}", chosen.get(key)) for key in self.settings}
        return own | dict(self.fixed)

    def bind(self, chosen: Mapping[str, Any], context: Context) -> "BoundPart":
        """Return the part with its arguments. A resource whose default is None may be missing."""
        values, context = self.values(chosen), context.of_model(self.stage.uses)
        if judge_model := values.get("judge_model"):
            context = replace(context, chat=partial(open_model, judge_model))
        arguments = {key: value for key, value in values.items() if key in self.parameters}
        for name in self.resources:
            if name in context.resources:
                arguments[name] = context.get(name)
            elif self.parameters[name].default is not None:
                raise InputError(f"{self.name} needs {_COMES_FROM[name]}")
        if "chat" in arguments:
            arguments["chat"] = masking(arguments["chat"], values["keep_credentials"])
        return BoundPart(self, partial(self.function, **arguments), values)


class BoundPart(NamedTuple):
    """A part with all its arguments but its inputs, and the values of its slot's settings."""

    slot: Slot
    call: "partial[Any]"
    values: Mapping[str, Any]


def slots_of(stage: AnyStage, defaults: Mapping[str, Any]) -> list[Slot]:
    """Load a stage's parts. Its own arguments come before the recipe's `defaults`."""
    slots = [_slot(stage, kind, name) for kind, name in stage.parts]
    if isinstance(stage, CreditStage) and stage.shaping:
        shaping, estimator = slots
        slots = [shaping, _without_signal(estimator) if "signal" in shaping.settings else estimator]
    offered = {key: setting for slot in slots for key, setting in slot.settings.items()}
    if strange := {*stage.arguments, *slots[0].fixed} - offered.keys():
        known = {*offered, *type(stage).model_fields} - {"arguments"}
        raise unknown(f"key of the stage {slots[-1].label}:", min(strange), known)
    _checked(offered, slots[0].fixed)
    return [
        _with_defaults(slot, {**defaults, **_checked(slot.settings, stage.arguments)})
        for slot in slots
    ]


def labelled_apart(slots: Iterable[Slot]) -> list[Slot]:
    """Number the later slots that share a label: `rubric`, `rubric_2`, and so on."""
    seen, apart = Counter[str](), []
    for slot in slots:
        seen[slot.label] += 1
        number = seen[slot.label]
        apart.append(slot if number == 1 else replace(slot, label=f"{slot.label}_{number}"))
    return apart


def _slot(stage: AnyStage, kind: str, name: str) -> Slot:
    function = find_part(kind, name)
    label = stage.name if isinstance(stage, JudgeStage) else short_name(kind, name)
    parameters = settings_of(function, _inputs(kind, name, function))
    settings = {key: setting for key, setting in parameters.items() if key not in RESOURCES}
    if "chat" in parameters:
        settings |= _OF_A_JUDGE_MODEL
    if isinstance(stage, LearnStage):
        settings[label] = Setting(Annotated[float, Field(ge=0)], stage.objectives[name])
    elif isinstance(stage, SearchStage):
        fields = SearchSettings.model_fields.items()
        settings |= {key: Setting(f.rebuild_annotation(), f.default) for key, f in fields}
    elif isinstance(stage, CreditStage) and stage.rewards and kind == "credit":
        settings["judge_scale"] = Setting(float | list[float], 0.1)
    return Slot(stage, kind, name, label, function, parameters, settings)


def _without_signal(estimator: Slot) -> Slot:
    """Where the shaping reads the signal, the estimator must not add it a second time."""
    left = {key: s for key, s in estimator.settings.items() if key not in ("signal", "missing")}
    return replace(estimator, settings=left)


def _inputs(kind: str, name: str, function: Part) -> int:
    """Return how many arguments a part is called with, having checked that it is of its kind."""
    if kind == "objective":
        if list(settings_of(function))[1:2] != ["engine"]:
            raise InputError(f"{name} is no objective: put @perstep.token_loss above it")
        return 2
    if kind == "search" and inspect.isclass(function):
        return 2
    if kind == "search" and not inspect.iscoroutinefunction(function):
        raise InputError(f"the search {name} must be an `async def`")
    return 1


def _checked(offered: Mapping[str, Setting], given: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in given.items() if key in offered}
    return choose({key: offered[key] for key in own}, own)


def _with_defaults(slot: Slot, defaults: Mapping[str, Any]) -> Slot:
    settings = {
        key: setting._replace(default=defaults.get(key, setting.default))
        for key, setting in slot.settings.items()
    }
    return replace(slot, settings=settings)
