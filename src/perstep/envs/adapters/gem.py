"""The games of GEM (`gem-llm`)."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from functools import cache
from typing import Any, ClassVar, Self

from perstep.core.errors import InputError, needs_extras
from perstep.core.steps import strip_reasoning
from perstep.envs.adapters import games
from perstep.envs.adapters.episode_rng import EpisodeRNG
from perstep.envs.base import Result, Start, require_no_tasks, seed_of

_GAMES = "gem.envs.game_env."
_OURS = {
    "gem.envs.code_env": "--env code --set env.data={dataset_name}",
    "gem.envs.math_env": "--env math --set env.data={dataset_name}",
    "gem.envs.qa_env": "--env search --set env.data={dataset_name}",
    "gem.envs.reasoning_gym": "--env reasoning-gym --set env.id={name}",
}


class Gem:
    """A game that GEM registers, or an environment that the user has registered with it."""

    defaults: ClassVar[dict[str, Any]] = {"max_steps": 100}

    def __init__(self, id: str, kwargs: dict[str, Any] | None = None) -> None:
        self._id, self._kwargs = id, kwargs or {}
        self._earned = 0.0

    def preflight(self, tasks: Sequence[Any]) -> None:
        require_no_tasks(tasks, "GEM")
        self.reset(seed=0, options={})

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        registration = _registration()
        games.require_known(self._id, registration.ENV_REGISTRY, "GEM")
        _require_game(registration.ENV_REGISTRY[self._id])
        self._dice = EpisodeRNG(seed)
        with games.making(self._id), games.alone(self._id):
            self._game = self._dice.call(registration.make, self._id, **deepcopy(self._kwargs))
            observation, info = self._dice.call(self._game.reset, seed=seed)
        if sample := options.get("sample"):
            self._dice = EpisodeRNG(seed_of(seed, sample))
        reference = games.reference_in(vars(self._game.unwrapped))
        return _shown(observation, info), self._standing() | {"reference": reference}

    def step(self, action: str) -> Result:
        observation, reward, ended, cut, info = self._dice.call(
            self._game.step, strip_reasoning(action)
        )
        self._earned += float(reward)
        success = bool(ended and self._is_win(observation))
        shown = observation if ended or cut else _shown(observation, info)
        ended = ended and (success or not cut)  # at its limit, GEM sets both
        return shown, float(reward), ended, cut, self._standing() | {"success": success}

    def fork(self, seed: int) -> Self:
        twin = deepcopy(self)
        twin._dice = EpisodeRNG(seed)
        return twin

    def _is_win(self, observation: str) -> bool:
        """GEM's games pay for progress in many ways, and tell a win only in words."""
        if type(self._game).__module__.startswith(_GAMES):
            return observation.startswith("Congratulations")
        return round(self._earned, 9) >= 1

    def _standing(self) -> dict[str, Any]:
        return {"state": games.fingerprint(vars(self._game.unwrapped))}


def _shown(observation: str, info: dict[str, Any]) -> str:
    return "\n".join(
        filter(None, [info.get("prefix"), observation.rstrip("\n"), info.get("suffix")])
    )


def _require_game(spec: Any) -> None:
    """GEM's other environments run the model's code with no sandbox, or hold no task out."""
    module = str(spec.entry_point).partition(":")[0]
    if module.startswith("gem.") and not module.startswith(_GAMES):
        advice = f": use {_OURS[module].format_map(spec.kwargs)}" if module in _OURS else ""
        raise InputError(f"{spec.id} is not one of GEM's games{advice}")


@cache
def _registration() -> Any:
    """Import GEM, which turns on all logging for the process unless some is set up already."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        with needs_extras():
            from gem.envs import registration
    finally:
        logging.root.removeHandler(placeholder)
    return registration
