"""Any Gymnasium environment whose actions can be listed or are text."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from itertools import product
from typing import Any, ClassVar, Self

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import EzPickle

from perstep.core.errors import InputError
from perstep.core.steps import strip_reasoning
from perstep.envs import hooks
from perstep.envs.adapters import games
from perstep.envs.adapters.classics import CLASSICS
from perstep.envs.adapters.episode_rng import EpisodeRNG
from perstep.envs.base import Result, Start, seed_of

MAX_ACTIONS = 1000
MAX_NUMBERS = 256


class Gymnasium:
    """Observations are told in words or as JSON, and actions are chosen by name."""

    defaults: ClassVar[dict[str, Any]] = {"history": 0, "max_steps": 500}

    def __init__(
        self,
        id: str,
        kwargs: dict[str, Any] | None = None,
        actions: list[str] | None = None,
        describe: hooks.Hook | None = None,
        system: str | None = None,
    ) -> None:
        self._id, self._kwargs, self._names, self._system = id, kwargs or {}, actions, system
        self._describe = hooks.loaded(describe, "describer") if describe else None
        self._env: Any = None
        self._earned = 0.0
        self._turns = self._wasted = 0

    def preflight(self, tasks: Sequence[Any]) -> None:
        if odd := [task for task in tasks if not isinstance(task, dict)]:
            raise InputError(f"env.data: a task is the `options` of reset, not {odd[0]!r:.60}")
        try:
            self.reset(seed=0, options={"task": tasks[0] if tasks else None})
        finally:
            self.close()

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        self._env = env = EpisodeRNG(seed).call(make, self._id, deepcopy(self._kwargs))
        inner = type(env.unwrapped)
        is_own = inner.__module__.startswith("gymnasium.")
        self._classic = classic = CLASSICS.get(inner.__name__) if is_own else None
        self._moves = _moves(env, self._names or (classic.actions if classic else None))
        self._seed, self._dice = seed, EpisodeRNG(seed)
        observation, info = self._dice.call(env.reset, seed=seed, options=options.get("task"))
        if sample := options.get("sample"):
            self._dice = redraw(env, seed_of(seed, sample))
        goal = self._system or (classic.goal if classic else f"Earn a high reward in {self._id}.")
        self._menu = f"Reply with one action: {', '.join(self._moves)}." if self._moves else ""
        seen = self._look(observation, info)
        return self._view, seen | {"system": f"{goal} {self._menu}".strip()}

    def step(self, action: str) -> Result:
        self._turns += 1
        if (move := self._move(action)) is None:
            self._wasted += 1
            return f"{self._view}\n{self._menu}", 0.0, False, False, self._no_move()
        observation, reward, ended, cut, info = self._dice.call(self._env.step, move)
        self._earned += float(reward)
        seen = self._look(observation, info) | {"success": self._is_won(reward, ended, info)}
        return self._view, float(reward), bool(ended), bool(cut), seen

    def wrap_up(self) -> dict[str, Any]:
        """Charge for the replies that named no action."""
        cost = cost_of_stalling(self._env, self._dice, self._seed, self._wasted)
        return charged(cost, self._turns)

    @property
    def fork(self) -> Callable[[int], Self] | None:
        """None where a copy would start afresh, as in Box2D and Atari: these are replayed."""
        return None if self._env and isinstance(self._env.unwrapped, EzPickle) else self._fork

    def close(self) -> None:
        if self._env is not None:
            self._env.close()

    def _fork(self, seed: int) -> Self:
        twin, table = copy(self), getattr(self._env.unwrapped, "P", None) if self._classic else None
        twin._env = deepcopy(self._env, {id(table): table})  # the transitions are large, and fixed
        twin._dice = redraw(twin._env, seed)
        return twin

    def _move(self, action: str) -> Any:
        """A server need not keep to the choices, so the last action that it names is taken."""
        action = strip_reasoning(action)
        if not self._moves:
            return action
        if action in self._moves:
            return self._moves[action]
        folded = {name.lower(): move for name, move in self._moves.items()}
        names = "|".join(map(re.escape, sorted(folded, key=len, reverse=True)))
        named = re.findall(rf"(?<!\w)({names})(?!\w)", action.lower())
        return folded[named[-1]] if named else None

    def _no_move(self) -> dict[str, Any]:
        return {"state": self._state, "valid": False, "feedback": "The reply names no action."}

    def _look(self, observation: Any, info: dict[str, Any]) -> dict[str, Any]:
        describe = self._describe or (self._classic.describe if self._classic else as_text)
        self._view = self._dice.call(describe, observation, self._env.unwrapped)
        if not isinstance(self._view, str):
            raise InputError(f"env.describe must return text, not {self._view!r:.60}")
        mask = np.asarray(info.get("action_mask", ()))
        is_masked = mask.shape == (len(self._moves),) and np.any(mask)
        choices = [name for i, name in enumerate(self._moves) if not is_masked or mask[i]]
        return {"state": self._state, "choices": choices or None} | ({"info": info} if info else {})

    @property
    def _state(self) -> str | None:
        """Only Gymnasium's own classics, in our words, are known to show all that matters."""
        if not self._classic or self._describe:
            return None
        return f"{self._view}\nWasted turns: {self._wasted}" if self._wasted else self._view

    def _is_won(self, reward: float, ended: bool, info: dict[str, Any]) -> bool | None:
        if self._classic and self._classic.won_at_end:
            info = {"success": ended} | info
        return is_won(self._env, self._earned, reward, ended, info)


def redraw(env: Any, seed: int) -> EpisodeRNG:
    """Draw the environment's later chance from `seed`, and return the dice to call it with."""
    env.unwrapped.np_random = np.random.default_rng(seed)
    return EpisodeRNG(seed)


def cost_of_stalling(env: Any, dice: EpisodeRNG, seed: int, moves: int) -> float:
    """Make the moves that an agent left unmade, at random, and return what they lose, or 0.

    Where moves cost, not moving would otherwise beat every attempt.
    """
    total = 0.0
    if moves:
        env.action_space.seed(seed)
    for _ in range(moves):
        _, reward, ended, cut, _ = dice.call(env.step, env.action_space.sample())
        total += float(reward)
        if ended or cut:
            break
    return min(total, 0.0)


def charged(cost: float, turns: int) -> dict[str, Any]:
    """Return an `info` that puts a cost on the last step, whose own reward became the outcome."""
    return {"remarks": [{"step": turns - 1, "reward": cost}]} if cost and turns else {}


def is_won(
    env: Any, earned: float, reward: float, ended: bool, info: dict[str, Any]
) -> bool | None:
    """Return the environment's verdict. Without any, to end on the only reward is to win."""
    if (told := info.get("is_success", info.get("success"))) is not None:
        return bool(told)
    if (threshold := getattr(env.spec, "reward_threshold", None)) is not None:
        return bool(earned >= threshold)
    return True if ended and reward > 0 and earned == float(reward) else None


def as_text(observation: Any, env: Any = None) -> str:
    """Return text as it is, and numbers as JSON with four significant digits."""
    if isinstance(observation, str):
        return observation
    if (count := _count(observation)) > MAX_NUMBERS:
        raise InputError(
            f"an observation has {count:,} numbers, too many to read as text (over {MAX_NUMBERS}). "
            "Put it in words with a function of (observation, env): --set env.describe=file.py:name"
            ", or show it with --env control --set env.sees=picture"
        )
    return json.dumps(_rounded(observation), ensure_ascii=False)


def _count(value: Any) -> int:
    items = list(value.values()) if isinstance(value, Mapping) else value
    return sum(map(_count, items)) if isinstance(items, list | tuple) else int(np.size(value))


def _rounded(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value


def make(id_: str, kwargs: dict[str, Any]) -> Any:
    try:
        with games.making(id_):
            return gymnasium.make(id_, disable_env_checker=True, **kwargs)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"Gymnasium cannot make {id_}: {error}") from error


def _moves(env: Any, names: Sequence[str] | None) -> dict[str, Any]:
    """Return each action under its name, or none where actions are free text."""
    if isinstance(env.action_space, spaces.Text):
        if names:
            raise InputError("env.actions has no use where actions are free text")
        return {}
    moves = _listed(env.action_space)
    meanings = getattr(env.unwrapped, "get_action_meanings", list)
    names = names or meanings() or [" ".join(map(str, np.ravel(move))) for move in moves]
    if not len(set(names)) == len(names) == len(moves):
        raise InputError(
            f"env.actions must give {len(moves)} different names, in the space's order"
        )
    return dict(zip(names, moves, strict=True))


def _listed(space: Any) -> list[Any]:
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), dtype=np.int8)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        raise InputError(f"the actions are {space}, which cannot be listed: they must be discrete")
    sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
    if math.prod(sizes) > MAX_ACTIONS:
        raise InputError(f"the actions are {space}, too many to list (over {MAX_ACTIONS:,})")
    moves = np.array(list(product(*map(range, sizes)))) + np.ravel(space.start)
    if isinstance(space, spaces.Discrete):
        return list(moves.ravel().tolist())
    return [move.astype(space.dtype).reshape(space.shape) for move in moves]
