"""TextWorld's games: the user's own files, or games that it generates from a seed."""

import re
from collections.abc import Sequence
from copy import copy
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any, ClassVar, Self

import textworld

from perstep.core.errors import InputError
from perstep.core.files import cache_folder
from perstep.core.settings import Count
from perstep.envs.base import Result, Start, digest
from perstep.envs.replies import words

SYSTEM = "You are playing a text game. Reply with one command."

_ASKED = (
    "admissible_commands description facts intermediate_reward max_score objective "
    "policy_commands score verbs won"
).split()
_EPILOGUE = re.compile(r"\*\*\* The End \*\*\*.*|^>.*", re.DOTALL | re.MULTILINE)
_one_at_a_time = Lock()  # TextWorld has one parser for the process, which threads cannot share


class TextWorld:
    """A task is the path of a `.z8` game, or the seed of one to generate.

    A step earns +1 / n if it shortens the way to win, and -1 / n if it lengthens it, where n is the
    length of that way at the start. The outcome is the share of the game's points.
    """

    defaults: ClassVar[dict[str, Any]] = {"step_timeout": 600}

    def __init__(
        self,
        rooms: Count = 1,
        objects: Count = 5,
        quest_length: Count = 2,
        choices: bool = True,
    ) -> None:
        self._size, self._offers_choices = (rooms, objects, quest_length), choices
        self._game: Any = None

    def preflight(self, tasks: Sequence[Any]) -> None:
        for task in tasks:
            if not isinstance(named := _named(task), int):
                _game_file(named)

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        named = seed if options.get("task") is None else _named(options["task"])
        asked = textworld.EnvInfos(**dict.fromkeys(_ASKED, True))
        with _one_at_a_time:
            file = generated(named, *self._size) if isinstance(named, int) else _game_file(named)
            self._game = textworld.start(str(file), asked)
            self._game.seed(1 + seed % 2**30)  # 0 would mean the clock
            state = self._game.reset()
        self._way = len(state.policy_commands or ()) or 1
        self._verbs: list[str] = state.verbs
        how = "" if self._offers_choices else f" Its verb is one of: {', '.join(self._verbs)}."
        info = {"system": SYSTEM + how, "reference": state.policy_commands}
        return _tidy(f"{state.objective}\n{state.description}"), info | self._info(state)

    def step(self, action: str) -> Result:
        command = str(action) if action in self._admissible else _command(action, self._verbs)
        with _one_at_a_time:
            state, score, ended = self._game.step(command)
        info = self._info(state) | {"outcome": score / (state.max_score or 1), "success": state.won}
        reward = (state.intermediate_reward or 0) / self._way
        return _tidy(state.feedback), reward, bool(ended), False, info

    def fork(self) -> Self:
        twin = copy(self)
        with _one_at_a_time:
            twin._game = self._game.copy()
        return twin

    def close(self) -> None:
        if self._game:
            self._game.close()

    def _info(self, state: Any) -> dict[str, Any]:
        self._admissible: list[str] = state.admissible_commands
        return {
            "state": digest(state.score, sorted(map(str, state.facts))),
            "choices": self._admissible if self._offers_choices else None,
        }


def generated(seed: int, rooms: int, objects: int, quest_length: int) -> Path:
    """Return the game that `tw-make custom` makes, which takes seconds and so is kept."""
    name = f"{textworld.__version__}-{rooms}-{objects}-{quest_length}-{seed}.z8"
    file = cache_folder("textworld") / name
    if not file.exists():
        with TemporaryDirectory(dir=file.parent) as folder:
            options = textworld.GameOptions()
            options.seeds, options.path = seed, str(Path(folder, name))
            options.nb_rooms, options.nb_objects = rooms, objects
            options.quest_length = quest_length
            made = Path(textworld.make(options)[0])
            made.with_suffix(".json").replace(file.with_suffix(".json"))
            made.replace(file)
    return file


def _named(task: Any) -> int | str:
    named = task.get("game") if isinstance(task, dict) else task
    if isinstance(named, str):
        return int(named) if named.isdecimal() else named
    if isinstance(named, int) and named >= 0:
        return named
    raise InputError(f"a TextWorld task is a game's path or a seed, not {task!r:.60}")


def _game_file(name: str) -> Path:
    file = Path(name)
    if file.suffix != ".z8" or not file.is_file() or not file.with_suffix(".json").is_file():
        raise InputError(f"{name}: a TextWorld game is a .z8 file with its .json file beside it")
    return file


def _command(reply: str, verbs: Sequence[str]) -> str:
    """Return a reply's first command, if it has one of the game's verbs.

    The interpreter knows others, which write files or print the whole hidden world.
    """
    line = words(reply).partition("\n")[0][:150]
    typed = re.findall(r"[a-z\d'-]+", re.split(r"[.,;]", line.lower())[0])
    first = list(takewhile(lambda word: word != "then", typed))
    return " ".join(first) if first and first[0] in verbs else "?"


def _tidy(text: str) -> str:
    """Leave out the prompt, the status line and blank lines."""
    return "\n".join(filter(None, map(str.strip, _EPILOGUE.sub("", text).splitlines())))
