"""What earlier episodes left: the functions of those that succeeded, and all corrections."""

from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from perstep.core import media
from perstep.core.episode import Episode
from perstep.envs.control.programs import functions
from perstep.formats.reading import ReadSettings, all_episodes

CORRECTION = "correction"  # a source of feedback
DEFINED = "defined"  # in a step's meta: the functions of a program that ran to its end
RECALLED = 3  # episodes


class Memory(NamedTuple):
    mission: str
    picture: str | None
    functions: dict[str, str]
    corrections: list[str]


def recall(log: str, mission: str, picture: str | None) -> Memory:
    """Join the memories that are most like this start, by the mission's words and the picture."""

    def likeness(memory: Memory) -> float:
        looks = media.similarity(picture, memory.picture) if picture and memory.picture else 0
        return SequenceMatcher(None, mission, memory.mission).ratio() + looks

    ranked = sorted(memories(log, Path(log).stat().st_mtime_ns), key=likeness, reverse=True)
    skilled = [memory for memory in ranked if memory.functions][:RECALLED]
    corrected = [memory for memory in ranked if memory.corrections][:RECALLED]
    known = {name: source for memory in skilled[::-1] for name, source in memory.functions.items()}
    told = dict.fromkeys(text for memory in corrected for text in memory.corrections)
    return Memory(mission, picture, known, list(told))


@lru_cache(maxsize=4)
def memories(log: str, written: int) -> list[Memory]:
    """Read a log. `written` is its time, so that one that has changed is read again."""
    return list(map(_memory, all_episodes(log, ReadSettings())))


def _memory(episode: Episode) -> Memory:
    """A person's comments in the viewer count as corrections too."""
    said = (entry for step in episode.steps for entry in step.feedback)
    corrections = [f.text for f in said if f.text and f.source in (CORRECTION, "human")]
    sources = [str(step.meta.get(DEFINED, "")) for step in episode.steps if episode.success]
    picture = next(media.images_in(*episode.messages), None)
    mission = str(episode.meta.get("mission", ""))
    return Memory(mission, picture, functions("\n".join(sources)), corrections)
