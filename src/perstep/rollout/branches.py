"""Where a branch leaves an episode, and the record that it starts with."""

from collections.abc import Sequence
from typing import NamedTuple

from perstep.core.episode import Episode, Message, Parent, Step, Tool
from perstep.core.errors import InputError
from perstep.core.steps import with_advice
from perstep.models.base import Act, Policy
from perstep.rollout.guidance import NOTE
from perstep.rollout.play import as_advised
from perstep.rollout.restore import REPLAY, sample_of


class Branch(NamedTuple):
    """Keep the first `shared` steps of `episode`, and play on: to the end, or for `steps` steps.

    The first new step alone is shown `advice`, and is written by `policy` if that is given.
    """

    episode: Episode
    shared: int
    steps: int | None = None
    advice: str | None = None
    policy: Policy | None = None


def led_by(point: Branch, act: Act, seed: int) -> Act:
    """Return what acts on a branch: first as its point says, and from then on as `act` does."""

    async def first(
        messages: list[Message], tools: list[Tool], choices: Sequence[str] | None
    ) -> Step:
        shown = with_advice(messages, point.advice)
        if not point.policy:
            return as_advised(await act(shown, tools, choices), messages, point.advice)
        with point.policy.conversation(seed) as other:
            return as_advised(await other(shown, tools, choices), messages, point.advice)

    acts: list[Act] = [first]
    return lambda *prompt: (acts.pop() if acts else act)(*prompt)


def sprout(point: Branch, name: str) -> Episode:
    """Return the branch as it is before its first step: copies, and no verdict."""
    parent, shared, steps = point[:3]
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
        steps=[copy_of(step) for step in parent.steps[:shared]],
        meta={REPLAY: {"sample": sample_of(parent)}} | guidance,
    )


def copy_of(step: Step) -> Step:
    """Return a step to which feedback and notes can be added, leaving the original as it is."""
    own = {"feedback": list(step.feedback), "meta": dict(step.meta), "advantage": None}
    return step.model_copy(update=own)
