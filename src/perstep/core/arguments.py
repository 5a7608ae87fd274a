"""A part's keyword arguments are its settings: reading them, and checking values for them."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError

from perstep.core.errors import InputError, explain, unknown
from perstep.core.protocols import Part


class Setting(NamedTuple):
    """A keyword argument of a part, which a user may set."""

    annotation: Any
    default: Any


def settings_of(part: Part, inputs: int = 0) -> dict[str, Setting]:
    """Return a part's settings: its named parameters after the first `inputs`."""
    try:
        signature = inspect.signature(part, eval_str=True)
    except NameError:  # an annotation that is imported only for type checkers
        signature = inspect.signature(part)
    return {
        p.name: Setting(Any if isinstance(p.annotation, str) else p.annotation, p.default)
        for p in list(signature.parameters.values())[inputs:]
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }


RESOURCES = ("engine", "rollouts", "chat", "memory")
DEVICE = "device"
"""The one setting of a run that a part may have too, to load a model of its own there."""


def resources_of(part: Part) -> list[str]:
    """Return what a stage's part asks of the context, by naming it after its first parameter."""
    return [name for name in settings_of(part, inputs=1) if name in RESOURCES]


def choose(
    offered: Mapping[str, Setting], given: Mapping[str, Any], prefix: str = ""
) -> dict[str, Any]:
    """Return a value for every setting: the given one, as the annotated type, or the default."""
    if misspelt := given.keys() - offered.keys():
        raise unknown("setting", prefix + min(misspelt), (prefix + known for known in offered))
    values = {name: setting.default for name, setting in offered.items()} | dict(given)
    for name, value in values.items():
        if value is inspect.Parameter.empty:
            raise InputError(f"setting {prefix}{name} has no default: give it a value")
        if name in given and offered[name].annotation is not inspect.Parameter.empty:
            values[name] = _checked(prefix + name, value, offered[name].annotation)
    return values


def _checked(name: str, value: Any, annotation: Any) -> Any:
    config = ConfigDict(
        allow_inf_nan=False, arbitrary_types_allowed=True, coerce_numbers_to_str=True
    )
    try:  # inside a tuple, since a model or a dataclass takes no config of ours
        return TypeAdapter(tuple[annotation], config=config).validate_python([value])[0]
    except ValidationError as error:
        raise InputError(f"setting {name}: {explain(error).partition(': ')[2]}") from error
