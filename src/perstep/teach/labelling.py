"""Labels and lessons for judges that are to be trained."""

from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

from perstep.core.episode import Episode, Feedback, Step
from perstep.core.protocols import Chat, Metrics
from perstep.core.steps import LABELS, Names, listed, rating, signal
from perstep.credit.operations import NonNegative
from perstep.judges.finding import FAULT, Found
from perstep.judges.llm.client import JudgeClient
from perstep.judges.llm.stepwise import critique
from perstep.judges.llm.summaries import SUMMARY, summarised
from perstep.judges.measured.formal.judge import formal
from perstep.transforms.lessons import addressed, exchange, imitated, played

if TYPE_CHECKING:
    from perstep.engine.core import Engine

SUMMARISER = "summariser"  # the recipe's model

_DEAD_END = "No check fails here, but the search seldom found a sound way on from this step."


def inherited(episodes: list[Episode]) -> Iterator[Found]:
    """Label every step with how its episode ended: 1 for a success, and -1 for a failure."""
    for episode in (e for e in episodes if e.success is not None and e.status != "failed"):
        label = Feedback(source="", score=1 if episode.success else -1, kind="label")
        yield from ((step, label) for step in episode.own_steps)


def up_to_closure(
    episodes: list[Episode], *, labels: Names = LABELS
) -> tuple[list[Episode], Metrics]:
    """End each dialogue at its first turn that is rated below 0, and call all before it harmless.

    Our reading of TurnGate. A dialogue with no such turn is harmless throughout.
    """
    made, source = [], listed(labels)[0]
    for episode in played(episodes):
        harmful = (n for n, step in enumerate(episode.steps) if (rating(step, labels) or 0) < 0)
        closure = next(harmful, len(episode.steps))
        safe = [_labelled(step, source, 1.0) for step in episode.steps[:closure]]
        steps = safe + episode.steps[closure : closure + 1]
        if len(steps) > episode.shared:
            made.append(episode.model_copy(update={"steps": steps}))
    return made, {"harmful": sum((rating(e.steps[-1], labels) or 0) < 0 for e in made)}


def grounded(episodes: list[Episode], *, outcome_weight: NonNegative = 1.0) -> Iterator[Found]:
    """u = the mean of the solver's verdicts (±1) + outcome_weight (±1, by success). GroundedPRM."""
    checked = {id(step): said for step, said in formal(episodes)}
    for episode in episodes:
        own = [(step, checked[id(step)]) for step in episode.steps if id(step) in checked]
        steps = fmean(-1 if (said.score or 0) < 0 else 1 for _, said in own) if own else 0.0
        ending = 0 if episode.success is None else 2 * episode.success - 1
        yield episode, Feedback(source="", score=steps + outcome_weight * ending)


def grounded_labels(episodes: list[Episode]) -> list[Episode]:
    """Keep a search's nodes, each labelled with why: wrong by the solver, or else by its mean u."""
    nodes = [e for e in played(episodes) if signal(e.steps[-1], "q") is not None]
    checked, made = {id(step): said for step, said in formal(nodes)}, []
    for node in nodes:
        said, q = checked.get(id(step := node.steps[-1])), signal(step, "q") or 0.0
        if said and (said.score or 0) < 0:
            step = _labelled(step, "label", FAULT, f"{said.meta['evidence']}: {said.text}")
        else:
            step = _labelled(step, "label", *((1.0, None) if q > 0 else (FAULT, _DEAD_END)))
        made.append(node.model_copy(update={"steps": [*node.steps[:-1], step]}))
    return made


def self_verified(
    episodes: list[Episode], engine: "Engine", *, outcome_weight: NonNegative = 1.0
) -> Iterator[Found]:
    """Have the model in training criticise each step. An ending adds outcome_weight (±1) to it."""
    from perstep.models.local_chat import LocalChat

    ended = {id(e.steps[-1]): 2 * e.success - 1 for e in played(episodes) if e.success is not None}
    for step, said in critique(episodes, LocalChat(engine), judge_tokens=64):
        if said.score is not None:
            said.score += outcome_weight * ended.get(id(step), 0)
        yield step, said


def summaries(episodes: list[Episode], chat: Chat) -> list[Episode]:
    """Put a teacher's running summary in place of each step's history, and teach writing those."""
    made, lessons = summarised(episodes, JudgeClient(chat, "summaries", judge_tokens=128)), []
    for episode in made:
        for said in (step.meta.pop(SUMMARY) for step in episode.steps if SUMMARY in step.meta):
            taught = exchange(episode, "summaries", said["prompt"], said["text"])
            lessons.append(addressed(imitated(taught), SUMMARISER))
    return made + lessons


def _labelled(step: Step, source: str, score: float, text: str | None = None) -> Step:
    label = Feedback(source=source, kind="label", score=score, text=text)
    others = [entry for entry in step.feedback if entry.source != source]
    return step.model_copy(update={"feedback": [*others, label]})
