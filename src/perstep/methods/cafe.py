"""CAFE: a policy that learns when to ask for advice, and how to give it."""

from collections import defaultdict
from statistics import fmean
from typing import Annotated

from pydantic import Field

from perstep import Episode
from perstep.core import Metrics
from perstep.judges import ADVISED_BY, review_metrics, settled_cases, with_outcome, with_replaced


def requests(episodes: list[Episode]) -> tuple[list[Episode], Metrics]:
    """Reward the policy for asking a critic, by how much advice raised the task's return. CAFE.

    The policy is its own critic. It learns from its choice to ask, and not from the advice's words.
    """
    cases, gains, paid = settled_cases(episodes), defaultdict[str | None, list[float]](list), []
    for case in cases:
        gains[case.episode.group] += [case.gain] * bool(case.revisions)
    for review, episode, _, revised in cases:
        made = with_outcome(review, fmean(gains[episode.group]) if revised else 0.0)
        if revised:
            made.steps = [*made.steps[:-1], made.steps[-1].model_copy(update={"train": False})]
        paid.append(made)
    return with_replaced(episodes, paid), review_metrics(cases)


def reweighted(
    episodes: list[Episode], *, advice_shift: Annotated[float, Field(ge=0, le=1)] = 0.5
) -> list[Episode]:
    """Scale advantages by 1 - advice_shift before a request, and 1 + advice_shift after. CAFE."""
    revised = [episode for episode in episodes if episode.parent and ADVISED_BY in episode.meta]
    latest_first = sorted(revised, key=lambda episode: -episode.shared)
    asked_at = {e.parent.episode: e.shared for e in latest_first if e.parent}

    def scaled(episode: Episode, stop: int, factor: float) -> Episode:
        steps = [
            step.model_copy(update={"advantage": factor * step.advantage})
            if step.advantage and place < stop
            else step
            for place, step in enumerate(episode.steps)
        ]
        return episode.model_copy(update={"steps": steps})

    before = [scaled(e, asked_at[e.id], 1 - advice_shift) for e in episodes if e.id in asked_at]
    after = [scaled(episode, len(episode.steps), 1 + advice_shift) for episode in revised]
    return with_replaced(episodes, before + after)
