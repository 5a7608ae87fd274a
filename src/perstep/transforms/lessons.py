"""Episodes that are made to be learned from, and the marks by which objectives find them.

Each objective reads one mark, so that any of them can share a batch:

| `policy_gradient` | a step's `advantage` and `tokens` |
| `likelihood` | a weight, from `imitated` |
| `dpo` | two sides, from `preferred` |
| `kto` | ratings |
| `distill` | feedback with text or an edit |

A lesson is `open` and has no outcome, feedback, advantage or ids, so nothing else reads it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from perstep.core.episode import Episode, Message, Step, Tool
from perstep.core.errors import InputError
from perstep.core.steps import is_cut

MADE_BY = "lesson"  # in an episode's meta: the transform that made it
LEARNER = "learner"  # in an episode's meta: the only model that learns from it
WEIGHT = "imitate"  # in a step's meta
SIDE = "preference"  # in a lesson's meta


class Preference(NamedTuple):
    """Two lessons. `doubt` is the chance that they are the wrong way round."""

    chosen: Episode
    rejected: Episode
    doubt: float = 0.0


def lesson(
    origin: Episode,
    by: str,
    steps: Iterable[Step],
    messages: Sequence[Message] | None = None,
    tools: Sequence[Tool] | None = None,
) -> Episode:
    """Return these steps as an episode of the origin's task, by default with its opening."""
    return Episode(
        task=origin.task,
        group=origin.group,
        messages=list(origin.messages if messages is None else messages),
        tools=list(origin.tools if tools is None else tools),
        steps=list(map(_bare, steps)),
        status="open",
        meta={MADE_BY: by} | ({"origin": origin.id} if origin.id else {}),
    )


def excerpt(episode: Episode, by: str, start: int = 0, stop: int | None = None) -> Episode:
    """Return the steps from `start` to `stop` as a lesson. Those before them are its context."""
    context = (step.model_copy(update={"train": False}) for step in episode.steps[:start])
    made = lesson(episode, by, [*context, *episode.steps[start:stop]])
    following = episode.steps[len(made.steps) :][:1]
    if made.steps and following and following[0].continues and not made.steps[-1].observation:
        made.steps[-1].meta["cut"] = True  # the turn goes on
    return made


def instead(episode: Episode, by: str, place: int, action: str | Message) -> Episode:
    """Return, as a lesson, the episode up to `place` with another action there."""
    made = excerpt(episode, by, place, place + 1)
    goes_on = {} if is_cut(episode.steps[place]) else made.steps[place].meta
    changed = {"action": action, "observation": None, "meta": goes_on}
    made.steps[place] = made.steps[place].model_copy(update=changed)
    return made


def exchange(origin: Episode, by: str, prompt: Sequence[Message], reply: str | Message) -> Episode:
    """Return a lesson of one reply to any prompt, such as a request for a critique."""
    return lesson(origin, by, [Step(action=reply)], prompt, ())


def imitated(episode: Episode, weights: float | Sequence[float] = 1.0) -> Episode:
    """Return a copy whose own steps `likelihood` learns from: with one weight, or one each."""
    each = weights if isinstance(weights, Sequence) else [weights] * len(episode.steps)
    steps = [
        step.model_copy(update={"meta": step.meta | {WEIGHT: weight}})
        if step.train and place >= episode.shared
        else step
        for place, (step, weight) in enumerate(zip(episode.steps, each, strict=True))
    ]
    return episode.model_copy(update={"steps": steps})


def weight_of(step: Step) -> float:
    """Return how much `likelihood` learns from a step."""
    weight = step.meta.get(WEIGHT, 0) if step.train else 0
    if not isinstance(weight, int | float) or not 0 <= weight < float("inf"):
        raise InputError(f"a step's {WEIGHT} must be a number of 0 or more, not {weight!r:.60}")
    return weight


def preferred(chosen: Episode, rejected: Episode, doubt: float = 0.0) -> list[Episode]:
    """Return two lessons as a pair for `dpo`. They must stay next to each other, in this order."""
    return [
        side.model_copy(update={"group": chosen.group, "meta": side.meta | {SIDE: mark}})
        for side, mark in (
            (chosen, {"chosen": True, "doubt": doubt}),
            (rejected, {"chosen": False}),
        )
    ]


def preferences(episodes: Iterable[Episode]) -> Iterator[Preference]:
    """Yield the pairs that `preferred` made."""
    sides = (episode for episode in episodes if is_lesson(episode) and SIDE in episode.meta)
    for chosen in sides:
        rejected = next(sides, None)
        if not rejected or not chosen.meta[SIDE]["chosen"] or rejected.meta[SIDE]["chosen"]:
            raise InputError("a pair has lost a side: filter episodes before pairs are built")
        yield Preference(chosen, rejected, chosen.meta[SIDE]["doubt"])


def addressed(episode: Episode, model: str) -> Episode:
    """Return a copy that only the recipe's model of this name learns from."""
    return episode.model_copy(update={"meta": episode.meta | {LEARNER: model}})


def is_lesson(episode: Episode) -> bool:
    return episode.status == "open" and MADE_BY in episode.meta


def was_played(episode: Episode) -> bool:
    """Say whether an episode has steps, and is neither a lesson nor broken."""
    return bool(episode.steps) and episode.status != "failed" and not is_lesson(episode)


def played(episodes: Iterable[Episode]) -> list[Episode]:
    return list(filter(was_played, episodes))


def _bare(step: Step) -> Step:
    """Keep what was seen and done. A reply that a limit cut short is still known to be."""
    kept = step.model_dump(include={"agent", "train", "continues"})
    said = {name: getattr(step, name) for name in ("action", "observation", "context", "tools")}
    return Step(**kept, **said, meta={"cut": True} if is_cut(step) else {})
