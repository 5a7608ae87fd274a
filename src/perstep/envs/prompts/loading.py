"""From settings such as `env.rewards` to functions, and how each is saved with a run."""

import inspect
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from perstep.core.errors import InputError, needs_extras
from perstep.core.loading import describe, find, located, name_of
from perstep.core.protocols import Part
from perstep.core.scripts import require_no_training
from perstep.envs import checks
from perstep.envs.prompts.signatures import makes_reward

BUILTIN = checks.BUILTIN | {"verl": "verl.utils.reward_score:default_compute_score"}

_loaded: dict[tuple[str, str], tuple[Any, list[Part]]] = {}  # an entry is kept, for its address


class Unnamed:
    """Holds an object that no name could make again, so that it is not saved as its class."""

    def __init__(self, held: Part) -> None:
        self.held, self.__qualname__ = held, f"<{reward_name(held)}>"

    def __call__(self) -> Part:  # what is callable is saved by its `__qualname__`
        return self.held


def reward_name(function: Part) -> str:
    """Return the name under which a reward is logged, which is the one that TRL gives it."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def saved(entry: Any, as_table: bool = True) -> Any:
    """Return an entry such that it holds in any folder. A partial becomes a table if it can."""
    if as_table and isinstance(entry, partial) and not entry.args and _has_name(entry.func):
        entry = {"name": entry.func, **entry.keywords} if _is_table(entry.keywords) else entry
    if isinstance(entry, Mapping):
        if "name" not in entry:
            raise ValueError('a table needs a name, as in {name="file.py:reward", scale=2}')
        return {**entry, "name": saved(entry["name"])}
    if isinstance(entry, str | Path):
        return _placed(str(entry))
    if not callable(entry) or hasattr(entry, "named_parameters"):
        raise ValueError(f"give a function, or a reward model's name, not {type(entry).__name__}")
    return entry if _has_name(entry) or isinstance(entry, Unnamed) else Unnamed(entry)


def _placed(name: str) -> str:
    if name.endswith(".py"):
        raise ValueError(f"name a function in it, as in {name}:NAME")
    return name_of(name) if ":" in name or name in BUILTIN else located(name)


def _entries(given: Any) -> list[Any]:
    if isinstance(given, str):
        given = [name.strip() for name in given.split(",")]
    return list(map(saved, given if isinstance(given, list | tuple) else [given]))


Entries: TypeAlias = Annotated[list[Any], BeforeValidator(_entries)]
"""The type of a setting that lists functions, their names, or tables of a name and arguments."""


def functions_of(entries: list[Any], kind: str) -> list[Part]:
    """Return the functions, each loaded or made once in a run. A name may be that of a list."""
    for entry in entries:
        if (key := (kind, repr(entry))) not in _loaded:
            _loaded[key] = entry, _made(entry, kind)
    return [function for entry in entries for function in _loaded[kind, repr(entry)][1]]


def forget() -> None:
    """Let the next run read its files as they are then."""
    _loaded.clear()


def _made(entry: Any, kind: str) -> list[Part]:
    """A table's other keys go to the reward at each call, or once to what makes the reward."""
    arguments = dict(entry) if isinstance(entry, dict) else {"name": entry}
    if isinstance(part := arguments.pop("name"), Unnamed):
        part = part()
    elif isinstance(part, str) and kind == "reward" and ":" not in part and "/" in part:
        return [RewardModel(part)]
    elif isinstance(part, str):
        part = find(part, kind, BUILTIN if kind == "reward" else None, may_train=True)
    if kind == "reward" and callable(part) and makes_reward(part, arguments):
        require_no_training(part)
        try:
            part = part(**arguments)
        except Exception as error:
            raise InputError(f"cannot make {reward_name(part)}: {describe(error)}") from error
    elif arguments:
        part = partial(part, **arguments)
    if not all(map(callable, parts := list(part) if isinstance(part, list | tuple) else [part])):
        raise InputError(f"the {kind} {entry} is not a function or a list of them")
    return parts


def _has_name(function: Part) -> bool:
    """Say whether it can be saved by its name. A wrapper may have taken another function's."""
    if not (inspect.isfunction(function) or inspect.isclass(function)):
        return False
    owner = getattr(sys.modules.get(function.__module__), function.__qualname__, function)
    return owner is function


def _is_table(values: Mapping[str, Any]) -> bool:
    """Say whether TOML could hold these arguments beside a `name`."""

    def is_plain(value: Any) -> bool:
        if isinstance(value, dict):
            return all(isinstance(key, str) and is_plain(item) for key, item in value.items())
        if isinstance(value, list):
            return all(map(is_plain, value))
        return isinstance(value, str | int | float)

    return "name" not in values and is_plain(dict(values))


class RewardModel:
    """A sequence classifier's first logit for the prompt and the completion, as TRL reads it."""

    def __init__(self, name: str) -> None:
        with needs_extras():
            from perstep.engine.classifier import Classifier
        self._model, self.__name__ = Classifier(name, "auto"), name.rpartition("/")[2]

    def __call__(self, prompts: list[Any], completions: list[Any]) -> list[float]:
        tokenizer, scores = self._model.tokenizer, []
        for prompt, completion in zip(prompts, completions, strict=True):
            text = prompt + completion
            if not isinstance(text, str):
                text = tokenizer.apply_chat_template(text, tokenize=False)
            inputs = tokenizer(text, add_special_tokens=False)
            scores.append(self._model.logits(dict(inputs))[0])
        return scores
