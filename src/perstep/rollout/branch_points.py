"""Where to branch. Each function takes the episodes of one group, and plays nothing."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError
from perstep.core.steps import is_faulted
from perstep.rollout.branches import Branch


def uncertainty(step: Step) -> float:
    """H = -mean log p over the step's sampled tokens, less those that were forced."""
    tokens = step.tokens
    if tokens is None or tokens.logprobs is None:
        raise InputError("uncertainty needs the log-probs of sampled tokens, and a step has none")
    allowed = tokens.allowed
    drawn = [p for i, p in enumerate(tokens.logprobs) if not allowed or len(allowed[i]) != 1]
    return -fmean(drawn) if drawn else 0.0


def origin(episode: Episode, steps: int, by_id: Mapping[str | None, Episode]) -> Episode:
    """Return the episode that first stood where this one stands after so many steps."""
    while episode.parent and steps <= episode.shared and episode.parent.episode in by_id:
        episode = by_id[episode.parent.episode]
    return episode


def before_uncertain(group: Sequence[Episode], width: int) -> list[Branch]:
    """Redo each episode's `width` most uncertain turns. FR3E.

    The first turn is left out: the group has already tried that one several times.
    """
    return [
        point
        for e in group
        for point in best_first(
            [(uncertainty(step), Branch(e, i)) for i, step in numbered_steps(e) if i]
        )[:width]
    ]


def before_first_error(group: Sequence[Episode]) -> list[Branch]:
    """Redo, in each unsuccessful episode, the first step with a tool error or a negative score."""
    bad = (
        [i for i, step in numbered_steps(e) if is_faulted(step) or step.reward < 0] for e in group
    )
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
    return [Branch(episode, i, steps=1) for episode in group for i, _ in numbered_steps(episode)]


def numbered_steps(episode: Episode) -> Iterator[tuple[int, Step]]:
    """Yield the steps that are not copies, each with its place."""
    return enumerate(episode.own_steps, episode.shared)


def best_first(scored: list[tuple[float, Branch]]) -> list[Branch]:
    """Return the points from the highest score to the lowest."""
    return [point for _, point in sorted(scored, key=lambda pair: -pair[0])]
