"""Pairs of a better and a worse reply to one prompt."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from perstep.core.decision import Decision, StepPair, by_prompt, decisions, is_learnable
from perstep.core.episode import Episode
from perstep.core.ratings import Rater
from perstep.core.steps import action_key


def pairs(episodes: Sequence[Episode], rate: Rater) -> Iterator[StepPair]:
    """Yield the pairs of every kind, each once, and none whose two sides say the same."""
    seen = set()
    for find in (corrections, alternatives, forks):
        for pair in find(episodes, rate):
            chosen, rejected = action_key(pair.chosen), action_key(pair.rejected)
            key = id(pair.decision.episode), pair.decision.place, chosen, rejected
            if chosen != rejected and key not in seen:
                seen.add(key)
                yield pair


def corrections(episodes: Iterable[Episode], rate: Rater) -> Iterator[StepPair]:
    """Pair each correction with the action that it corrects."""
    for episode in episodes:
        for decision in filter(is_learnable, decisions(episode)):
            verdict = rate.own(decision.step)
            for rank, edit in verdict.edits if verdict else ():
                yield StepPair(
                    decision, decision.reply(edit), decision.reply(), f"a {rank}'s correction"
                )


def alternatives(episodes: Iterable[Episode], rate: Rater) -> Iterator[StepPair]:
    """Pair a good step, or a wrong one's correction, with each alternative that is rated below 0.

    A step's `meta["alternatives"]` lists them as {"text", "rating"}, as for PRM800K.
    """
    for episode in episodes:
        for decision in filter(is_learnable, decisions(episode)):
            listed, verdict = decision.step.meta.get("alternatives"), rate.own(decision.step)
            if isinstance(listed, list) and verdict and (verdict.good or verdict.edits):
                chosen = decision.reply(verdict.edits[0][1] if verdict.edits else None)
                for other in filter(_is_rated_wrong, listed):
                    yield StepPair(
                        decision, chosen, decision.reply(other["text"]), "rated alternatives"
                    )


def forks(episodes: Iterable[Episode], rate: Rater) -> Iterator[StepPair]:
    """Where trials of a task met the same prompt, pair each action with the best that beats it.

    Actions are compared by their own verdicts, and where those tie, by the mean outcome of the
    trials that took them. An action that is rated wrong is never chosen.
    """
    met: dict[bytes, dict[str, list[Decision]]] = {}
    for episode in episodes:
        for key, decision in by_prompt(episode):
            if is_learnable(decision):
                taken = met.setdefault(key, {})
                taken.setdefault(action_key(decision.reply()), []).append(decision)
    for taken in (actions for actions in met.values() if len(actions) > 1):
        options = [_option(alike, rate) for alike in taken.values()]
        options.sort(key=lambda o: (o.rating, o.outcome is not None, o.outcome), reverse=True)
        best = options[0]
        for worse in options[1:]:
            if by := _beats(best, worse):
                yield StepPair(worse.decision, best.decision.reply(), worse.decision.reply(), by)


class _Option(NamedTuple):
    decision: Decision
    rating: int
    outcome: float | None


def _option(alike: Sequence[Decision], rate: Rater) -> _Option:
    """Sum up the trials that took one action. Its rating is the sign of their verdicts' sum."""
    verdicts = [rate.own(decision.step) for decision in alike]
    votes = sum(1 if v.good else -1 for v in verdicts if v and v.good is not None)
    outcomes = [x for decision in alike if (x := _outcome(decision.episode, rate)) is not None]
    return _Option(alike[0], (votes > 0) - (votes < 0), fmean(outcomes) if outcomes else None)


def _outcome(episode: Episode, rate: Rater) -> float | None:
    success = rate.success(episode)
    if episode.outcome is not None and success == episode.success:
        return episode.outcome
    return None if success is None else float(success)


def _beats(best: _Option, other: _Option) -> str | None:
    known = best.outcome is not None and other.outcome is not None
    lead = (best.outcome or 0) - (other.outcome or 0) if known else 0
    if best.rating > other.rating and (other.rating < 0 or lead >= 0):
        return "ratings of trials"
    return "outcomes of trials" if best.rating == other.rating == 0 and lead > 1e-9 else None


def _is_rated_wrong(other: Any) -> bool:
    is_text = isinstance(other, dict) and isinstance(other.get("text"), str)
    return is_text and isinstance(other.get("rating"), int | float) and other["rating"] < 0
