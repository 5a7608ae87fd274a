"""From the names of judges to methods that run on a log, and running them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from inspect import Parameter
from pathlib import Path
from typing import Any

from perstep.api.log_context import own_settings
from perstep.core.arguments import RESOURCES
from perstep.core.data import Data
from perstep.core.episode import Episode
from perstep.core.errors import InputError, log
from perstep.core.loading import describe
from perstep.core.protocols import ModelError
from perstep.core.registry import JUDGES
from perstep.core.steps import LABELS
from perstep.pipeline.judging import judges_of, judging_recipes, unknown_judge
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import JudgeStage, Recipe
from perstep.trainer.context import Context, run_stages


def pipelines_of(names: Sequence[str]) -> dict[str, Pipeline]:
    """Return each judge, or each recipe's judges, as a method."""
    sources = Counter(map(source_of, set(names)))
    if clash := [source for source, count in sources.items() if count > 1]:
        raise InputError(
            f"two judges are named {clash[0]}, and would replace each other's feedback"
        )
    if taken := sources.keys() & LABELS:
        raise InputError(f"a judge named {min(taken)} would replace people's ratings: rename it")
    return {name: Pipeline(_alone(name), learns=False, resources=RESOURCES) for name in names}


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


def run(
    name: str,
    method: Pipeline,
    episodes: list[Episode],
    settings: Mapping[str, Any],
    context: Context,
) -> list[Episode]:
    """Return the episodes after a method's stages. Whatever it raises is told by its name."""
    try:
        stages = method.stages(method.take(dict(settings)), context)
        return run_stages(stages, Data(episodes), context).episodes
    except InputError:
        raise
    except ModelError as error:
        raise InputError(f"{name}: {error}") from error
    except Exception as error:
        raise InputError(f"{name} raised {describe(error)}") from error


def _alone(name: str) -> Recipe:
    """A recipe's judges can label a log without the models that it would train on the labels."""
    return judges_of(name).model_copy(update={"models": {}})


def _can_run(name: str, given: Mapping[str, Any]) -> bool:
    if name not in JUDGES:
        return False
    method = pipelines_of([name])[name]
    given_by = {"engine": {"model"}, "chat": {"model", "judge_model"}, "rollouts": {"env"}}
    required = {
        key for key, own in method.slots[0].settings.items() if own.default is Parameter.empty
    }
    return required <= given.keys() and all(given_by[r] & given.keys() for r in method.resources)


def checked_settings(
    methods: Collection[Pipeline],
    given: Mapping[str, Any],
    context: Context,
    others: Collection[str] = (),
) -> dict[str, Any]:
    """Return the given settings, once every method has accepted its own, or they are `others`."""
    if context.resources and not any(method.resources for method in methods):
        log.warning("None of these judges uses --model or --env.")
    own = own_settings(given, {*others, *(key for m in methods for key in m.offered)}, context)
    chosen = [method.take(dict(own)) for method in methods]
    return {
        key: v for values in chosen for key, v in values.items() if key == "state_changing"
    } | own
