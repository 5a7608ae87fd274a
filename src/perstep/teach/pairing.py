"""Pairs of lessons, from steps that answered one and the same prompt."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Annotated, Literal, NamedTuple, TypeAlias

from pydantic import Field

from perstep.core.decisions import Decision, by_prompt, is_learnable
from perstep.core.episode import Episode
from perstep.core.errors import log
from perstep.core.protocols import Metrics
from perstep.core.ratings import Rater
from perstep.core.steps import Names, action_key, action_message, listed, signal
from perstep.transforms.lessons import excerpt, instead, played, preferences, preferred

Taught: TypeAlias = tuple[list[Episode], Metrics]
Margin: TypeAlias = Annotated[float, Field(ge=0)]


class Sibling(NamedTuple):
    """One of the different actions that were taken at a prompt."""

    decision: Decision
    value: float
    visits: float

    def lesson(self, by: str) -> Episode:
        """Return this step alone as a lesson, with those before it as its context."""
        episode, place, *_ = self.decision
        return excerpt(episode, by, place, place + 1)


def siblings(
    episodes: list[Episode],
    *,
    sibling_value: Names = "q",
    rejected: Literal["worst", "runner_up", "rest"] = "worst",
    pair_margin: Margin = 0.0,
    visit_smoothing: bool = False,
) -> Taught:
    """At each prompt, prefer the action of the highest value to those that it beats by a margin.

    With `visit_smoothing` a pair's doubt is min(0.5, N_l / (N_l + max(1, N_w))), from the visits of
    its loser and its winner. Xie et al. 2024, MCTS-DPO.
    """
    taken = {"worst": slice(-1, None), "runner_up": slice(1), "rest": slice(None)}[rejected]
    lessons = []
    for best, *others in families(episodes, sibling_value):
        beaten = [other for other in others if leads(best.value, other.value, pair_margin)]
        for loser in beaten[taken]:
            share = loser.visits / (loser.visits + max(1, best.visits))
            doubt = min(0.5, share) if visit_smoothing else 0.0
            lessons += preferred(best.lesson("siblings"), loser.lesson("siblings"), doubt)
    return taught(episodes, lessons)


def corrected(episodes: list[Episode]) -> Taught:
    """Prefer each edit to the action that it corrects, and pair nothing else. ECPO."""
    lessons = []
    for episode in played(episodes):
        for place, step in enumerate(episode.own_steps, episode.shared):
            verdict = Rater().own(step) if step.train else None
            for _, edit in verdict.edits if verdict else ():
                better = instead(episode, "corrected", place, edit)
                lessons += contrast(better, episode, "corrected", place, 1)
    return taught(episodes, lessons)


def families(
    episodes: Sequence[Episode], sources: Names, setting: str = "sibling_value"
) -> Iterator[list[Sibling]]:
    """Yield the valued actions at each prompt, the best first. One taken twice gets its mean.

    `setting` is the one by which the user named the `sources`.
    """
    met: dict[bytes, dict[str, list[Sibling]]] = {}
    for episode in played(episodes):
        for key, decision in by_prompt(episode):
            if is_learnable(decision) and (value := _value(decision, sources)) is not None:
                alike = met.setdefault(key, {}).setdefault(action_key(decision.reply()), [])
                alike.append(Sibling(decision, value, signal(decision.step, "visits") or 0))
    if not met:
        log.warning("No step of a batch has %s: see %s.", " or ".join(listed(sources)), setting)
    for actions in met.values():
        yield sorted(map(_merged, actions.values()), key=lambda sibling: -sibling.value)


def contrast(
    better: Episode, worse: Episode, by: str, start: int, steps: int | None = None
) -> list[Episode]:
    """Return two episodes as a pair, from `start` for so many steps, or [] if they act alike."""
    stop = None if steps is None else start + steps
    if actions_of(better, start, stop) == actions_of(worse, start, stop):
        return []
    return preferred(excerpt(better, by, start, stop), excerpt(worse, by, start, stop))


def leads(first: float | None, second: float | None, margin: float = 0.0) -> bool:
    """Say whether both values are known, and the first is ahead by over a margin and rounding."""
    return first is not None and second is not None and first - second > margin + 1e-9


def actions_of(episode: Episode, start: int = 0, stop: int | None = None) -> tuple[str, ...]:
    """Return what an episode did between two places, as texts that equal actions share."""
    return tuple(action_key(action_message(step)) for step in episode.steps[start:stop])


def taught(episodes: list[Episode], lessons: list[Episode], **counts: float) -> Taught:
    """Return the batch with its new pairs, and their count."""
    return episodes + lessons, {"pairs": len(list(preferences(lessons)))} | counts


def _value(decision: Decision, sources: Names) -> float | None:
    """Take the lowest of the sources' scores, if the first gave one. The others may object."""
    step, episode = decision.step, decision.episode
    subjects = (step, episode) if step is episode.steps[-1] else (step,)
    scores = [
        next((x for subject in subjects if (x := signal(subject, source)) is not None), None)
        for source in listed(sources)
    ]
    return min(x for x in scores if x is not None) if scores and scores[0] is not None else None


def _merged(alike: Sequence[Sibling]) -> Sibling:
    return Sibling(alike[0].decision, fmean(s.value for s in alike), max(s.visits for s in alike))
