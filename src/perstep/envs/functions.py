"""Python functions as tools: a file of them, a list, or the methods of a class."""

import inspect
import json
import re
from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from dataclasses import fields, is_dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_jsonable_python

from perstep.core.episode import Tool
from perstep.core.errors import InputError, explain, log
from perstep.core.loading import describe, import_file
from perstep.core.protocols import ModelError, Part
from perstep.envs import hooks
from perstep.envs.base import schema
from perstep.envs.toolbox import RefusalError, Toolbox

REFUSALS = (
    ValueError,
    LookupError,
    ArithmeticError,
    FileExistsError,
    FileNotFoundError,
    PermissionError,
)
OUTAGES = (ConnectionError, TimeoutError, ModelError, json.JSONDecodeError)


class Signature(NamedTuple):
    """A function's schema, and the model that checks its arguments."""

    schema: Tool
    arguments: type[BaseModel]
    positional: list[str]


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@lru_cache(maxsize=1024)
def signature(function: Part, name: str, skip: int = 0) -> Signature:
    """Describe a function, less its first `skip` parameters, from its annotations and docstring."""
    import docstring_parser

    if not re.fullmatch(r"[\w-]{1,64}", name, re.ASCII):
        raise InputError(f"a tool must be a function with a plain name, not {function!r:.80}")
    try:
        every = list(inspect.signature(function, eval_str=True).parameters.values())[skip:]
        named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        model = _model(name, named)
        parameters = model.model_json_schema(schema_generator=_Untitled)
    except Exception as error:  # an annotation may be anything
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(
            f"the arguments of the tool {name} have no JSON schema: {cause}"
        ) from error
    del parameters["title"]
    if bare := [p.name for p in named if p.annotation is p.empty]:
        log.warning(
            f"The tool {name} has no annotation for {', '.join(bare)}, so it gets whatever the "
            "model sends. If that crashes it, the episode is not scored."
        )
    doc = docstring_parser.parse(inspect.getdoc(function) or "")
    for entry in doc.params:
        if entry.description and entry.arg_name in parameters["properties"]:
            parameters["properties"][entry.arg_name].setdefault("description", entry.description)
    positional = [p.name for p in named if p.kind is p.POSITIONAL_ONLY]
    return Signature(schema(name, (doc.description or "").strip(), parameters), model, positional)


def _model(name: str, parameters: Sequence[inspect.Parameter]) -> type[BaseModel]:
    """Fields go by alias, since a parameter may be called `json`, `copy` or `_id`."""
    aliased: dict[str, Any] = {
        f"field{place}": (
            Annotated[Any if p.annotation is p.empty else p.annotation, Field(alias=p.name)],
            ... if p.default is p.empty else p.default,
        )
        for place, p in enumerate(parameters)
    }
    config = ConfigDict(extra="forbid", allow_inf_nan=False)
    return create_model(name, __config__=config, **aliased)


class Functions(Toolbox):
    """Functions, and the public methods of at most one class, which gets an instance an episode.

    A class says, by having `state()`, that its instance holds all that changes, and so is safe to
    copy. `others` are the user's functions that share a file with the tools and are none.
    """

    def __init__(self, given: Sequence[str | Part], others: Sequence[Part | None] = ()) -> None:
        super().__init__()
        parts = [part for one in given for part in _parts(one, others)]
        classes = [part for part in parts if isinstance(part, type)]
        if len(classes) > 1:
            raise InputError("env.tools takes one class at most")
        self._class = classes[0] if classes else None
        self._functions = [part for part in parts if part is not self._class]
        found = [signature(f, getattr(f, "__name__", "")) for f in self._functions]
        found += _methods(self._class) if self._class else ()
        names = [one.schema["function"]["name"] for one in found]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"two tools are called {twice[0]}")
        self._signatures = dict(zip(names, found, strict=True))
        self.schemas = {name: one.schema for name, one in self._signatures.items()}
        self.has_state = self._class is not None and _has_bare_method(self._class, "state")
        self.forks = self._class is None or self.has_state

    def preflight(self, task: Any) -> None:
        if self._class:
            hooks.by_name(self._class, task, seed=0, sample=0)

    async def open(self, task: Any, seed: int, sample: int) -> None:
        if self._class:
            make = hooks.by_name(self._class, task, seed=seed, sample=sample)
            self.subject = await self.caller(make)

    def completed(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        return dict(_jsonable(self._checked(name, arguments)))

    async def run(self, name: str, arguments: dict[str, Any]) -> str:
        values = self._checked(name, arguments)
        first = [values.pop(key) for key in self._signatures[name].positional]
        free = next((f for f in self._functions if f.__name__ == name), None)
        call = partial(free or getattr(self.subject, name), *first, **values)
        try:
            result = await (hooks.call(call) if free else self.caller(call))
        except REFUSALS as error:
            if any(isinstance(cause, OUTAGES) for cause in _causes(error)):
                raise
            said = f"not found: {error}" if isinstance(error, KeyError) else str(error)
            raise RefusalError(said or type(error).__name__) from error
        if result is None or isinstance(result, str):
            return "Done." if result is None else result
        return json.dumps(_jsonable(result), ensure_ascii=False)

    async def state(self) -> Any:
        return _jsonable(await self.caller(self.subject.state))

    def blank(self) -> Self:
        twin = copy(self)
        twin.subject, twin.caller = None, hooks.Caller()
        return twin

    def fork(self) -> Self:
        twin = self.blank()
        twin.subject = deepcopy(self.subject)
        return twin

    async def close(self) -> None:
        closes = self.subject is not None and _has_bare_method(type(self.subject), "close")
        await self.caller.finish(self.subject.close if closes else None)

    def _checked(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        model = self._signatures[name].arguments
        try:
            valid = model.model_validate_json(json.dumps(arguments))
        except ValidationError as error:
            raise RefusalError(f"bad arguments for {name}: {explain(error)}") from error
        return {str(field.alias): getattr(valid, key) for key, field in model.model_fields.items()}


def _parts(given: str | Part, others: Sequence[Part | None]) -> list[Part]:
    """A file gives its `__all__`, or else the public functions that it defines."""
    if not isinstance(given, str) or not given.endswith(".py"):
        return [hooks.loaded(given, "tool")]
    try:
        module = import_file(Path(given))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot load the tools in {given}: {describe(error)}") from error
    own = [
        name
        for name, value in vars(module).items()
        if inspect.isfunction(inspect.unwrap(value) if callable(value) else value)
        and value.__module__ == module.__name__
        and not name.startswith("_")
    ]
    listed = (getattr(module, name) for name in getattr(module, "__all__", own))
    if not (parts := [part for part in listed if part not in others]):
        raise InputError(f"{given} has no public functions; name a class as {given}:Name")
    return parts


def _methods(cls: type) -> Iterator[Signature]:
    bases = [base for base in reversed(cls.__mro__) if not base.__module__.startswith("pydantic")]
    for name in dict.fromkeys(name for base in bases for name in vars(base)):
        held = inspect.getattr_static(cls, name)
        if name.startswith("_") or not inspect.isroutine(held) or not callable(getattr(cls, name)):
            continue
        if name not in ("state", "close") or not _has_bare_method(cls, name):
            is_bound = isinstance(held, staticmethod | classmethod)
            yield signature(getattr(cls, name), name, 0 if is_bound else 1)


def _has_bare_method(cls: type, name: str) -> bool:
    """Say whether the class has this method with no arguments: `close(ticket)` is a tool."""
    method = getattr(cls, name, None)
    return inspect.isfunction(method) and len(inspect.signature(method).parameters) == 1


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    return chain


def _jsonable(value: Any) -> Any:
    """Sets are sorted, so that equal values are written alike."""

    def ordered(item: Any) -> Any:
        if isinstance(item, BaseModel):
            return ordered(item.model_dump())
        if is_dataclass(item):
            return ordered({field.name: getattr(item, field.name) for field in fields(item)})
        if isinstance(item, dict):
            return {key: ordered(inner) for key, inner in item.items()}
        if isinstance(item, set | frozenset):
            return sorted(map(ordered, item), key=repr)
        return list(map(ordered, item)) if isinstance(item, list | tuple) else item

    def plain(item: Any) -> Any:
        if hasattr(item, "tolist"):
            return item.tolist()
        has_no_text = " at 0x" in str(item) and hasattr(item, "__dict__")
        return ordered(vars(item)) if has_no_text else str(item)

    return to_jsonable_python(ordered(value), fallback=plain, bytes_mode="base64")
