"""Learning where every reward is 0: errors and comments lead to the first successes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perstep import Branch, Data, Episode, SFTExample, text_of
from perstep.core import (
    Count,
    Message,
    Metrics,
    actions_of,
    excerpt,
    groups,
    is_faulted,
    log,
    own_places,
    played,
    prompt_text,
    tool_errors,
)
from perstep.rollout import Rollouts


class _Try(NamedTuple):
    """An episode, and the `context` that each of its steps would have had without advice."""

    episode: Episode
    contexts: list[list[Message] | None]


def advised_successes(
    episodes: list[Episode], rollouts: Rollouts, *, rounds: Count = 4, branches: Count = 2
) -> tuple[Data, Metrics]:
    """Where a whole group failed, redo its faulted steps with the words in view, until one wins.

    Each round plays `branches` new tries of a task, from the faults that lie furthest on. A success
    is imitated without the advice. A group with a success of its own is left to RL, so the words
    drop out as the policy improves.
    """
    verdicts = [(group, {e.success for e in group}) for group in groups(played(episodes))]
    if verdicts and all(seen == {None} for _, seen in verdicts):
        log.warning(
            "No episode says whether it succeeded, so none is redone: give info['success']."
        )
    unsolved = [group for group, seen in verdicts if False in seen and True not in seen]
    tasks = [[_Try(e, [step.context for step in e.steps]) for e in group] for group in unsolved]
    if unsolved and not any(_faults(tries) for tries in tasks):
        log.warning("No step of a failed group has an error or a comment, so none is redone.")
    wins: list[_Try] = []
    for number in range(rounds):
        chosen = [(tries, *fault) for tries in tasks for fault in _chosen(tries, branches)]
        made = rollouts.branch([point for *_, point in chosen], f"words{number}")
        for (tries, parent, point), branch in zip(chosen, made, strict=True):
            later = [step.context for step in branch.steps[point.shared + 1 :]]
            contexts = [*parent.contexts[: point.shared + 1], *later]
            tries.insert(0, _Try(branch, contexts[: len(branch.steps)]))
        wins += [one for tries in tasks for one in tries if one.episode.success]
        tasks = [tries for tries in tasks if not any(one.episode.success for one in tries)]
    distinct = {(win.episode.group, actions_of(win.episode)): win for win in wins}
    counts = {"tasks": len(unsolved), "solved": len(unsolved) - len(tasks)}
    return Data(episodes, list(map(_example, distinct.values()))), dict(counts)


def _chosen(tries: Sequence[_Try], count: int) -> list[tuple[_Try, Branch]]:
    faults = _faults(tries)
    furthest = max((point.shared for _, point in faults), default=0)
    best = [fault for fault in faults if fault[1].shared == furthest]
    return [best[place % len(best)] for place in range(count if best else 0)]


def _faults(tries: Sequence[_Try]) -> list[tuple[_Try, Branch]]:
    """Return the point before each try's first step that drew words, with advice made of them."""
    firsts = ((one, next(_points(one.episode), None)) for one in tries)
    return [(one, point) for one, point in firsts if point]


def _points(episode: Episode) -> Iterator[Branch]:
    for place in own_places(episode) if episode.status != "failed" else ():
        if words := _complaints(episode, place):
            draft = episode.steps[place].text
            advice = prompt_text("words_first.advice").format(action=draft, words=words)
            yield Branch(episode, place, advice=advice)


def _complaints(episode: Episode, place: int) -> str:
    """Return a step's errors, and its comments but for praise. The last also has the episode's."""
    step = episode.steps[place]
    is_last = place == len(episode.steps) - 1
    feedback = [*step.feedback, *(episode.feedback if is_last else ())]
    said = [f.text for f in feedback if f.target == "action" and (f.score or 0) <= 0]
    return "\n".join(filter(None, [*map(text_of, tool_errors(step)), *said]))


def _example(win: _Try) -> SFTExample:
    """A step on the way that met an error or a negative score stays as context."""
    made = excerpt(win.episode)
    for step, context in zip(made.steps, win.contexts, strict=True):
        step.context = context
    return SFTExample(made, [0.0 if is_faulted(step) else 1.0 for step in win.episode.steps])
