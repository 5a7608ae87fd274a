"""Choosing which of the steps that were played are imitated, and how much."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from perstep.core.decisions import Decision
from perstep.core.episode import Episode
from perstep.core.errors import log
from perstep.core.groups import groups
from perstep.core.protocols import Metrics
from perstep.core.ratings import Rater, rater
from perstep.core.steps import LABELS, Names, rating
from perstep.teach.pairing import actions_of
from perstep.transforms.lessons import excerpt, imitated, instead, played, was_played
from perstep.transforms.rated_replies import examples


def good_steps(episodes: list[Episode], *, labels: Names = LABELS) -> list[Episode]:
    """Imitate each good turn, and each correction. Wrong and unrated turns stay as context.

    These are the turns that `export --as sft` takes. Where nothing is rated good and no outcome is
    known, the episodes are demonstrations: every turn that is not wrong is good.
    """
    rate = _rater(played(episodes), labels)
    marked, corrections = [], []
    for episode in episodes:
        weights = [0.0] * len(episode.steps)
        found = examples(episode, rate, Counter()) if was_played(episode) else ()
        for decision, reply, good, _ in found:
            turn = _turn_of(decision)
            if reply != decision.reply():
                corrections.append(imitated(instead(episode, "good_steps", turn.start, reply)))
            elif good:
                weights[turn.start : turn.stop] = [1.0] * len(turn)
        marked.append(imitated(episode, weights) if any(weights) else episode)
    return marked + corrections


def successes(
    episodes: list[Episode],
    *,
    keep_per_task: Annotated[int, Field(ge=1)] = 10,
    labels: Names = LABELS,
) -> tuple[list[Episode], Metrics]:
    """Imitate, of each task, at most `keep_per_task` different successes. ReST-EM.

    The cap keeps easy tasks from crowding out the hard ones. A branch is imitated from its start.
    """
    chosen, solved = list[Episode](), 0
    for group in groups(played(episodes)):
        distinct = {actions_of(e): e for e in group if e.steps and succeeded(e, labels)}
        chosen += list(distinct.values())[:keep_per_task]
        solved += bool(distinct)
    if not chosen:
        log.warning("No episode of a round succeeded, so none is imitated: raise samples.")
    whole = {id(episode) for episode in chosen if not episode.shared}
    marked = [imitated(episode) if id(episode) in whole else episode for episode in episodes]
    branches = [imitated(excerpt(episode, "successes")) for episode in chosen if episode.shared]
    return marked + branches, {"kept": len(chosen), "tasks": solved}


def successful(episodes: list[Episode]) -> list[Episode]:
    """Drop the episodes that broke, or are known not to have succeeded."""
    return [e for e in episodes if e.status != "failed" and succeeded(e) is not False]


def unsuccessful(episodes: list[Episode]) -> list[Episode]:
    """Keep the episodes that ended and are not known to have succeeded."""
    return [e for e in episodes if e.status in ("done", "truncated") and not e.success]


def succeeded(episode: Episode, labels: Names = LABELS) -> bool | None:
    """Say whether an episode did well: by its rating from `labels`, or else by its outcome."""
    return score > 0 if (score := rating(episode, labels)) else episode.success


def _rater(episodes: Sequence[Episode], labels: Names) -> Rater:
    rate = rater(labels)
    said = (rate.own(step) for episode in episodes for step in episode.steps)
    is_rated = any(verdict and verdict.good for verdict in said)
    has_outcomes = any(rate.success(episode) is not None for episode in episodes)
    return rate if is_rated or has_outcomes else replace(rate, unrated="good")


def _turn_of(decision: Decision) -> range:
    """Return the places of a turn's pieces, up to this one."""
    steps, start = decision.episode.steps, decision.place
    while start and steps[start].continues and not steps[start - 1].observation:
        start -= 1
    return range(start, decision.place + 1)
