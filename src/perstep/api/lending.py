"""The models and the environment that judges borrow when they work on a log."""

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from perstep.api.playing import rollouts_of
from perstep.config import gather, resolve
from perstep.errors import needs_extras
from perstep.parts import Part
from perstep.policies.chat import open_chat
from perstep.policies.server import is_server, require_local
from perstep.recipes.method import Lenders
from perstep.rollout.groups import Rollouts
from perstep.settings import ModelSettings, RunSettings

if TYPE_CHECKING:
    from perstep.engine.core import Engine


def take_lenders(given: dict[str, Any]) -> Lenders:
    """Take the settings of the model, and of the environment if one is named, out of `given`."""
    kind = RunSettings if "env" in given else ModelSettings
    ours = [key for key in given if key in kind.model_fields or key.partition(".")[0] == "env"]
    taken = {key: given.pop(key) for key in ours}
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
        rows, held_out = config.rows()
        data = dict(rows) | {f"held-out/{name}": row for name, row in held_out}
        playing = rollouts_of(config, None if is_server(settings.model) else engine())
        return replace(playing, task_data=data)

    lenders: dict[str, Part] = {"rollouts": rollouts} if config else {}
    if "model" in taken:
        lenders |= {"engine": engine, "chat": lambda: open_chat(settings.model)}
    return lenders
