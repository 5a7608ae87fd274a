"""The methods of a comparison: their names, their settings, and what makes them comparable."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from perstep.config.flat import flatten
from perstep.config.resolve import Config, pipeline_of, resolve
from perstep.core.data import POLICY
from perstep.core.episode import canonical
from perstep.core.errors import InputError, needs_extras
from perstep.core.loading import part_name
from perstep.core.protocols import Part
from perstep.core.settings import TrainSettings
from perstep.pipeline.slots import Slot

SPAN = 4  # tuning tries learning rates from this many times below a given one to as many above


class Contestant(NamedTuple):
    """A method under a name, with all the settings of its runs but the seed."""

    name: str
    settings: dict[str, Any]

    @property
    def folder(self) -> str:
        return re.sub(r"[^\w+=-]+", "_", self.name)


def contestants(
    methods: Sequence[str | Part] | Mapping[str, Mapping[str, Any]],
    shared: Mapping[str, Any],
    same_loss: bool,
) -> list[Contestant]:
    """Give each method the shared settings that it takes, then any common loss, then its own."""
    named = list(methods.items()) if isinstance(methods, Mapping) else list(map(_named, methods))
    own = [Contestant(name, flatten({"method": name, **settings})) for name, settings in named]
    if len({entry.folder.casefold() for entry in own}) < len(own):
        raise InputError("two of the methods have the same name")
    offered = [_offered({**shared, **entry.settings}) for entry in own]
    of_some = set().union(*offered)
    entries = [
        Contestant(name, _usable(shared, takes, of_some) | settings)
        for (name, settings), takes in zip(own, offered, strict=True)
    ]
    default = {**shared, "method": TrainSettings.model_fields["method"].default}
    usual = resolve(TrainSettings, _usable(default, _offered(default), of_some))
    size = usual.settings.model_dump(include={"tasks", "updates"})
    entries = [Contestant(name, size | settings) for name, settings in entries]
    return _with_loss_of(usual, entries) if same_loss else entries


def trials_of(
    entry: Contestant, count: int, choices: Mapping[str, Sequence[Any]]
) -> list[dict[str, Any]]:
    """Return `count` changes of settings: each combination of its choices, at several rates."""
    takes = _offered(entry.settings) | TrainSettings.model_fields.keys()
    own = {key: values for key, values in choices.items() if key in takes}
    options = [dict(zip(own, values, strict=True)) for values in product(*own.values())]
    if not options or count % len(options):
        raise InputError(
            f"{entry.name} has {len(options)} combinations to tune, and trials must be a multiple"
        )
    if count == len(options):
        return options
    rates = np.geomspace(*_range_of_rates(entry), count // len(options))
    return [{"learning_rate": float(f"{rate:.3g}")} | o for o in options for rate in rates]


def _range_of_rates(entry: Contestant) -> tuple[float, float]:
    """Without a rate to go by, span the defaults for free text and for choices."""
    with needs_extras():
        from perstep.trainer.learner import FREE_TEXT_SHARE, learning_rate

    settings = resolve(TrainSettings, entry.settings).settings
    if settings.learning_rate:
        return settings.learning_rate / SPAN, settings.learning_rate * SPAN
    for_choices = learning_rate(settings.model_copy(update={"learning_rate": None}), [])
    return for_choices * FREE_TEXT_SHARE / 2, for_choices * 2


def require_tunable(entries: Sequence[Contestant], choices: Mapping[str, Any]) -> None:
    known = set(TrainSettings.model_fields).union(*(_offered(e.settings) for e in entries))
    if strange := choices.keys() - (known - {"method", "seed", "learning_rate"}):
        raise InputError(f"cannot tune {min(strange)}: it is not a choice of any of these methods")


def short_name(method: str) -> str:
    """Return a method's name without the path of its file."""
    return Path(method.rpartition(":")[2]).name.removesuffix(".toml")


def _named(method: str | Part) -> tuple[str, dict[str, Any]]:
    return short_name(name := part_name(method)), {"method": name}


def _usable(shared: Mapping[str, Any], takes: set[str], of_some: set[str]) -> dict[str, Any]:
    """Leave out the settings that are only for other methods. A misspelt one stays."""
    return {key: value for key, value in shared.items() if key in takes or key not in of_some}


def _offered(settings: Mapping[str, Any]) -> set[str]:
    given = {"method": settings["method"], "judge": settings.get("judge")}
    return set(pipeline_of(TrainSettings, given)[0].offered)


def _with_loss_of(usual: Config[TrainSettings], entries: list[Contestant]) -> list[Contestant]:
    """Give each policy gradient the usual settings, unless only they tell two recipes apart."""
    loss = {k: v for slot in _loss(usual) for k, v in slot.values(usual.method_settings).items()}
    configs = [resolve(TrainSettings, entry.settings) for entry in entries]
    recipes = {(_all_but_loss(config), config.settings.method) for config in configs}
    changed = []
    for (name, settings), config in zip(entries, configs, strict=True):
        alike = sum(rest == _all_but_loss(config) for rest, _ in recipes)
        slots = _loss(config)
        applies = alike == 1 and any(slot.name == "policy_gradient" for slot in slots)
        keys = {key for slot in slots for key in slot.settings} if applies else set()
        if "entropy" in settings:
            keys.discard("explore")  # a bonus that is asked for is for all tokens
        common = {key: value for key, value in loss.items() if key in keys and value is not None}
        passes = usual.settings.model_dump(include={"epochs", "minibatches"}) if applies else {}
        changed.append(Contestant(name, common | passes | settings))
    return changed


def _loss(config: Config[TrainSettings]) -> list[Slot]:
    assert config.method
    return [s for s in config.method.slots if s.kind == "objective" and s.stage.uses == POLICY]


def _all_but_loss(config: Config[TrainSettings]) -> str:
    assert config.method
    others = (slot for slot in config.method.slots if slot.kind != "objective")
    return canonical([[s.name, repr(s.values(config.method_settings))] for s in others])
