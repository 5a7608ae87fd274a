"""What a critic's reviews were worth, by the revisions that followed their advice."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from perstep.core.data import Data, PreferencePair, SFTExample
from perstep.core.episode import Episode
from perstep.core.excerpts import derived
from perstep.core.protocols import Metrics
from perstep.judges.critic.revisions import ADVISED_BY, Case, cases_of, words_of

Advisor: TypeAlias = Literal["policy", "critic"]


def improvement(
    episodes: list[Episode], *, verdict_weight: Annotated[float, Field(ge=0)] = 0.25
) -> tuple[list[Episode], Metrics]:
    """Reward a review by its gain, plus verdict_weight if it stopped a failure or passed a success.

    The gain is WaltzRL's improvement reward. A review whose revisions all broke is left unscored.
    """
    cases = settled_cases(episodes)
    right = [(case.stopped_at is None) == bool(case.episode.success) for case in cases]
    paid = [
        with_outcome(case.review, case.gain + verdict_weight * is_right)
        for case, is_right in zip(cases, right, strict=True)
    ]
    return with_replaced(episodes, paid), review_metrics(cases) | (
        {"right": fmean(right)} if cases else {}
    )


def advice_pairs(episodes: list[Episode], *, advisor: Advisor = "policy") -> Data:
    """Add, of the advice on each step, that which gained most against that which gained least."""
    rivals = defaultdict[tuple[str | None, int | None], list[Case]](list)
    for case in cases_of(episodes):
        if case.revisions:
            rivals[case.episode.id, case.stopped_at].append(case)
    pairs = []
    for cases in rivals.values():
        best, worst = (pick(cases, key=lambda case: case.gain) for pick in (max, min))
        if best.gain > worst.gain and words_of(best.review) != words_of(worst.review):
            chosen, rejected = (derived(c.review, c.review.steps[-1:]) for c in (best, worst))
            pairs.append(PreferencePair(chosen, rejected, model=advisor))
    return Data(episodes, pairs=pairs)


def vindicated(episodes: list[Episode], *, advisor: Advisor = "policy") -> tuple[Data, Metrics]:
    """Imitate each review that passed a success, or whose advice turned a failure into one.

    Critic-CoT and AutoMathCritique, which so need no label on any step.
    """
    cases = list(cases_of(episodes))
    kept = [
        SFTExample(derived(review, review.steps), model=advisor)
        for review, episode, place, revised in cases
        if (place is None if episode.success else any(e.success for e in revised))
    ]
    return Data(episodes, kept), {"reviews": len(cases), "kept": len(kept)}


def settled_cases(episodes: Sequence[Episode]) -> list[Case]:
    """Return the cases whose gain is known: all but those whose every revision broke."""
    tried = {episode.meta[ADVISED_BY] for episode in episodes if ADVISED_BY in episode.meta}
    return [case for case in cases_of(episodes) if case.revisions or case.review.id not in tried]


def with_outcome(review: Episode, reward: float) -> Episode:
    """Return a copy of a review with this reward as its outcome."""
    return review.model_copy(update={"outcome": reward})


def with_replaced(episodes: Sequence[Episode], changed: Sequence[Episode]) -> list[Episode]:
    """Return the episodes, with the changed ones in place of those that have their ids."""
    by_id = {episode.id: episode for episode in changed}
    return [by_id.get(episode.id, episode) for episode in episodes]


def review_metrics(cases: Sequence[Case]) -> Metrics:
    """Return the share of reviews that stopped a step, and the mean gain of their advice."""
    columns = {
        "stopped": [float(case.stopped_at is not None) for case in cases],
        "gain": [case.gain for case in cases if case.revisions],
    }
    return {name: fmean(values) for name, values in columns.items() if values}
