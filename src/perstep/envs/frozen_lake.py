"""Gymnasium's FrozenLake on random maps, told in short text."""

from copy import copy
from typing import Annotated, Any, ClassVar, Self, SupportsFloat, TypeAlias

import numpy as np
from gymnasium.envs.toy_text import FrozenLakeEnv
from numpy.typing import NDArray
from pydantic import Field
from scipy.ndimage import label

MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}  # Gymnasium's order
SYSTEM = "Walk to the goal. Never step into a hole."

_Result: TypeAlias = tuple[str, float, bool, bool, dict[str, Any]]


class FrozenLake:
    """Reach the goal. The agent is told its direction, and which neighbouring tiles are holes."""

    defaults: ClassVar[dict[str, Any]] = {"history": 0, "updates": 120, "eval_every": 30}

    def __init__(
        self,
        size: Annotated[int, Field(ge=3, le=64)] = 5,
        holes: Annotated[float, Field(ge=0, le=0.6)] = 0.2,
        slippery: bool = False,
    ) -> None:
        self.size, self.holes, self.slippery = size, holes, slippery

    def reset(self, *, seed: int, options: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        self.map = random_map(np.random.default_rng(seed), self.size, self.holes)
        rows = ["".join(row) for row in self.map]
        self.lake = FrozenLakeEnv(desc=rows, is_slippery=self.slippery)
        tile, _ = self.lake.reset(seed=seed)
        self.lake.np_random = np.random.default_rng([seed, options.get("sample", 0), 1])
        info = {"system": SYSTEM, "choices": list(MOVES), "state": tile, "reference": rows}
        return self._view(tile), info

    def step(self, action: str) -> _Result:
        tile, reward, ended, _, _ = self.lake.step(list(MOVES).index(action))
        return self._result(tile, reward, ended)

    def transitions(self, state: int, action: str) -> list[tuple[float, _Result]]:
        """Return all that `step` could return in a state, each with its chance."""
        listed = self.lake.P[state][list(MOVES).index(action)]
        return [(chance, self._result(*outcome)) for chance, *outcome in listed]

    def fork(self, seed: int) -> Self:
        """Return the lake as it stands, with its later slips drawn from `seed`."""
        twin = copy(self)
        twin.lake = copy(self.lake)
        twin.lake.np_random = np.random.default_rng(seed)
        return twin

    def _result(self, tile: int, reward: SupportsFloat, ended: bool) -> _Result:
        ending = "You reach the goal." if reward else "You fall into a hole."
        return ending if ended else self._view(tile), float(reward), ended, False, {"state": tile}

    def _view(self, tile: int) -> str:
        here = np.array(divmod(tile, self.size))
        to_goal = np.argwhere(self.map == "G")[0] - here
        fenced = np.pad(self.map, 1)
        goal = [name for name, move in MOVES.items() if to_goal @ move > 0]
        holes = [name for name, move in MOVES.items() if fenced[tuple(here + 1 + move)] == "H"]
        return f"Holes: {' '.join(holes) or 'none'}. Goal: {' '.join(goal)}."


def random_map(rng: np.random.Generator, size: int, holes: float) -> NDArray[np.str_]:
    """Return a map whose goal can be reached, and is at least three moves from the start."""
    while True:
        tiles = rng.choice(["F", "H"], (size, size), p=[1 - holes, holes])
        start, goal = map(tuple, rng.integers(size, size=(2, 2)))
        tiles[start], tiles[goal] = "S", "G"
        islands, _ = label(tiles != "H")
        if islands[start] == islands[goal] and np.abs(np.subtract(start, goal)).sum() >= 3:
            return tiles
