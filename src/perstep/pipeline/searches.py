"""A recipe's search, with the judges that steer it."""

from collections.abc import Container, Mapping, Sequence
from functools import partial
from itertools import dropwhile, takewhile
from typing import Any

from perstep.core.errors import InputError
from perstep.core.loading import naming_errors
from perstep.core.settings import PolicySettings
from perstep.models.base import Model
from perstep.pipeline.recipe import JudgeStage
from perstep.pipeline.slots import Slot, slots_of
from perstep.search.core import SearchSettings
from perstep.search.driver import models_of
from perstep.search.scoring import ENVIRONMENT, JudgePanel, PanelJudge
from perstep.search.session import SearchPlan
from perstep.trainer.context import Context


def search_plan(
    slots: Sequence[Slot],
    chosen: Mapping[str, Any],
    policy: Model,
    sampling: PolicySettings,
    context: Context,
) -> SearchPlan:
    """Return the search among the slots, steered by the judges that directly follow it.

    With no judge, it is steered by what the environment reveals.
    """
    search, *later = dropwhile(lambda slot: slot.kind != "search", slots)
    settings = search_settings(search, chosen)
    judges = list(takewhile(lambda slot: slot.kind == "judge", later))
    if not judges and settings.reveal != "nothing":
        judges = slots_of(JudgeStage(judge=ENVIRONMENT), {})
    if settings.reveal == "nothing" and any(slot.name == ENVIRONMENT for slot in judges):
        raise InputError("the judge environment needs reveal = 'feedback' or 'outcome'")
    panel = JudgePanel([_panel_judge(slot, chosen, context) for slot in judges])
    strategy, models = search.bind(chosen, Context()).call, models_of(policy, sampling)
    return SearchPlan(strategy, settings, panel, models, chosen["prompts"])


def search_settings(search: Slot, chosen: Mapping[str, Any]) -> SearchSettings:
    """Return those of a search's settings that every search has."""
    values = search.values(chosen)
    return SearchSettings.checked({key: values[key] for key in SearchSettings.model_fields})


def _panel_judge(slot: Slot, chosen: Mapping[str, Any], context: Context) -> PanelJudge:
    assert isinstance(slot.stage, JudgeStage)
    required = [name for name in slot.resources if slot.parameters[name].default is not None]
    needed = required or slot.resources[:1]
    if len(needed) > 1 or set(needed) - {"engine", "chat"}:
        raise InputError(
            f"{slot.stage.name} uses {' and '.join(needed)}, and so cannot steer a search: that "
            "takes a judge that uses one model at most, and never the environment"
        )
    judge = slot.bind(chosen, context.only(needed)).call
    guard = partial(naming_errors, slot.name)
    return PanelJudge(slot.stage.name, judge, _model_used(slot, judge.keywords), guard)


def _model_used(slot: Slot, arguments: Container[str]) -> str | None:
    if "chat" in arguments:
        return "chat"
    loads_its_own = any(key.endswith("_model") for key in slot.parameters)
    return "engine" if "engine" in arguments or loads_its_own else None
