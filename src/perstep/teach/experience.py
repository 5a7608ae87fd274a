"""A library of lessons that grows while the policy learns, and is recalled state by state."""

from typing import Any, NamedTuple

from perstep.core.decisions import Decision, decisions
from perstep.core.episode import Episode
from perstep.core.protocols import Chat, Metrics
from perstep.core.settings import Count, Lesson
from perstep.credit.operations import Fraction
from perstep.judges.llm.client import JudgeClient
from perstep.judges.llm.rubric import recorded
from perstep.optimize.rewriter import answer_in
from perstep.rollout import guidance
from perstep.rollout.groups import Rollouts
from perstep.transforms.lessons import played

_LIBRARY = "experience"
_QUESTION = (
    "Step {} did much {} than others from the same situation. In one sentence, tell the agent what "
    "to {} when it is next in such a situation."
)


class _Entry(NamedTuple):
    """`state` is that of its cluster's founder, and `score` the size of its step's advantage."""

    state: str
    text: str
    score: float


def experience(
    episodes: list[Episode],
    rollouts: Rollouts,
    chat: Chat,
    memory: dict[str, Any],
    *,
    new_lessons: Count = 4,
    max_lessons: Count = 256,
    recalled: Count = 2,
    likeness: Fraction = 0.5,
) -> tuple[list[Episode], Metrics]:
    """Write a strategy or a warning on the steps of the largest advantage, one for each cluster.

    Our reading of SLEA-RL. A cluster of like states holds `recalled` lessons, and admits another
    only in place of one with a lower score. At most `new_lessons` are written in an update.
    """
    library, chosen = [_Entry(*row) for row in memory.get(_LIBRARY, ())], dict[str, Decision]()
    turns = (turn for e in played(episodes) for turn in decisions(e) if turn.step.advantage)
    for turn in sorted(turns, key=_score, reverse=True):
        state, founders = guidance.situation(turn.prompt), [*(e.state for e in library), *chosen]
        state = next((f for f in founders if guidance.likeness(state, f) >= likeness), state)
        better = sum(entry.state == state and entry.score >= _score(turn) for entry in library)
        if better < recalled:
            chosen.setdefault(state, turn)
        if len(chosen) == new_lessons:
            break
    client = JudgeClient(chat, _LIBRARY)
    texts = client.each(lambda turn: _written(client, turn), list(chosen.values()))
    client.report(episodes, [])
    written = zip(chosen.items(), texts, strict=True)
    new = [_Entry(state, text, _score(turn)) for (state, turn), text in written if text]
    memory[_LIBRARY] = library = _best([*library, *new], recalled)[:max_lessons]
    start = guidance.learned({}, rollouts.settings)
    lessons = (*start.lessons, *(Lesson(state=state, text=text) for state, text, _ in library))
    changes = {"lessons": lessons, "recalled": recalled, "likeness": likeness}
    memory[guidance.LEARNED] = start.model_copy(update=changes).model_dump(mode="json")
    return episodes, {"written": len(new), "lessons": len(library)}


def _best(entries: list[_Entry], room: int) -> list[_Entry]:
    """Return each cluster's highest, with no text twice, the highest of all first."""
    kept: list[_Entry] = []
    for entry in sorted(entries, key=lambda entry: -entry.score):
        rivals = [other.text for other in kept if other.state == entry.state]
        if len(rivals) < room and entry.text not in rivals:
            kept.append(entry)
    return kept


def _score(turn: Decision) -> float:
    return abs(turn.step.advantage or 0.0)


async def _written(client: JudgeClient, turn: Decision) -> str:
    words = ("better", "do") if (turn.step.advantage or 0) > 0 else ("worse", "avoid")
    question = _QUESTION.format(turn.place + 1, *words)
    if (record := await recorded(client, turn.episode, question)) is None:
        return ""
    return answer_in(await client.prose(f"{record}\n{question}"))
