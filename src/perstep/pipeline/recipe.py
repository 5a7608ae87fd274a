"""What a recipe file holds, and finding one by name."""

import re
import unicodedata
from difflib import get_close_matches
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, Tag, ValidationError, model_validator

from perstep.core.data import POLICY
from perstep.core.errors import InputError, explain, unknown
from perstep.core.files import read_toml
from perstep.core.loading import Location
from perstep.core.registry import JUDGES, PARTS
from perstep.core.settings import RewardKind, RewardSettings, Settings

CRITIC = "perstep.judges.value_head:value"
_FOLDER = Path(__file__).parents[1] / "methods"
_Name = Annotated[str, Field(pattern=r"^[a-z][a-z_]*$")]
_TAKEN = (POLICY, "env", "fields", "adapter", "model", "episodes", "checkpoints")


class ModelSpec(RewardSettings):
    """A model that a recipe trains besides the policy. What is not given is the run's."""

    kind: Literal["language"] | RewardKind  # type: ignore[assignment]
    model: Location | None = None
    learning_rate: Annotated[float, Field(ge=0)] | None = None
    lora_rank: Annotated[int, Field(ge=0)] | None = None
    epochs: Annotated[int, Field(ge=1)] | None = None


class _Stage(Settings):
    live: bool = False  # it needs a model or an environment, and is left out on a log

    @property
    def uses(self) -> str | None:
        """The model that it trains, or whose engine it borrows by name."""
        return getattr(self, "learn", None) or getattr(self, "model", None)


class RolloutStage(_Stage):
    """Have a say in which episodes are played, and how. Each such stage wraps the next."""

    rollout: str
    live: Literal[True] = True


class SearchStage(_Stage):
    """Play by a search, which the judges that follow it steer."""

    search: str
    live: Literal[True] = True


class OptimizeStage(_Stage):
    """Improve a prompt or a memory, from what the judges before it say."""

    optimize: str
    live: Literal[True] = True


class JudgeStage(_Stage):
    """Add a judge's feedback, in place of any that it gave before. `settings` hold here alone."""

    judge: str
    model: str | None = None
    source: str | None = None
    settings: dict[str, Any] = Field(default_factory=dict)

    @property
    def name(self) -> str:
        """The source under which its feedback is kept."""
        return self.source or short(self.judge)


class TransformStage(_Stage):
    """Pass the episodes through a function, such as a filter or a splitter."""

    transform: str
    model: str | None = Field(None, exclude=True)


class CreditStage(_Stage):
    """Give each step an advantage. `compares` is the pool whose use is reported.

    The scores from the sources in `rewards` count as step rewards. Those that are also in
    `averaged` are divided by the episode's number of steps, as are those of the judges that
    `--judge` adds, unless `added_judges` is `sum`.
    """

    credit: str
    rewards: tuple[str, ...] = ()
    averaged: tuple[str, ...] = ()
    added_judges: Literal["mean", "sum"] = "mean"
    compares: Literal["group", "state"] = "group"


class LearnStage(_Stage):
    """Update a model on a weighted sum of objectives: as it is, or with `restart` as it began."""

    learn: str
    restart: bool = False
    live: Literal[True] = True
    objectives: dict[str, float] = Field(
        default={"policy_gradient": 1.0, "entropy": 0.05, "barrier": 0.06, "kl": 0.0}, min_length=1
    )


_STAGES: dict[str, type[_Stage]] = {
    "rollout": RolloutStage,
    "search": SearchStage,
    "optimize": OptimizeStage,
    "judge": JudgeStage,
    "transform": TransformStage,
    "credit": CreditStage,
    "learn": LearnStage,
}


def _kind(stage: Any) -> str | None:
    keys = stage if isinstance(stage, dict) else getattr(stage, "__dict__", {})
    return next((kind for kind in _STAGES if kind in keys), None)


AnyStage = Annotated[
    Annotated[RolloutStage, Tag("rollout")]
    | Annotated[SearchStage, Tag("search")]
    | Annotated[OptimizeStage, Tag("optimize")]
    | Annotated[JudgeStage, Tag("judge")]
    | Annotated[TransformStage, Tag("transform")]
    | Annotated[CreditStage, Tag("credit")]
    | Annotated[LearnStage, Tag("learn")],
    Discriminator(
        _kind,
        custom_error_type="stage",
        custom_error_message=f"A stage needs one of the keys {', '.join(_STAGES)}",
    ),
]


class Recipe(Settings):
    """A method. `settings` replaces the defaults of its parts, and of the run."""

    name: str
    summary: str = ""
    family: str = "credit"
    source: str = ""
    fidelity: Literal["checked", "described"] = "described"
    aliases: tuple[str, ...] = ()
    covers: tuple[str, ...] = ()
    settings: dict[str, Any] = Field(default_factory=dict)
    models: dict[_Name, ModelSpec] = Field(default_factory=dict)
    stages: tuple[AnyStage, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _is_in_order(self) -> Self:
        ranks = [{RolloutStage: 0, SearchStage: 1}.get(type(stage), 2) for stage in self.stages]
        if ranks != sorted(ranks):
            raise ValueError("rollout stages must come before all others, and then any search")
        if ranks.count(1) > 1:
            raise ValueError("a recipe has one search stage at most")
        order = [type(s) for s in self.stages if isinstance(s, CreditStage | LearnStage)]
        if LearnStage in order and order[-1] is CreditStage:
            raise ValueError("nothing would learn from its credit: put that before a learn stage")
        return self

    @model_validator(mode="after")
    def _declares_its_models(self) -> Self:
        if taken := self.models.keys() & _TAKEN:
            raise ValueError(f"a model cannot be named {min(taken)!r}")
        if strange := {s.uses for s in self.stages if s.uses} - {POLICY, *self.models}:
            raise ValueError(f"a stage names the model {min(strange)!r}, which [models] lacks")
        return self

    @property
    def search(self) -> tuple[SearchStage, list[JudgeStage]] | None:
        """Its search stage, if it has one, and the judges directly after it, which steer it."""
        for place, stage in enumerate(self.stages):
            if isinstance(stage, SearchStage):
                later = takewhile(lambda s: isinstance(s, JudgeStage), self.stages[place + 1 :])
                return stage, [judge for judge in later if isinstance(judge, JudgeStage)]
        return None

    @property
    def trains_policy(self) -> bool:
        """Whether the policy learns. It stays frozen where only other models do."""
        return not self.models or any(stage.uses == POLICY for stage in self.stages)

    @property
    def needs_play(self) -> bool:
        """Whether it learns only from fresh episodes, and so cannot from a log."""
        steers = any(isinstance(stage, RolloutStage | SearchStage) for stage in self.stages)
        credits = any(isinstance(stage, CreditStage) for stage in self.stages)
        restarts = any(isinstance(stage, LearnStage) and stage.restart for stage in self.stages)
        return steers or restarts or (credits and self.trains_policy)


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
    for stem, path in paths.items():
        if _spelling(stem) == _spelling(name):
            return _read(path)
    others = {other: r for r in builtin() for other in (*r.aliases, *r.covers)}
    for other, recipe in others.items():
        if _spelling(other) == _spelling(name):
            return recipe
    near = get_close_matches(name.lower(), [other.lower() for other in others], cutoff=0.75)
    raise unknown("method", name, [*paths, *near], "`perstep methods` describes them.")


def short(name: str) -> str:
    """Return a part's name without its file or module, or the function that it was made in."""
    return name.rpartition(":")[2].rpartition("<locals>.")[2]


def _spelling(name: str) -> str:
    """Ignore case, spaces and punctuation, and read `²` as `2` and `++` as `pp`."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower().replace("++", "pp"))


def _read(path: Path) -> Recipe:
    """A `file.py` that a recipe names is found beside the recipe."""

    def placed(value: Any) -> Any:
        if isinstance(value, dict):
            return {placed(key): placed(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(placed, value))
        return str(path.parent / value) if isinstance(value, str) and ".py:" in value else value

    def found(stage: Any) -> Any:
        kind = _kind(stage) or ""
        if kind and (strange := stage.keys() - _STAGES[kind].model_fields.keys()):
            error = unknown(f"key of a {kind} stage:", min(strange), _STAGES[kind].model_fields)
            raise InputError(f"{path}: {error} A part's settings go in the recipe's `settings`.")
        if kind not in PARTS or not isinstance(name := stage[kind], str) or ":" in name:
            return placed(stage)
        if name not in PARTS[kind]:
            hint = "Name your own as file.py:name."
            raise InputError(f"{path}: {unknown(f'{kind} stage', name, PARTS[kind], hint)}")
        return placed(stage) | {
            kind: name if kind == "judge" and name in JUDGES else PARTS[kind][name]
        }

    data = read_toml(path)
    if strange := data.keys() - Recipe.model_fields.keys():
        raise InputError(f"{path}: {unknown('key', min(strange), Recipe.model_fields)}")
    if isinstance(stages := data.get("stages", []), list):
        stages = list(map(found, stages))
    try:
        return Recipe(**{"name": path.stem} | data | {"stages": stages})
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from error
