"""What a name after `--judge` stands for, and adding such judges to a method."""

from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

from perstep.core.arguments import RESOURCES
from perstep.core.errors import InputError, unknown
from perstep.core.loading import located, name_of
from perstep.core.registry import JUDGES
from perstep.core.settings import PolicySettings, RolloutSettings, find_reward
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import CRITIC, CreditStage, JudgeStage, Recipe, SearchStage
from perstep.pipeline.recipe_files import builtin, find
from perstep.search.scoring import ENVIRONMENT


def judges_of(name: str) -> Recipe:
    """Return the recipe of one judge, of a trained reward model, or of a recipe's judges alone."""
    if name in JUDGES or (":" in name and not name.endswith(".toml")):
        return Recipe(name=name, stages=(JudgeStage(judge=name),))
    if not name.endswith(".toml") and name not in judging_recipes():
        if Path(name).is_dir():
            return Recipe(name=name, stages=(_trained(Path(name).resolve()),))
        raise unknown_judge(name)
    recipe = find(name)
    judges = [stage for stage in recipe.stages if isinstance(stage, JudgeStage)]
    if not (stages := tuple(s for s in judges if s.judge != CRITIC and not s.model)):
        raise InputError(f"{name} has no judge that works outside its own run")
    return recipe.model_copy(update={"stages": stages})


def unknown_judge(name: str, sources: Collection[str] = ()) -> InputError:
    """Return the error for a name that is no judge, nor among the `sources` of a log's feedback."""
    if name.endswith(".py"):
        return InputError(f"name the judge in {name} too, as {name}:NAME")
    if "/" in name:
        return InputError(f"unknown judge {name!r}: there is no such folder")
    hint = "Name your own as file.py:name, or a reward model by its run folder."
    if sources:
        hint += " A source of feedback in the log will do too."
    return unknown("judge", name, {*JUDGES, *sources, *judging_recipes()}, hint)


@cache
def judging_recipes() -> list[str]:
    return [r.name for r in builtin() if any(getattr(s, "judge", "") in JUDGES for s in r.stages)]


def full_name(name: str) -> str:
    """Return a name under which the judge is found from any working folder."""
    if name in JUDGES or name in judging_recipes():
        return name
    return name_of(name) if ".py:" in name else located(name)


def with_judges(recipe: Recipe, names: Sequence[str]) -> Recipe:
    """Return the recipe with these judges as its credit's rewards, or else steering its search."""
    credits = [n for n, stage in enumerate(recipe.stages) if isinstance(stage, CreditStage)]
    if recipe.search and not credits:
        return _resteered(recipe, list(map(judges_of, names)))
    if not credits or not recipe.trains_policy:
        raise InputError(
            f"--judge rewards a policy's steps, and {recipe.name} gives those no credit. To label "
            "a log, run `perstep judge` on it, and then train with --set labels=JUDGE."
        )
    before, (credit, *after) = list(recipe.stages[: credits[0]]), recipe.stages[credits[0] :]
    assert isinstance(credit, CreditStage)
    settings, paid = dict(recipe.settings), list(credit.rewards)
    for added in map(judges_of, names):
        stages = [stage for stage in added.stages if isinstance(stage, JudgeStage)]
        if stages[-1].name in paid:
            raise InputError(f"two judges are named {stages[-1].name}: rename one, or leave it out")
        present = {stage.name for stage in before if isinstance(stage, JudgeStage)}
        before += [stage for stage in stages if stage.name not in present]
        settings = _of_its_judges(added) | settings
        paid.append(stages[-1].name)
    averaged = credit.averaged
    if credit.added_judges == "mean":
        averaged += tuple(paid[len(credit.rewards) :])
    credit = credit.model_copy(update={"rewards": tuple(paid), "averaged": averaged})
    return recipe.model_copy(update={"stages": (*before, credit, *after), "settings": settings})


def steered_by(search: str | None, judge: str | None) -> Recipe:
    """Return a search alone with its judges, or with `judge` in their place."""
    if not search:
        raise InputError("--judge steers a --search. To judge a log, run `perstep judge`.")
    recipe = _search(search)
    assert recipe.search
    stage, judges = recipe.search
    settings, judges = dict(recipe.settings), [own for own in judges if not own.model]
    if judge:
        added = judges_of(ENVIRONMENT if judge == "environment" else judge)
        judges = [own for own in added.stages if isinstance(own, JudgeStage)]
        settings = _of_its_judges(added) | settings
    bare = Recipe(name=recipe.name, stages=(stage, *judges))
    offered = {*Pipeline(bare, learns=True).offered}
    known = {*offered, *PolicySettings.model_fields, *RolloutSettings.model_fields}
    if not judge and len(bare.stages) == len(recipe.stages):
        known = set(settings)  # so that a misspelt one is named
    return bare.model_copy(update={"settings": {k: settings[k] for k in settings if k in known}})


def _resteered(recipe: Recipe, added: Sequence[Recipe]) -> Recipe:
    assert recipe.search
    search, replaced = recipe.search
    stages, settings = list(recipe.stages), dict(recipe.settings)
    start = stages.index(search) + 1
    judges = [stage for one in added for stage in one.stages if isinstance(stage, JudgeStage)]
    stages[start : start + len(replaced)] = judges
    for one in added:
        settings = _of_its_judges(one) | settings
    return recipe.model_copy(update={"stages": tuple(stages), "settings": settings})


def _search(name: str) -> Recipe:
    if ":" in name and not name.endswith(".toml"):
        return Recipe(name=name, stages=(SearchStage(search=name),))
    try:
        if (recipe := find(name)).search:
            return recipe
    except InputError:
        if name.endswith(".toml"):
            raise
    searches = [recipe.name for recipe in builtin() if recipe.search]
    raise unknown("search", name, searches, "Name your own as file.py:name, or by a recipe file.")


def _of_its_judges(recipe: Recipe) -> dict[str, object]:
    """Leave out the settings that a recipe has for its credit and its run."""
    offered = Pipeline(recipe, learns=False, resources=RESOURCES).offered
    return {key: value for key, value in recipe.settings.items() if key in offered}


def _trained(folder: Path) -> JudgeStage:
    """A model's scores go by the name of its run, so that several can judge one batch."""
    if not find_reward(folder):
        raise InputError(f"{folder} holds no reward model: train one with `perstep train --data`")
    run = folder.parent if folder.name == "reward" else folder
    fixed = {"reward_model": str(folder), "rescale": False}
    return JudgeStage(judge="reward_model", source=f"{run.name}_model", settings=fixed, live=True)
