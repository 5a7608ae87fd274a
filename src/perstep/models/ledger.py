"""What a run has spent over all its starts, and how many more episodes that leaves room for."""

import sys
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ValidationError

from perstep.core.errors import InputError, explain
from perstep.core.files import read_json

LEDGER = ".spent.json"  # its name in a run folder
GROWTH = 3  # a wave has at most so many times the episodes whose cost is known


class Ledger(BaseModel):
    """`spent` includes the most that the calls in flight could cost, in case the run is killed."""

    max_cost: float | None = None
    spent: float = 0.0
    episodes: int = 0
    episodes_cost: float = 0.0
    dearest_prompt: float = 0.0  # the most that a call has had to set aside for its input

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate(read_json(path)) if path.exists() else cls()
        except ValidationError as error:
            raise InputError(f"{path}: {explain(error)}") from error

    def write(self, path: Path) -> None:
        """This is done twice a call, so it does not wait for the disk."""
        draft = path.with_name(f"{path.name}.new")
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(self.model_dump_json())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @property
    def episode_cost(self) -> float:
        return self.episodes_cost / max(1, self.episodes)

    def wave(self, left: float) -> int:
        """Return how many episodes to start now, so that `left` is likely to finish them all.

        The first is played alone, to learn the cost. Then a wave may take half of what is left.
        """
        if not self.episodes:
            return 1
        room = left - self.dearest_prompt
        affordable = int(room / self.episode_cost + 1e-9) if self.episode_cost else sys.maxsize
        return min(GROWTH * self.episodes, max(0, affordable + 1) // 2)
