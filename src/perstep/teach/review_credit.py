"""What a critic's reviews were worth, by the revisions that followed their advice."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from perstep.core.episode import Episode
from perstep.core.protocols import Metrics
from perstep.teach.revising import ADVISED_BY, Case, cases_of, words_of
from perstep.transforms.lessons import addressed, imitated, lesson, preferred

Advisor: TypeAlias = Literal["policy", "critic"]


def improvement(
    episodes: list[Episode], *, verdict_weight: Annotated[float, Field(ge=0)] = 0.25
) -> tuple[list[Episode], Metrics]:
    """Pay a review its gain, + verdict_weight if it stopped a failure or passed a success.

    The gain is WaltzRL's improvement reward. A review whose revisions all broke is left unscored.
    """
    cases = _settled(episodes)
    right = [(case.stopped_at is None) == bool(case.episode.success) for case in cases]
    paid = [
        _paid(case.review, case.gain + verdict_weight * is_right)
        for case, is_right in zip(cases, right, strict=True)
    ]
    return _replaced(episodes, paid), _measured(cases) | ({"right": fmean(right)} if cases else {})


def requests(episodes: list[Episode]) -> tuple[list[Episode], Metrics]:
    """Pay a request for advice the mean gain of its task's requests, and going without it 0. CAFE.

    The policy is its own critic, so the reviews become its to learn from, all but their words.
    """
    cases, gains, paid = _settled(episodes), defaultdict[str | None, list[float]](list), []
    for case in cases:
        gains[case.episode.group] += [case.gain] * bool(case.revisions)
    for review, episode, _, revised in cases:
        made = addressed(_paid(review, fmean(gains[episode.group]) if revised else 0.0), "policy")
        if revised:
            made.steps = [*made.steps[:-1], made.steps[-1].model_copy(update={"train": False})]
        paid.append(made)
    return _replaced(episodes, paid), _measured(cases)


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
    return _replaced(episodes, before + after)


def advice_pairs(episodes: list[Episode], *, advisor: Advisor = "policy") -> list[Episode]:
    """Add, of the advice on each step, that which gained most against that which gained least."""
    rivals = defaultdict[tuple[str | None, int | None], list[Case]](list)
    for case in cases_of(episodes):
        if case.revisions:
            rivals[case.episode.id, case.stopped_at].append(case)
    pairs = []
    for cases in rivals.values():
        best, worst = (pick(cases, key=lambda case: case.gain) for pick in (max, min))
        if best.gain > worst.gain and words_of(best.review) != words_of(worst.review):
            sides = [lesson(c.review, "advice_pairs", c.review.steps[-1:]) for c in (best, worst)]
            pairs += [addressed(side, advisor) for side in preferred(sides[0], sides[1])]
    return episodes + pairs


def vindicated(
    episodes: list[Episode], *, advisor: Advisor = "policy"
) -> tuple[list[Episode], Metrics]:
    """Imitate each review that passed a success, or whose advice turned a failure into one.

    Critic-CoT and AutoMathCritique, which so need no label on any step.
    """
    cases = list(cases_of(episodes))
    kept = [
        addressed(imitated(lesson(review, "vindicated", review.steps)), advisor)
        for review, episode, place, revised in cases
        if (place is None if episode.success else any(e.success for e in revised))
    ]
    return episodes + kept, {"reviews": len(cases), "kept": len(kept)}


def _settled(episodes: Sequence[Episode]) -> list[Case]:
    """Return the cases whose gain is known: all but those whose every revision broke."""
    tried = {episode.meta[ADVISED_BY] for episode in episodes if ADVISED_BY in episode.meta}
    return [case for case in cases_of(episodes) if case.revisions or case.review.id not in tried]


def _paid(review: Episode, reward: float) -> Episode:
    return review.model_copy(update={"outcome": reward})


def _replaced(episodes: Sequence[Episode], changed: Sequence[Episode]) -> list[Episode]:
    by_id = {episode.id: episode for episode in changed}
    return [by_id.get(episode.id, episode) for episode in episodes]


def _measured(cases: Sequence[Case]) -> Metrics:
    columns = {
        "stopped": [float(case.stopped_at is not None) for case in cases],
        "gain": [case.gain for case in cases if case.revisions],
    }
    return {name: fmean(values) for name, values in columns.items() if values}
