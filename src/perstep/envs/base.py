"""What the built-in environments share: the shapes that they return, and reading their tasks."""

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, ValidationError

from perstep.errors import InputError, explain

Start: TypeAlias = tuple[Any, dict[str, Any]]
Result: TypeAlias = tuple[Any, float, bool, bool, dict[str, Any]]


class TaskRow(BaseModel):
    """The columns that an environment reads from a row of `env.data`. Others are kept."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, frozen=True)

    @classmethod
    def of(cls, row: Any, where: str = "the task") -> Self:
        try:
            return cls.model_validate(row)
        except ValidationError as error:
            found = f" It has the columns {', '.join(row)}." if isinstance(row, dict) else ""
            raise InputError(
                f"{where}: {explain(error)}.{found} "
                "To use a column of another name: --set 'env.columns={ours=\"yours\"}'"
            ) from error

    @classmethod
    def all(cls, rows: Sequence[Any]) -> list[Self]:
        """Check every row before a run starts."""
        if not rows:
            needed = [name for name, field in cls.model_fields.items() if field.is_required()]
            raise InputError(
                f"this environment needs tasks with {' and '.join(needed)}: --set env.data=FILE"
            )
        return [cls.of(row, f"env.data, task {number}") for number, row in enumerate(rows, 1)]
