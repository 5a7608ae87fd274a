"""Where a branch leaves an episode, and the record that it starts with."""

from typing import NamedTuple

from perstep.episode import Episode, Parent, Step
from perstep.errors import InputError
from perstep.rollout.guidance import NOTE
from perstep.rollout.restore import REPLAY, sample_of


class Branch(NamedTuple):
    """Keep the first `shared` steps of `episode`, and play on: to the end, or for `steps` steps."""

    episode: Episode
    shared: int
    steps: int | None = None


def sprout(point: Branch, name: str) -> Episode:
    """Return the branch as it is before its first step: copies, and no verdict."""
    parent, shared, steps = point
    last = len(parent.steps) - (parent.status != "open")
    if parent.id is None or parent.seed is None:
        raise InputError("only an episode with an id and a seed can be branched from")
    if not 0 <= shared <= last:
        raise InputError(
            f"cannot branch from {parent.id} after {shared} steps: it has {len(parent.steps)}, "
            f"and is {parent.status}"
        )
    if steps is not None and steps < 1:
        raise InputError(f"a branch takes at least one step, not {steps}")
    guidance = {NOTE: parent.meta[NOTE]} if NOTE in parent.meta else {}
    return Episode(
        id=name,
        task=parent.task,
        group=parent.group,
        env=parent.env,
        seed=parent.seed,
        parent=Parent(episode=parent.id, shared=shared),
        messages=parent.messages,
        tools=parent.tools,
        steps=[_copy(step) for step in parent.steps[:shared]],
        meta={REPLAY: {"sample": sample_of(parent)}} | guidance,
    )


def _copy(step: Step) -> Step:
    own = {"feedback": list(step.feedback), "meta": dict(step.meta), "advantage": None}
    return step.model_copy(update=own)
