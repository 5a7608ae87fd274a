"""Turns a checked configuration into what plays episodes. Only a local model imports torch."""

from typing import TYPE_CHECKING, Any, cast

from perstep.config.resolve import Config
from perstep.core.errors import needs_extras
from perstep.core.settings import RunSettings, warn_if_reward
from perstep.models.base import Model, Policy
from perstep.models.server import is_server
from perstep.rollout.groups import Rollouts

if TYPE_CHECKING:
    from perstep.engine.core import Engine
    from perstep.models.server.client import Server


def server_of(settings: RunSettings) -> "Server | None":
    """Connect to the configured model, if it is a server's."""
    if not is_server(settings.model):
        return None
    from perstep.models.server.client import connect

    return connect(settings.model)


def policy_of(settings: RunSettings, model: "Engine | Server | None" = None) -> Model:
    """Return the policy of `model`, or else of the server or local model that is configured."""
    model = model or server_of(settings)
    if is_server(settings.model):
        from perstep.models.server.model import ServerModel

        return ServerModel(cast("Server", model), settings, settings)
    with needs_extras():
        from perstep.engine.core import Engine
        from perstep.models.local import LocalModel
    engine: Any = model or Engine.load(settings)
    if engine.has_words:
        warn_if_reward(settings.model, engine.readout)
        return LocalModel(engine, settings)
    from perstep.models.diffusion import DiffusionModel

    return DiffusionModel(engine, settings)


def rollouts_of(config: Config[Any], model: "Engine | Server | None" = None) -> Rollouts:
    """Return what plays the configured environment with the policy of `policy_of`."""
    return rollouts_with(config, policy_of(config.settings, model))


def rollouts_with(config: Config[Any], policy: Policy) -> Rollouts:
    env = config.env if len(config.env) > 1 else config.env["name"]
    return Rollouts(policy, config.make_env, env, config.settings, f"{config.fingerprint()}/")
