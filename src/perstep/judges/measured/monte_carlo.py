"""Judges that play on from each step in the environment, with the policy or with a prover."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from statistics import fmean

from perstep.core.episode import Episode, Feedback
from perstep.core.settings import Count
from perstep.judges.finding import Found
from perstep.judges.gaps import broken, unscored
from perstep.judges.measured.labelling import Labelling, Prefix, labels
from perstep.judges.rollouts import continuations, earned, playable
from perstep.models.base import Model
from perstep.models.teacher import TeacherPolicy
from perstep.rollout.groups import Rollouts


def monte_carlo(
    episodes: list[Episode],
    rollouts: Rollouts,
    *,
    labelling: Labelling = "hard",
    value_rollouts: Count = 8,
) -> Iterator[Found]:
    """Label steps by whether the policy can still succeed after them.

    Math-Shepherd's hard and soft labels, or OmegaPRM's bisection for the first error.
    """
    rounds = count()

    def probe(prefixes: Sequence[Prefix]) -> list[list[bool]]:
        label = f"label-{next(rounds)}"
        played = continuations(prefixes, episodes, rollouts, value_rollouts, label)
        return [[bool(branch.success) for branch in branches] for branches in played]

    return labels(episodes, lambda episode: episode.success, probe, labelling, "monte_carlo")


def prover(
    episodes: list[Episode], rollouts: Rollouts, chat: Model, *, value_rollouts: Count = 8
) -> Iterator[Found]:
    """A step's progress: r + V(after it) - V(before it), V being the prover's mean return.

    PAV, measured and not predicted. After the step that ends an episode, V is the outcome.
    """
    proving = replace(rollouts, policy=TeacherPolicy(chat, rollouts.settings))
    states = playable(episodes)
    played = continuations(states, episodes, proving, value_rollouts, "prover")
    values = {
        (id(episode), taken): fmean(map(earned, branches))
        for (episode, taken), branches in zip(states, played, strict=True)
        if branches
    }
    unknown = []
    for episode in (episode for episode in episodes if episode.status != "failed"):
        if episode.status != "open" and episode.outcome is not None:
            values[id(episode), len(episode.steps)] = episode.outcome
        for taken, step in enumerate(episode.steps):
            before, after = values.get((id(episode), taken)), values.get((id(episode), taken + 1))
            if before is None or after is None:
                unknown.append(step)
            else:
                meta = {"before": before, "after": after}
                yield step, Feedback(source="prover", score=step.reward + after - before, meta=meta)
    yield from unscored(unknown, "prover", "no rollout before them, or none after, has a score")
    yield from broken(episodes, "prover")
