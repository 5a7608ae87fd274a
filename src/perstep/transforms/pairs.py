"""Making preference pairs: of rival steps, of a group's episodes, or of a step and its edit."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import permutations
from statistics import fmean
from typing import Annotated, Literal, NamedTuple, TypeAlias

from pydantic import Field

from perstep.core.data import Data, PreferencePair
from perstep.core.decision import Decision, by_prompt, decisions, is_learnable
from perstep.core.episode import Episode
from perstep.core.errors import log
from perstep.core.excerpts import excerpt, with_action
from perstep.core.grouping import groups, played
from perstep.core.ratings import Rater
from perstep.core.steps import Names, action_key, actions_of, listed, signal
from perstep.transforms.rules import Rule, function_of, warn_if_absent

Margin: TypeAlias = Annotated[float, Field(ge=0)]


Pick: TypeAlias = Literal["worst", "runner_up", "rest", "all"]


class Candidate(NamedTuple):
    """A step or an episode that may become one side of a pair. `decision` is its first step."""

    decision: Decision
    value: float
    visits: float = 0.0
    is_episode: bool = False

    def side(self) -> Episode:
        """Return it as one side of a pair, with any steps before it as context."""
        episode, place, *_ = self.decision
        return excerpt(episode) if self.is_episode else excerpt(episode, place, place + 1)


def make_pairs(
    episodes: list[Episode],
    *,
    among: Literal["group", "prompt", "episode"] = "group",
    score: Rule = "return",
    pick: Pick = "worst",
    pair_margin: Margin = 0.0,
    learner: str | None = None,
) -> Data:
    """Rank rivals by the rule `score`, and prefer one to another that it beats by the margin.

    The rivals are a group's episodes, the steps that answered one prompt, or the steps of one
    episode. `pick` sets the best against the worst, the runner-up or all the rest, or with `all`
    pairs every two. The recipe's model `learner` learns from the pairs.
    """
    pairs = [
        PreferencePair(better.side(), worse.side(), model=learner)
        for ranked in rivals(episodes, among, score)
        for better, worse in picked(ranked, pick, pair_margin)
        if among != "group" or _act_otherwise(better, worse)
    ]
    return Data(episodes, pairs=pairs)


def siblings(
    episodes: list[Episode],
    *,
    sibling_value: Names = "q",
    rejected: Literal["worst", "runner_up", "rest"] = "worst",
    pair_margin: Margin = 0.0,
    visit_smoothing: bool = False,
) -> Data:
    """At each prompt, prefer the action of the highest value to those that it beats by a margin.

    With `visit_smoothing` a pair's label smoothing is min(0.5, N_l / (N_l + max(1, N_w))), from the
    visits of its loser and its winner. Xie et al. 2024, MCTS-DPO.
    """
    pairs = []
    for ranked in families(episodes, sibling_value):
        for best, loser in picked(ranked, rejected, pair_margin):
            share = loser.visits / (loser.visits + max(1, best.visits))
            smoothing = min(0.5, share) if visit_smoothing else 0.0
            pairs.append(PreferencePair(best.side(), loser.side(), smoothing))
    return Data(episodes, pairs=pairs)


def corrected(episodes: list[Episode]) -> Data:
    """Prefer each edit to the action that it corrects, and pair nothing else. ECPO."""
    pairs = []
    for episode in played(episodes):
        for place, step in enumerate(episode.own_steps, episode.shared):
            verdict = Rater().own(step) if step.train else None
            for _, edit in verdict.edits if verdict else ():
                pairs += contrast(with_action(episode, place, edit), episode, place, 1)
    return Data(episodes, pairs=pairs)


def rivals(
    episodes: Sequence[Episode], among: Literal["group", "prompt", "episode"], score: Rule
) -> Iterator[list[Candidate]]:
    """Yield each set of rivals that have a score, the best first."""
    value = function_of(score)
    warn_if_absent(score, episodes, of_steps=among != "group")
    if among == "prompt":
        yield from _by_prompt(episodes, lambda decision: value(decision.step))
        return
    sets: Iterable[list[Candidate]]
    if among == "group":
        sets = (
            [Candidate(next(decisions(e)), value(e), is_episode=True) for e in group]
            for group in groups(played(episodes))
        )
    else:
        sets = (
            [Candidate(d, value(d.step)) for d in decisions(episode) if is_learnable(d)]
            for episode in played(episodes)
        )
    for candidates in sets:
        if scored := [candidate for candidate in candidates if candidate.value is not None]:
            yield sorted(scored, key=lambda candidate: candidate.value)[::-1]


def picked(
    ranked: Sequence[Candidate], pick: Pick, margin: float = 0.0
) -> list[tuple[Candidate, Candidate]]:
    """Return a better and a worse candidate for each pair that is to be made."""
    if pick == "all":
        return [(a, b) for a, b in permutations(ranked, 2) if leads(a.value, b.value, margin)]
    best, *others = ranked
    beaten = [(best, other) for other in others if leads(best.value, other.value, margin)]
    return {"worst": beaten[-1:], "runner_up": beaten[:1], "rest": beaten}[pick]


def families(
    episodes: Sequence[Episode], sources: Names, setting: str = "sibling_value"
) -> list[list[Candidate]]:
    """Return the actions at each prompt that the `sources` have scored, the best first.

    `setting` is the one by which the user named the sources.
    """
    if not (found := list(_by_prompt(episodes, partial(_value, sources=sources)))):
        log.warning("No step of a batch has %s: see %s.", " or ".join(listed(sources)), setting)
    return found


def contrast(
    better: Episode, worse: Episode, start: int = 0, steps: int | None = None
) -> list[PreferencePair]:
    """Return two episodes as one pair, from `start` for so many steps, or [] if they act alike."""
    stop = None if steps is None else start + steps
    if actions_of(better, start, stop) == actions_of(worse, start, stop):
        return []
    return [PreferencePair(excerpt(better, start, stop), excerpt(worse, start, stop))]


def better_branches(branches: Sequence[Episode], parent: Episode) -> list[Episode]:
    """Return the branches that left the parent by another action and beat it, the best first."""
    found = [e for e in branches if leads(e.score, parent.score) and differ_at(e, parent, e.shared)]
    return sorted(found, key=lambda episode: episode.score or 0.0, reverse=True)


def differ_at(first: Episode, second: Episode, place: int) -> bool:
    """Say whether two episodes take different actions at one place."""
    return actions_of(first, place, place + 1) != actions_of(second, place, place + 1)


def leads(first: float | None, second: float | None, margin: float = 0.0) -> bool:
    """Say whether both values are known, and the first is ahead by over a margin and rounding."""
    return first is not None and second is not None and first - second > margin + 1e-9


def _act_otherwise(first: Candidate, second: Candidate) -> bool:
    return actions_of(first.decision.episode) != actions_of(second.decision.episode)


def _by_prompt(
    episodes: Sequence[Episode], value_of: Callable[[Decision], float | None]
) -> Iterator[list[Candidate]]:
    """An action that was taken twice gets its mean value."""
    met: dict[bytes, dict[str, list[Candidate]]] = {}
    for episode in played(episodes):
        for key, decision in by_prompt(episode):
            if is_learnable(decision) and (value := value_of(decision)) is not None:
                alike = met.setdefault(key, {}).setdefault(action_key(decision.reply()), [])
                alike.append(Candidate(decision, value, signal(decision.step, "visits") or 0))
    for actions in met.values():
        yield sorted(map(_merged, actions.values()), key=lambda candidate: -candidate.value)


def _value(decision: Decision, sources: Names) -> float | None:
    """Take the lowest of the sources' scores, if the first gave one. The others may object."""
    step, episode = decision.step, decision.episode
    subjects = (step, episode) if step is episode.steps[-1] else (step,)
    scores = [
        next((x for subject in subjects if (x := signal(subject, source)) is not None), None)
        for source in listed(sources)
    ]
    return min(x for x in scores if x is not None) if scores and scores[0] is not None else None


def _merged(alike: Sequence[Candidate]) -> Candidate:
    return Candidate(alike[0].decision, fmean(s.value for s in alike), max(s.visits for s in alike))
