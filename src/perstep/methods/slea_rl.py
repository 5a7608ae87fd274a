"""SLEA-RL: a library of advice that grows while the policy learns, recalled by state."""

from functools import partial
from typing import Any, NamedTuple

from perstep import Episode, Model
from perstep.core import Count, Decision, Lesson, Metrics, decisions, played, prompt_text
from perstep.credit import Fraction
from perstep.judges import JudgeClient, answer_in, episode_record
from perstep.models import wait_for
from perstep.rollout import LEARNED, Rollouts, learned, situation
from perstep.rollout import likeness as likeness_of

_LIBRARY = "experience"


class _Entry(NamedTuple):
    """`state` is that of its cluster's founder, and `score` the size of its step's advantage."""

    state: str
    text: str
    score: float


def experience(
    episodes: list[Episode],
    rollouts: Rollouts,
    chat: Model,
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
        state, founders = situation(turn.prompt), [*(e.state for e in library), *chosen]
        state = next((f for f in founders if likeness_of(state, f) >= likeness), state)
        better = sum(entry.state == state and entry.score >= _score(turn) for entry in library)
        if better < recalled:
            chosen.setdefault(state, turn)
        if len(chosen) == new_lessons:
            break
    client = JudgeClient(chat, _LIBRARY)
    texts = wait_for(client.each(partial(_written, client), list(chosen.values())))
    client.report(episodes, [])
    written = zip(chosen.items(), texts, strict=True)
    new = [_Entry(state, text, _score(turn)) for (state, turn), text in written if text]
    memory[_LIBRARY] = library = _best([*library, *new], recalled)[:max_lessons]
    start = learned({}, rollouts.settings)
    lessons = (*start.lessons, *(Lesson(state=state, text=text) for state, text, _ in library))
    changes = {"lessons": lessons, "recalled": recalled, "likeness": likeness}
    memory[LEARNED] = start.model_copy(update=changes).model_dump(mode="json")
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
    question = prompt_text("slea_rl.question").format(turn.place + 1, *words)
    if (record := await episode_record(client, turn.episode, question)) is None:
        return ""
    return answer_in(await client.prose(f"{record}\n{question}"))
