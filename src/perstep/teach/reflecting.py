"""Teaching recovery: a wrong step as context, then a reflection, then steps that succeed."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from random import Random
from typing import TYPE_CHECKING, Annotated, TypeAlias

from pydantic import Field

from perstep.core.episode import Episode, Step, content_of
from perstep.core.errors import log
from perstep.core.groups import groups
from perstep.core.protocols import Chat, Metrics
from perstep.core.steps import LABELS, Names, action_message, listed, rating
from perstep.judges.finding import Found
from perstep.judges.llm.stepwise import stepwise
from perstep.models.teacher import ChatPolicy
from perstep.rollout.branch_points import origin
from perstep.rollout.branches import Branch
from perstep.rollout.groups import Rollouts
from perstep.teach.pairing import actions_of
from perstep.teach.selecting import succeeded
from perstep.transforms.lessons import excerpt, imitated, played

if TYPE_CHECKING:
    from perstep.engine.core import Engine

_Form: TypeAlias = Annotated[str, Field(pattern=r"^$|\{reflection\}")]
_FORM = "<think>{reflection}</think>\n"
_ADVICE = "Your last step was wrong. Take the step that puts it right, given this thought: "
_SECOND_THOUGHTS = (
    "That last step was a mistake. I will take another way.",
    "This is not leading to the goal, so I should change course.",
    "I went wrong just now. Let me do what the task asks for.",
    "Going on like this would fail. I need to try something else.",
)


def actor(episodes: list[Episode], engine: "Engine") -> Iterator[Found]:
    """Have the model in training judge each step that led to no success, as `stepwise` does."""
    from perstep.models.local_chat import LocalChat

    yield from stepwise([e for e in played(episodes) if not e.success], LocalChat(engine))


def spliced(
    episodes: list[Episode], *, labels: Names = LABELS, reflection: _Form = _FORM
) -> tuple[list[Episode], Metrics]:
    """Cut each failure after its first wrong step, and go on as the nearest success did. Agent-R.

    The two part at a fork. The wrong step is the failure's first from there that `labels` scores
    below 0, or else its last. The success goes on from the fork, as if nothing had been done since.
    """
    lessons, counts = list[Episode](), Counter[str]()
    for group in groups(played(episodes)):
        by_id, seen = {episode.id: episode for episode in group}, set()
        wins = [episode for episode in group if succeeded(episode, labels)]
        for failure in (e for e in group if wins and succeeded(e, labels) is False):
            win = max(wins, key=lambda episode: (_fork(failure, episode), -len(episode.steps)))
            fork = _fork(failure, win)
            judged = [origin(failure, i + 1, by_id).steps[i] for i in range(len(failure.steps))]
            wrong = _first_wrong(judged, labels, fork)
            astray = failure.steps[: None if wrong is None else wrong + 1]
            if (course := actions_of(failure)[: len(astray)]) in seen:
                continue
            seen.add(course)
            if fork in (len(astray), len(win.steps)):
                counts["undecided"] += 1
            elif _can_splice(astray, win.steps[fork:], counts):
                words = Random(ascii(course)).choice(_SECOND_THOUGHTS)
                lessons.append(_recovery(failure, astray, words, win.steps[fork:], reflection))
    return episodes + lessons, dict(counts)


def taken_over(
    episodes: list[Episode],
    rollouts: Rollouts,
    chat: Chat,
    *,
    labels: Names = LABELS,
    reflection: _Form = _FORM,
) -> tuple[list[Episode], Metrics]:
    """Let a teacher take over after each failure's first wrong step, and keep its successes. STeP.

    The reflection is what `labels` said of that step. The step was really taken, so unlike a
    revision the lesson is a course that the environment allows.
    """
    points, counts = list[Branch](), Counter[str]()
    for failure in (e for e in played(episodes) if succeeded(e, labels) is False):
        wrong = _first_wrong(failure.steps, labels, failure.shared)
        if wrong is None:
            counts["undecided"] += 1
        elif wrong + 1 == len(failure.steps):
            counts["too_late"] += 1
        elif _can_splice(failure.steps[: wrong + 2], (), counts):
            advice = _ADVICE + _said(failure.steps[wrong], labels)
            points.append(Branch(failure, wrong + 1, advice=advice))
    teaching = replace(rollouts, policy=ChatPolicy(chat, rollouts.settings))
    lessons = []
    for branch in teaching.branch(points, "corrected", keep=False):
        if not (branch.success and branch.own_steps):
            counts["unrecovered"] += 1
            continue
        astray, onward = branch.steps[: branch.shared], branch.own_steps
        onward[0].context = None  # it holds the advice, which was for the teacher
        lessons.append(_recovery(branch, astray, _said(astray[-1], labels), onward, reflection))
    return episodes + lessons, dict(counts)


def _fork(first: Episode, second: Episode) -> int:
    """Count the steps that two episodes begin alike with."""
    alike = (a == b for a, b in zip(actions_of(first), actions_of(second), strict=False))
    return sum(takewhile(bool, alike))


def _first_wrong(steps: Sequence[Step], labels: Names, start: int) -> int | None:
    return next((i for i in range(start, len(steps)) if (rating(steps[i], labels) or 0) < 0), None)


def _said(step: Step, labels: Names) -> str:
    texts = (entry.text for entry in step.feedback if entry.source in listed(labels))
    return " ".join(filter(None, texts)) or _SECOND_THOUGHTS[0]


def _can_splice(astray: Sequence[Step], onward: Sequence[Step], counts: Counter[str]) -> bool:
    """A reflection needs the wrong step in view, and something that was said in answer to it."""
    if any(step.context is not None for step in (*astray, *onward)):
        log.warning("Episodes that were not shown their whole history get no reflection.")
        counts["windowed"] += 1
        return False
    if onward and not astray[-1].observation:
        counts["too_late"] += 1
        return False
    return True


def _recovery(
    episode: Episode, astray: Sequence[Step], words: str, onward: Sequence[Step], form: str
) -> Episode:
    """Return a lesson that imitates the steps `onward`, the first of them led by the reflection."""
    spliced = episode.model_copy(update={"steps": [*astray, *onward]})
    made = excerpt(spliced, "recovery", len(astray))
    step = made.steps[len(astray)]
    reply = action_message(step)
    content = form.replace("{reflection}", words) + content_of(reply)
    step.action = reply | {"content": content}
    return imitated(made)
