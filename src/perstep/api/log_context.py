"""The models and the environment that judges use when they work on a log."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from perstep.api.rollouts import rollouts_of
from perstep.config.flat import gather
from perstep.config.resolve import resolve
from perstep.core.arguments import DEVICE
from perstep.core.errors import InputError, needs_extras, unknown
from perstep.core.settings import ModelSettings, RunSettings
from perstep.formats.reading import ReadSettings
from perstep.models.loading import open_model
from perstep.models.server import is_server, require_local
from perstep.models.usage import metered
from perstep.rollout.groups import Rollouts
from perstep.trainer.context import Context

if TYPE_CHECKING:
    from perstep.engine.core import Engine


@contextmanager
def log_context(given: dict[str, Any], dry_run: bool = False) -> Iterator[Context]:
    """Take the model, the environment and the budget out of `given`, and keep to the budget."""
    budget = RunSettings.checked({"max_cost": given.pop("max_cost", None)})
    if dry_run and not is_server(str(given.get("judge_model", given.get("model")))):
        raise InputError("--dry-run estimates what a server would be asked: give one as --model")
    with metered(budget.max_cost, dry_run=dry_run):
        yield _take_context(given)


def own_settings(
    given: Mapping[str, Any], offered: Collection[str], context: Context
) -> dict[str, Any]:
    """Return what `log_context` left for the parts, and reject a setting that none of them has."""
    own = dict(given)
    if DEVICE not in offered and own.pop(DEVICE, None) and not context.resources:
        raise InputError(f"{DEVICE} is a setting of --model, which is not given")
    if strange := set(own) - set(offered):
        taken = (*ReadSettings.model_fields, "model", "env", "max_cost")
        raise unknown("setting", min(strange), {*offered, *taken})
    return own


def _take_context(given: dict[str, Any]) -> Context:
    """Take the settings of the model, and of the environment if one is named, out of `given`."""
    kind = RunSettings if "env" in given else ModelSettings
    ours = [key for key in given if key in kind.model_fields or key.partition(".")[0] == "env"]
    taken = {key: given[key] if key == DEVICE else given.pop(key) for key in ours}
    if (unused := taken.keys() - {DEVICE}) and not taken.keys() & {"model", "env"}:
        owner = "--env" if "." in min(unused) else "--model"
        raise InputError(f"{min(unused)} is a setting of {owner}, which is not given")
    config = resolve(RunSettings, gather(None, taken)) if "env" in taken else None
    settings = config.settings if config else ModelSettings.checked(taken)

    @cache
    def engine() -> "Engine":
        require_local(settings.model, "this judge")
        with needs_extras():
            from perstep.engine.core import Engine
        return Engine.load(settings)

    @cache
    def rollouts() -> Rollouts:
        assert config
        data = config.task_data()
        playing = rollouts_of(config, None if is_server(settings.model) else engine())
        return replace(playing, task_data=data)

    context = Context(rollouts=rollouts if config else None)
    if "model" not in taken:
        return context
    return replace(context, engine=engine, chat=partial(open_model, settings.model, settings))
