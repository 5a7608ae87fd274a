"""What a judge grades by: criteria from a setting, a file or the task's reference."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from perstep.core.episode import Episode
from perstep.core.errors import InputError, explain
from perstep.core.files import read_toml
from perstep.judges.llm.answers import Word
from perstep.judges.llm.options import text_or_file
from perstep.judges.llm.render import as_data

MOST_CRITERIA = 40

Grade: TypeAlias = Annotated[Literal["met", "partly", "unmet", "n/a"], Word]
GRADES = {"met": 1.0, "partly": 0.0, "unmet": -1.0}


class Criterion(BaseModel):
    """Something that should hold. Its text is its name, unless it is given another."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True
    )

    text: str = Field(min_length=1)
    name: str
    weight: float = Field(1.0, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _named(cls, given: Any) -> Self | Any:
        given = {"text": given} if isinstance(given, str) else given
        return {"name": given.get("text", "")} | given if isinstance(given, dict) else given


_LIST = TypeAdapter(list[Criterion])


def read_criteria(given: Any) -> list[Criterion]:
    """Read a list, a TOML file with one under `criteria`, or a text or its file with one a line."""
    if isinstance(given, str | Path) and Path(given).suffix == ".toml":
        if not (listed := read_toml(Path(given)).get("criteria")):
            raise InputError(f"{given} has no [[criteria]]")
        return _checked(listed, f"{given}: ")
    return _checked(text_or_file(given))


Criteria: TypeAlias = Annotated[Sequence[Criterion], BeforeValidator(read_criteria)]


def criteria_for(
    episodes: Sequence[Episode], given: Criteria, usual: Sequence[Criterion]
) -> Mapping[int, list[Criterion]]:
    """Return by `id` each episode's criteria: the given and its task's own, or else the usual."""
    common, found = read_criteria(given), {}
    for episode in episodes:
        own = episode.reference.get("rubric") if isinstance(episode.reference, dict) else None
        place = f"episode {episode.id}: reference.rubric: "
        found[id(episode)] = _checked([*_checked(own or [], place), *common], place) or list(usual)
    return found


def weighted_mean(scores: Mapping[Criterion, float]) -> float:
    """Return the mean of the criteria's scores by their weights, or 0 if there are none."""
    weight = sum(criterion.weight for criterion in scores) or 1.0
    return sum(criterion.weight * score for criterion, score in scores.items()) / weight


def numbered(criteria: Sequence[Criterion]) -> str:
    return "\n".join(f"{n}. {as_data(criterion.text)}" for n, criterion in enumerate(criteria, 1))


def _checked(given: Any, place: str = "") -> list[Criterion]:
    if isinstance(given, str):
        given = [line for line in given.splitlines() if line.strip()]
    try:
        criteria = list(dict.fromkeys(_LIST.validate_python(given)))
    except ValidationError as error:
        raise InputError(f"{place}criteria{explain(error).replace('[', ' [', 1)}") from error
    if len(criteria) > MOST_CRITERIA:
        raise InputError(f"{place}{len(criteria)} criteria, where a judge takes {MOST_CRITERIA}")
    if twice := [name for name, n in Counter(c.name for c in criteria).items() if n > 1]:
        raise InputError(f"{place}two criteria are named {twice[0]!r}")
    return criteria
