"""What the built-in environments share: reading their tasks, and the shapes that they return."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, Self, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from perstep.core.episode import Tool, canonical, text_of
from perstep.core.errors import InputError, explain
from perstep.formats.values import nested

Start: TypeAlias = tuple[Any, dict[str, Any]]
Result: TypeAlias = tuple[Any, float, bool, bool, dict[str, Any]]


def as_list(value: Any) -> Any:
    """Read one text, or a list, which a table's cell may spell. `[ "$x" ]` is bash, and no list."""
    if not isinstance(value, str):
        return value
    spelt = None if value.startswith("[ ") else nested(value)
    return spelt if isinstance(spelt, list) else [value]


def _asked(value: Any) -> Any:
    """Of chat messages, as in verl's `prompt`, the user's last is the question."""
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        return text_of([message for message in value if message.get("role") == "user"][-1:])
    return value


Texts: TypeAlias = Annotated[list[str], BeforeValidator(as_list)]
Asked: TypeAlias = Annotated[str, BeforeValidator(_asked)]


class TaskRow(BaseModel):
    """The columns that an environment reads from a row of `env.data`. Bare text is a `prompt`."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, frozen=True)

    @classmethod
    def of(cls, row: Any, where: str = "the task") -> Self:
        columns = row if isinstance(row, dict) else {"prompt": row}
        try:
            return cls.model_validate(columns)
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "missing" and len(first["loc"]) == 1:
                raise InputError(f"{where}: {lacking(first['loc'][0], columns)}") from error
            raise InputError(f"{where}: {explain(error)}") from error

    @classmethod
    def all(cls, rows: Sequence[Any]) -> list[Self]:
        """Check every row before a run starts."""
        if not rows:
            needed = [name for name, field in cls.model_fields.items() if field.is_required()]
            raise InputError(
                f"this environment needs tasks with {' and '.join(needed or ['a prompt'])}: "
                "--set env.data=FILE"
            )
        return [cls.of(row, f"env.data, task {number}") for number, row in enumerate(rows, 1)]


@contextmanager
def in_task(number: int) -> Iterator[None]:
    """Say in an `InputError` which task of `env.data` it is about, counted from 1."""
    try:
        yield
    except InputError as error:
        raise InputError(f"env.data, task {number}: {error}") from error


def require_no_tasks(tasks: Sequence[Any], name: str) -> None:
    """Refuse rows that the environment of this name would never read."""
    if tasks:
        raise InputError(f"{name} draws its tasks from the seed, and cannot use env.data")


def lacking(column: str | int, row: Any) -> str:
    """Say that a row lacks a column, and what to do."""
    return (
        f"{column} is missing. It has the columns {', '.join(row)}. "
        f"To use one of them: --set 'env.columns={{{column}=\"NAME\"}}'"
    )


def schema(name: str, description: str, parameters: dict[str, Any]) -> Tool:
    """Return a tool in OpenAI's shape."""
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def digest(*values: Any) -> str:
    """Return a short name for a state that is made of these JSON values."""
    return hashlib.sha256(ascii(canonical(values)).encode()).hexdigest()[:16]


def seed_of(*values: Any) -> int:
    """Return a seed that depends on these JSON values alone."""
    return int(digest(*values), 16) % 2**31
