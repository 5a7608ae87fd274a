"""What a recipe file holds, and finding one by name."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag, ValidationError

from perstep.errors import InputError, explain, unknown
from perstep.files import read_toml
from perstep.settings import Settings

_FOLDER = Path(__file__).parent


class _Stage(Settings):
    live: bool = False  # it needs a model or an environment, and is left out on a log


class JudgeStage(_Stage):
    """Add a judge's feedback, in place of any that it gave before."""

    judge: str


class TransformStage(_Stage):
    """Pass the episodes through a function, such as a filter or a splitter."""

    transform: str


class CreditStage(_Stage):
    """Give each step an advantage. `compares` is the pool whose use is reported."""

    credit: str
    compares: Literal["group", "state"] = "group"


class LearnStage(_Stage):
    """Update a model on a weighted sum of objectives."""

    learn: Literal["policy"]
    live: Literal[True] = True
    objectives: dict[str, float] = Field(
        default={"policy_gradient": 1.0, "entropy": 0.05, "barrier": 0.06, "kl": 0.0}, min_length=1
    )


def _kind(stage: Any) -> str | None:
    keys = stage if isinstance(stage, dict) else getattr(stage, "__dict__", {})
    return next((kind for kind in ("judge", "transform", "credit", "learn") if kind in keys), None)


AnyStage = Annotated[
    Annotated[JudgeStage, Tag("judge")]
    | Annotated[TransformStage, Tag("transform")]
    | Annotated[CreditStage, Tag("credit")]
    | Annotated[LearnStage, Tag("learn")],
    Discriminator(
        _kind,
        custom_error_type="stage",
        custom_error_message="A stage needs one of the keys judge, transform, credit and learn",
    ),
]


class Recipe(Settings):
    """A method. `settings` replaces the defaults of its parts."""

    name: str
    summary: str = ""
    family: str = "credit"
    source: str = ""
    fidelity: Literal["checked", "described"] = "described"
    covers: tuple[str, ...] = ()
    settings: dict[str, Any] = Field(default_factory=dict)
    stages: tuple[AnyStage, ...] = Field(min_length=1)


def builtin() -> list[Recipe]:
    """Return the recipes that come with perstep."""
    return [_read(path) for path in sorted(_FOLDER.glob("*.toml"))]


def find(name: str) -> Recipe:
    """Return a built-in recipe, a TOML file's, or the plain one around an estimator."""
    if name.endswith(".toml"):
        return _read(Path(name))
    if ":" in name:
        return Recipe(name=name, stages=(CreditStage(credit=name), LearnStage(learn="policy")))
    paths = {path.stem: path for path in _FOLDER.glob("*.toml")}
    if name not in paths:
        raise unknown("method", name, paths, "`perstep methods` describes them.")
    return _read(paths[name])


def _read(path: Path) -> Recipe:
    """A `file.py` that a recipe names is found beside the recipe."""

    def placed(value: Any) -> Any:
        if isinstance(value, dict):
            return {placed(key): placed(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(placed, value))
        return str(path.parent / value) if isinstance(value, str) and ".py:" in value else value

    data = read_toml(path)
    try:
        return Recipe(**{"name": path.stem} | data | {"stages": placed(data.get("stages", []))})
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from error
