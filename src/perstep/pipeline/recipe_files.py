"""Reading a recipe from its file, and finding a built-in one by name."""

import json
import re
import unicodedata
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from perstep.core.arguments import settings_of
from perstep.core.errors import InputError, explain, unknown
from perstep.core.files import read_toml
from perstep.core.registry import PARTS, find_part, require_part
from perstep.pipeline.recipe import STAGES, CreditStage, LearnStage, Recipe, stage_kind

_FOLDER = Path(__file__).parents[1] / "methods"


def builtin() -> list[Recipe]:
    """Return the recipes that come with perstep."""
    return [_read_built_in(path) for path in _paths().values()]


def is_built_in(recipe: Recipe) -> bool:
    """Say whether this very recipe comes with perstep, and not just one of its name."""
    return _spelling(recipe.name) in _paths() and find(recipe.name) == recipe


def find(name: str) -> Recipe:
    """Return a built-in recipe, a TOML file's, or the plain one around an estimator or a loss."""
    if name.endswith(".toml"):
        return _read(Path(name))
    if ":" in name:
        return _around(name)
    if path := _paths().get(_spelling(name)):
        return _read_built_in(path)
    others = {other: r for r in builtin() for other in (*r.aliases, *r.covers)}
    for other, recipe in others.items():
        if _spelling(other) == _spelling(name):
            return recipe
    near = get_close_matches(name.lower(), [other.lower() for other in others], cutoff=0.75)
    names = [path.stem for path in _paths().values()]
    raise unknown("method", name, [*names, *near], "`perstep methods` describes them.")


def _around(name: str) -> Recipe:
    """A loss gets a second epoch, since every ratio is 1 in the first."""
    parameters = list(settings_of(find_part("credit", name)))
    if parameters[:1] != ["tokens"] and parameters[:2] != ["data", "engine"]:
        return Recipe(name=name, stages=(CreditStage(credit=name), LearnStage(learn="policy")))
    learn = LearnStage(learn="policy", objectives={name: 1.0})
    return Recipe(name=name, settings={"epochs": 2}, stages=(CreditStage(credit="grpo"), learn))


@cache
def _paths() -> dict[str, Path]:
    """Return the file of each built-in recipe, by the spelling of its name."""
    return {_spelling(path.stem): path for path in sorted(_FOLDER.glob("*.toml"))}


@cache
def _read_built_in(path: Path) -> Recipe:
    return _read(path)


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
        is_part = isinstance(value, str) and re.fullmatch(r".+\.py:[\w.]+", value)
        return str(path.parent / value) if is_part else value

    def found(stage: Any) -> Any:
        if not (kind := stage_kind(stage)):
            return stage
        fields = STAGES[kind].model_fields.keys() - {"arguments"}
        own = {key: value for key, value in stage.items() if key in fields}
        return placed(own | {"arguments": {k: v for k, v in stage.items() if k not in fields}})

    data = read_toml(path)
    if strange := data.keys() - Recipe.model_fields.keys():
        raise InputError(f"{path}: {unknown('key', min(strange), Recipe.model_fields)}")
    if isinstance(stages := data.get("stages", []), list):
        stages = list(map(found, stages))
    try:
        recipe = Recipe(**{"name": path.stem} | data | {"stages": stages})
        for kind, name in (part for stage in recipe.stages for part in stage.parts):
            if kind == "credit" and name in PARTS["shaping"]:
                raise InputError(f"{name} is a reward shaping: write {_usual_stage(name)}")
            require_part(kind, name)
    except ValidationError as error:
        raise InputError(f"{path}: {explain(error)}") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    return recipe


def _usual_stage(shaping: str) -> str:
    """Return the keys of a stage with this shaping, as the built-in recipes have them."""
    stages = (s for recipe in builtin() for s in recipe.stages if isinstance(s, CreditStage))
    stage = max((s for s in stages if s.shaping == shaping), key=lambda s: len(s.arguments))
    keys = dict(stage.parts) | stage.arguments
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())
