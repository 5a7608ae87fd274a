"""The methods that an audit compares, each cut down to the stages that give credit."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from perstep.core.arguments import DEVICE
from perstep.core.errors import InputError
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import CRITIC, JudgeStage, LearnStage, Recipe, RolloutStage
from perstep.pipeline.recipe_files import builtin, find

Candidates: TypeAlias = Mapping[str, tuple[Pipeline, Mapping[str, Any]]]

_BEST_KNOWN = ("graph", "grpo", "gigpo", "dr-grpo", "rloo", "reinforce++")


def candidates(names: Sequence[str], given: dict[str, Any]) -> Candidates:
    """Return these methods with their settings, which are taken out of `given`.

    With no names, they are all the methods that need nothing but the episodes.
    """
    recipes = [find(name) for name in names] or _on_episodes_alone()
    methods = {recipe.name: _crediting(recipe) for recipe in recipes}
    offered = {key for method in methods.values() for key in method.offered}
    taken = {key: given[key] if key == DEVICE else given.pop(key) for key in offered & given.keys()}
    return {
        name: (method, method.choose({k: v for k, v in taken.items() if k in method.offered}))
        for name, method in methods.items()
    }


def _on_episodes_alone() -> list[Recipe]:
    plain = {
        recipe.name: recipe
        for recipe in builtin()
        if recipe.family == "credit"
        and not any(s.live or s.uses for s in recipe.stages if not isinstance(s, LearnStage))
    }
    return [plain[name] for name in dict.fromkeys([*_BEST_KNOWN, *plain])]


def _crediting(recipe: Recipe) -> Pipeline:
    if any(isinstance(stage, RolloutStage) for stage in recipe.stages):
        raise InputError(
            f"{recipe.name} changes which episodes are played, but an audit compares methods on "
            "the same ones"
        )
    kept = [stage for stage in recipe.stages if not isinstance(stage, LearnStage)]
    if any(s.uses or (isinstance(s, JudgeStage) and s.judge == CRITIC) for s in kept):
        raise InputError(f"{recipe.name} learns its credit in training, so it cannot be audited")
    stages = [stage.model_copy(update={"live": False}) for stage in kept]
    return Pipeline(recipe.model_copy(update={"stages": stages}), learns=False)
