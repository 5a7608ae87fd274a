"""The types of the settings that several judges have."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field

from perstep.core.errors import InputError
from perstep.core.files import read_text
from perstep.core.steps import listed

LARGEST_FILE = 2**20


def commas(value: Any) -> Any:
    """Read `a,b` as a list, and leave the rest to be checked."""
    return listed(value) if isinstance(value, str) else value


def several(value: Any) -> Any:
    """Read one whole number, or some with commas between, as a list."""
    return [value] if isinstance(value, int) else commas(value)


def text_or_file(value: Any) -> Any:
    """Read one word that ends in .txt or .md as the name of a file, and return that file's text."""
    if not isinstance(value, Path) and not re.fullmatch(r"\S+\.(txt|md)", str(value)):
        return value
    try:
        if Path(value).stat().st_size > LARGEST_FILE:
            raise InputError(f"{value} is over {LARGEST_FILE:,} bytes, too long for a prompt")
        text = read_text(Path(value), LARGEST_FILE)
    except OSError as error:
        raise InputError(f"cannot read {value}: {getattr(error, 'strerror', error)}") from error
    if not text.strip():
        raise InputError(f"{value} is empty")
    return text


Prompt: TypeAlias = Annotated[str | None, BeforeValidator(text_or_file)]
Sees: TypeAlias = Annotated[Sequence[Literal["reference", "outcome"]], BeforeValidator(commas)]
Votes: TypeAlias = Annotated[int, Field(ge=1, le=64)]
