"""Where to branch. Each function takes the episodes of one group, and plays nothing."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from statistics import fmean

from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError
from perstep.core.steps import errors, signal
from perstep.rollout.branches import Branch


def uncertainty(step: Step) -> float:
    """H = -mean log p over the step's sampled tokens, less those that `choices` forced."""
    tokens = step.tokens
    if tokens is None or tokens.logprobs is None:
        raise InputError("uncertainty needs the log-probs of sampled tokens, and a step has none")
    allowed = tokens.allowed
    drawn = [p for i, p in enumerate(tokens.logprobs) if not allowed or len(allowed[i]) > 1]
    return -fmean(drawn) if drawn else 0.0


def origin(episode: Episode, steps: int, by_id: Mapping[str | None, Episode]) -> Episode:
    """Return the episode that first stood where this one stands after so many steps."""
    while episode.parent and steps <= episode.shared and episode.parent.episode in by_id:
        episode = by_id[episode.parent.episode]
    return episode


def after_uncertain(group: Sequence[Episode], width: int, penalty: float) -> list[Branch]:
    """Go on after the `width` turns with the highest H - penalty * siblings. AT2PO.

    A last turn has nothing after it. Too few turns are used several times, and with none at all
    the task is played again from its start.
    """
    by_id = {episode.id: episode for episode in group}

    def fork(episode: Episode, index: int) -> tuple[str | None, int]:
        return origin(episode, index, by_id).id if index else None, index

    children = Counter(fork(e, i) for e in group for i, _ in _own(e))
    scored = [
        (uncertainty(step) - penalty * (children[fork(e, i)] - 1), Branch(e, i + 1))
        for e in group
        for i, step in _own(e)
        if i + 1 < len(e.steps)
    ]
    return list(islice(cycle(_best(scored) or [Branch(group[0], 0)]), width))


def before_uncertain(group: Sequence[Episode], width: int) -> list[Branch]:
    """Redo each episode's `width` most uncertain turns. FR3E.

    The first turn is left out: the group has already tried that one several times.
    """
    return [
        point
        for e in group
        for point in _best([(uncertainty(step), Branch(e, i)) for i, step in _own(e) if i])[:width]
    ]


def after_failed(group: Sequence[Episode], turn: int, width: int, passing: float) -> list[Branch]:
    """Go on after the `width` best of the attempts at `turn` that fell short and were retried."""
    failed = [
        (_turn_score(step), Branch(e, turn + 1))
        for e in group
        for i, step in _own(e)
        if i == turn and i + 1 < len(e.steps) and _turn_score(step) < passing
    ]
    return _best(failed)[:width]


def _turn_score(step: Step) -> float:
    score = signal(step, "turn_score")
    return step.reward if score is None else score


def before_first_error(group: Sequence[Episode]) -> list[Branch]:
    """Redo, in each unsuccessful episode, the first step with a tool error or a negative score."""
    bad = ([i for i, step in _own(e) if _is_bad(step)] for e in group)
    return [Branch(e, at[0]) for e, at in zip(group, bad, strict=True) if at and not e.success]


def before_each_turn(group: Sequence[Episode], width: int) -> list[Branch]:
    """Redo every turn but the first, in `width` of the episodes that reach it, in rotation."""
    points = []
    for turn in range(1, max(len(episode.steps) for episode in group)):
        there = [episode for episode in group if episode.shared <= turn < len(episode.steps)]
        chosen = range(turn * width, turn * width + min(width, len(there)))
        points += [Branch(there[place % len(there)], turn) for place in chosen]
    return points


def single_steps(group: Sequence[Episode]) -> list[Branch]:
    """Redo every turn of every episode, for that one step alone. TL-GRPO."""
    return [Branch(episode, i, steps=1) for episode in group for i, _ in _own(episode)]


def _own(episode: Episode) -> Iterator[tuple[int, Step]]:
    return enumerate(episode.own_steps, episode.shared)


def _best(scored: list[tuple[float, Branch]]) -> list[Branch]:
    return [point for _, point in sorted(scored, key=lambda pair: -pair[0])]


def _is_bad(step: Step) -> bool:
    scores = [f.score or 0 for f in step.feedback if f.kind != "value" and f.target == "action"]
    return bool(errors(step)) or min([step.reward, *scores]) < 0
