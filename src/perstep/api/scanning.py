"""Asking one question of every episode of a log, and how often the answer is yes."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from perstep.api import panel
from perstep.api.judging import feedback_from
from perstep.api.log_context import log_context
from perstep.core.arguments import RESOURCES
from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.core.registry import JUDGES
from perstep.core.selecting import FIELDS
from perstep.core.steps import LABELS
from perstep.evaluate.intervals import Interval, rate
from perstep.evaluate.success import task_of
from perstep.judges.llm.scan import answer_of
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import JudgeStage, Recipe

SCAN = "scan"


class Tally(NamedTuple):
    """The answers of some episodes. `rate` is the share of yes among them, with tasks alike."""

    yes: int
    no: int
    unanswered: int
    rate: float | None
    interval: Interval


def scan(
    episodes: list[Episode], question: str, name: str, settings: Mapping[str, Any]
) -> list[Episode]:
    """Return the episodes with the answers, as feedback from the source `name`."""
    _require_free(name, question, episodes)
    given = {**settings, "question": question}
    recipe = Recipe(name=name, stages=(JudgeStage(judge=SCAN, source=name),))
    method = Pipeline(recipe, learns=False, resources=RESOURCES)
    with log_context(given, dry_run=bool(given.pop("dry_run", False))) as context:
        checked = panel.checked_settings([method], given, context)
        return panel.run(name, method, episodes, checked, context)


def tally(episodes: Sequence[Episode], name: str) -> Tally:
    """Count a scan's answers. The interval treats the task as what was sampled."""
    said, tasks = [], []
    for place, episode in enumerate(episodes):
        if (entry := answer_of(episode, name)) and "answer" in entry.meta:
            said.append(entry.meta["answer"] == "yes")
            tasks.append(task_of(episode, place))
    yes = sum(said)
    return Tally(yes, len(said) - yes, len(episodes) - len(said), *rate(said, tasks))


def tallies(
    episodes: Sequence[Episode], name: str, groups_of: Callable[[Episode], list[str]]
) -> dict[str, Tally]:
    """Return the tally of each group, the largest first."""
    groups: dict[str, list[Episode]] = {}
    for episode in episodes:
        for group in groups_of(episode) or ["(none)"]:
            groups.setdefault(group, []).append(episode)
    by_size = sorted(groups.items(), key=lambda pair: -len(pair[1]))
    return {group: tally(members, name) for group, members in by_size}


def _require_free(name: str, question: str, episodes: Sequence[Episode]) -> None:
    """A scan replaces the feedback of its name, which may only be that of the same question."""
    if not re.fullmatch(r"[A-Za-z][\w-]{0,63}", name):
        raise InputError(f"--name is one word of letters, digits, - and _, and not {name!r:.60}")
    if name != SCAN and name in (*JUDGES, *LABELS, *FIELDS):
        raise InputError(f"the name {name} means something else here: give another --name")
    for entry in (entry for episode in episodes for entry in feedback_from(episode, name)):
        is_empty = entry.meta.keys() & {"missing", "tie"}
        if not is_empty and (earlier := entry.meta.get("question")) != question:
            what = f"answers to {earlier!r:.80}" if earlier else "feedback"
            raise InputError(f"the log already has {what} named {name}: give another --name")
