"""Making the episodes of SFT examples and pairs, from those that were played.

An excerpt keeps what was seen and done. It has no outcome, feedback, advantage or token ids.
"""

from collections.abc import Iterable, Sequence

from perstep.core.data import source_id
from perstep.core.episode import Episode, Message, Parent, Step, Tool
from perstep.core.steps import is_cut


def excerpt(episode: Episode, start: int = 0, stop: int | None = None) -> Episode:
    """Return the steps from `start` to `stop`. Those before them are kept as context."""
    context = (step.model_copy(update={"train": False}) for step in episode.steps[:start])
    made = derived(episode, [*context, *episode.steps[start:stop]])
    following = episode.steps[len(made.steps) :][:1]
    if made.steps and following and following[0].continues and not made.steps[-1].observation:
        made.steps[-1].meta["cut"] = True  # the turn goes on
    return made


def with_action(episode: Episode, place: int, action: str | Message) -> Episode:
    """Return an excerpt of the step at `place`, with another action there."""
    made = excerpt(episode, place, place + 1)
    goes_on = {} if is_cut(episode.steps[place]) else made.steps[place].meta
    changed = {"action": action, "observation": None, "meta": goes_on}
    made.steps[place] = made.steps[place].model_copy(update=changed)
    return made


def exchange(source: Episode, prompt: Sequence[Message], reply: str | Message) -> Episode:
    """Return one reply to any prompt, such as a request for a critique, under the source's task."""
    return derived(source, [Step(action=reply)], prompt, ())


def derived(
    source: Episode,
    steps: Iterable[Step],
    messages: Sequence[Message] | None = None,
    tools: Sequence[Tool] | None = None,
) -> Episode:
    """Return any steps as an episode of the source's task, by default after its opening."""
    name = source_id(source)
    return Episode(
        task=source.task,
        group=source.group,
        parent=None if name is None else Parent(episode=name, shared=0),
        messages=list(source.messages if messages is None else messages),
        tools=list(source.tools if tools is None else tools),
        steps=list(map(_bare, steps)),
        status="open",
    )


def _bare(step: Step) -> Step:
    """Keep what was seen and done. A reply that a limit cut short is still known to be."""
    kept = step.model_dump(include={"agent", "train", "continues"})
    said = {name: getattr(step, name) for name in ("action", "observation", "context", "tools")}
    return Step(**kept, **said, meta={"cut": True} if is_cut(step) else {})
