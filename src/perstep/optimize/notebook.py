"""The folder of an optimisation, which keeps all that was paid for.

A method draws its chance from the seed, so to resume it is run again from the start. Each batch of
episodes and each answer that it asks for is found here, until it gets to where it was stopped.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError
from pydantic_core import to_jsonable_python

from perstep.core.episode import Episode, canonical
from perstep.core.errors import InputError, explain
from perstep.core.files import read_json, write_lines
from perstep.core.settings import Settings
from perstep.formats import native

STATE = "state.json"


class State(Settings):
    """What an optimisation started from, and what models and people have answered it."""

    format: Literal[1] = 1
    settings: dict[str, Any]
    tasks: str | None = None  # a fingerprint of the task files
    prompt: str | None = None  # the user's file, as it was
    weights: dict[str, str] = Field(default_factory=dict)  # fingerprints, by setting
    answers: dict[str, str] = Field(default_factory=dict)


def saved_state(folder: Path) -> State | None:
    if not (path := folder / STATE).exists():
        return None
    try:
        return State.model_validate(read_json(path))
    except ValidationError as error:
        raise InputError(f"{path} cannot be resumed from: {explain(error)}") from error


def digest(*request: Any) -> str:
    return hashlib.sha256(canonical(to_jsonable_python(request)).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Notebook:
    folder: Path
    state: State

    def save(self) -> None:
        self.write(STATE, self.state.model_dump_json(indent=1))

    def write(self, name: str, text: str) -> None:
        write_lines(self.folder / name, [text.removesuffix("\n")])

    def answer(self, key: str, ask: Callable[[], str]) -> str:
        """Return the answer that is kept under `key`, asking only if there is none."""
        if key not in self.state.answers:
            self.state.answers[key] = ask()
            self.save()
        return self.state.answers[key]

    def episodes(self, name: str, play: Callable[[], list[Episode]]) -> list[Episode]:
        """Likewise for a batch. One that failed whole, as in an outage, is not kept."""
        if (path := self.folder / "episodes" / f"{name}.jsonl").exists():
            return list(native.read(path))
        episodes = play()
        if any(episode.status != "failed" for episode in episodes):
            native.write(episodes, path)
        return episodes
