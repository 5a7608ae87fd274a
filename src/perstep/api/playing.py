"""Turns a checked configuration into what plays episodes. Only a local model imports torch."""

from typing import TYPE_CHECKING, Any

from perstep.config import Config
from perstep.errors import needs_extras
from perstep.parts import Policy
from perstep.policies.server import is_server
from perstep.rollout.groups import Rollouts
from perstep.settings import RunSettings

if TYPE_CHECKING:
    from perstep.engine.core import Engine


def policy_of(settings: RunSettings, engine: "Engine | None" = None) -> Policy:
    """Return the policy on `engine`, or else on the server or local model that is configured."""
    if engine is None and is_server(settings.model):
        from perstep.policies.server.client import connect
        from perstep.policies.server.policy import ServerPolicy

        return ServerPolicy(connect(settings.model), settings)
    with needs_extras():
        from perstep.engine.core import Engine
        from perstep.policies.local import LocalPolicy
    return LocalPolicy(engine or Engine.load(settings), settings)


def rollouts_of(config: Config[Any], engine: "Engine | None" = None) -> Rollouts:
    """Return what plays the configured environment with the policy of `policy_of`."""
    policy = policy_of(config.settings, engine)
    env = config.env if len(config.env) > 1 else config.env["name"]
    return Rollouts(policy, config.make_env, env, config.settings, f"{config.fingerprint()}/")
