"""A file of skills, and a simulator that carries them out."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from gymnasium import spaces
from pydantic import Field

from perstep.core.errors import InputError, needs_extras, unknown
from perstep.core.loading import import_file
from perstep.envs.adapters.episode_rng import EpisodeRNG
from perstep.envs.adapters.games import fingerprint
from perstep.envs.adapters.gymnasium import cost_of_stalling, is_won, redraw
from perstep.envs.base import digest
from perstep.envs.commands import Command, CommandError

BUILTIN = {"minigrid": "perstep.envs.control.minigrid"}
MOST_MOVES = 10_000  # in one use of a skill
HORIZON = 1000  # the moves of an episode, in a simulator that names no limit of its own


def act(
    env: Any, action: int | list[float], repeat: Annotated[int, Field(ge=1, le=1000)] = 1
) -> Iterator[Any]:
    """Take one of the simulator's own actions, so many times."""
    space = env.action_space
    try:
        move = action if isinstance(space, spaces.Discrete) else np.asarray(action, space.dtype)
        fits = space.contains(move)
    except OverflowError:
        fits = False
    if not fits:
        raise ValueError(f"the action must lie in {space}")
    yield from [move] * repeat


class Skills:
    """Each public generator of a module is a skill. Its other functions are asked by name."""

    def __init__(self, name: str | None) -> None:
        self._module = _module(name) if name else None
        own = inspect.getmembers(self._module, inspect.isgeneratorfunction)
        self.all: dict[str, Callable[..., Any]] = {n: f for n, f in own if not n.startswith("_")}
        self.all = self.all or {"act": act}

    def ask(self, name: str, otherwise: Any, *arguments: Any) -> Any:
        function = getattr(self._module, name, None)
        return function(*arguments) if function else otherwise


def _module(name: str) -> Any:
    if name.endswith(".py"):
        return import_file(Path(name))
    if name not in BUILTIN:
        raise unknown("env.skills", name, BUILTIN, "Name your own as file.py.")
    with needs_extras():
        return importlib.import_module(BUILTIN[name])


class Robot:
    """A simulator in the middle of an episode.

    `earned` includes the stages' rewards, and `path` is a digest of all the moves so far.
    """

    def __init__(self, env: Any, seed: int, task: Any, skills: Skills, stage_reward: float) -> None:
        self.env, self._skills, self._stage_reward = env, skills, stage_reward
        self._seed, self._dice = seed, EpisodeRNG(seed)
        self.observation, _ = self._dice.call(env.reset, seed=seed, options=task)
        self.earned = self._own = 0.0
        self.ended = self.cut = False
        self.won: bool | None = None
        self.path, self._moves = "", 0
        self.stages: list[str] = list(skills.ask("stages", (), env.unwrapped))

    @property
    def is_over(self) -> bool:
        return self.ended or self.cut

    def redraw(self, seed: int) -> None:
        """Draw all later chance from `seed`."""
        self._dice = redraw(self.env, seed)

    def perform(self, command: Command) -> Any:
        """Carry out a skill, and return what it returns. One that fails raises `ValueError`."""
        skill = self._skills.all[command.name]
        moves = skill(self.env.unwrapped, **command.checked(skill, skip=1))
        for _ in range(MOST_MOVES):
            try:
                move = next(moves)
            except StopIteration as end:
                return end.value
            except ValueError as error:
                raise CommandError(str(error)) from error
            self._move(move)
            if self.is_over:
                return None
        raise InputError(f"the skill {command.name} did not end in {MOST_MOVES:,} moves")

    def abandon(self) -> float:
        """Let the simulator run to its end at random, and return what that loses, or 0."""
        horizon = getattr(self.env.spec, "max_episode_steps", None) or HORIZON
        return cost_of_stalling(self.env, self._dice, self._seed, max(horizon - self._moves, 0))

    def _move(self, move: Any) -> None:
        self.observation, reward, ended, cut, info = self._dice.call(self.env.step, move)
        self.path, self._moves = digest(self.path, fingerprint(move)), self._moves + 1
        new = [
            s for s in self._skills.ask("stages", (), self.env.unwrapped) if s not in self.stages
        ]
        self.stages += new
        self._own += float(reward)
        self.earned += float(reward) + self._stage_reward * len(new)
        self.ended, self.cut = bool(ended), bool(cut)
        self.won = is_won(self.env, self._own, reward, ended, info)
        if self.won is None and self.earned and not self._own:  # stages alone are no dense reward
            self.won = False
