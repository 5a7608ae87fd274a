"""From the names of judges to methods that run on a log, and running them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any

from perstep.api.log_context import own_settings
from perstep.core.arguments import RESOURCES, Setting, choose
from perstep.core.episode import Episode
from perstep.core.errors import InputError, log
from perstep.core.loading import describe
from perstep.core.protocols import ModelError
from perstep.core.registry import JUDGES
from perstep.core.steps import LABELS
from perstep.pipeline.judging import judges_of, judging_recipes, unknown_judge
from perstep.pipeline.pipeline import Lenders, Pipeline
from perstep.pipeline.recipe import JudgeStage, Recipe


def methods_of(names: Sequence[str]) -> dict[str, Pipeline]:
    """Return each judge, or each recipe's judges, as a method."""
    sources = Counter(map(source_of, set(names)))
    if clash := [source for source, count in sources.items() if count > 1]:
        raise InputError(
            f"two judges are named {clash[0]}, and would replace each other's feedback"
        )
    if taken := sources.keys() & LABELS:
        raise InputError(f"a judge named {min(taken)} would replace people's ratings: rename it")
    return {name: Pipeline(_alone(name), learns=False, lent=RESOURCES) for name in names}


def source_of(name: str) -> str:
    """Return the source under which a judge's feedback is kept. A recipe's is its last judge's."""
    last = [stage for stage in judges_of(name).stages if isinstance(stage, JudgeStage)][-1]
    return last.name


def stored(names: Sequence[str], sources: Collection[str], given: Mapping[str, Any]) -> list[str]:
    """Return the names that stand for `sources` of feedback in a log, not for a judge to run.

    A judge runs again only if it is given the model, environment and settings that it needs.
    """
    for name in names:
        is_known = name in (*JUDGES, *sources) or ":" in name or name.endswith(".toml")
        if not is_known and name not in judging_recipes() and not Path(name).is_dir():
            raise unknown_judge(name, sources)
    return [name for name in dict.fromkeys(names) if name in sources and not _can_run(name, given)]


def chosen_settings(
    methods: Collection[Pipeline],
    given: Mapping[str, Any],
    lenders: Lenders,
    own: Mapping[str, Setting] | None = None,
) -> dict[str, Any]:
    """Check the given settings against all that are offered. Each method keeps its defaults."""
    if lenders and not any(method.resources for method in methods):
        log.warning("None of these judges uses --model or --env.")
    offered = {key: value for method in methods for key, value in method.offered.items()}
    offered |= own or {}
    given = own_settings(given, offered, lenders)
    checked = choose(offered, given)
    return {key: value for key, value in checked.items() if key in (*given, "state_changing")}


def run(
    name: str,
    method: Pipeline,
    episodes: list[Episode],
    settings: Mapping[str, Any],
    lenders: Lenders,
) -> list[Episode]:
    """Return the episodes after a method's stages. Whatever it raises is told by its name."""
    own = {key: value for key, value in settings.items() if key in method.offered}
    try:
        for stage in method.stages(method.choose(own), lenders=lenders):
            episodes = stage(episodes)[0]
    except InputError:
        raise
    except ModelError as error:
        raise InputError(f"{name}: {error}") from error
    except Exception as error:
        raise InputError(f"{name} raised {describe(error)}") from error
    return episodes


def _alone(name: str) -> Recipe:
    """A recipe's judges can label a log without the models that it would train on the labels."""
    return judges_of(name).model_copy(update={"models": {}})


def _can_run(name: str, given: Mapping[str, Any]) -> bool:
    if name not in JUDGES:
        return False
    method = methods_of([name])[name]
    lent_by = {"engine": {"model"}, "chat": {"model", "judge_model"}, "rollouts": {"env"}}
    required = {
        key for key, setting in method.offered.items() if setting.default is Parameter.empty
    }
    return required <= given.keys() and all(lent_by[r] & given.keys() for r in method.resources)
