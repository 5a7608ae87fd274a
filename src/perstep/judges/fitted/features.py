"""What can be said of a step without understanding it."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from perstep.core.episode import Episode, text_of
from perstep.core.steps import calls, signal, tool_errors

WORD = re.compile(r"\w+|[^\w\s]")


def so_far(episode: Episode, signals: Sequence[str]) -> Iterator[dict[str, float]]:
    """Yield each step's shape, what is new in it, and its signals. Later steps change nothing."""
    opening = _words(text_of(episode.messages))
    task, seen, seen_pairs = set(opening), set(opening), set(pairwise(opening))
    previous: list[str] = []
    for index, step in enumerate(episode.steps):
        words, result = _words(step.text), _words(text_of(step.observation))
        own, pairs = set(words), set(pairwise(words))
        numbers, earlier = set(filter(str.isdigit, own)), set(pairwise(previous))
        scores = {name: signal(step, name) for name in signals}
        yield {
            "index": index,
            "length": len(step.text),
            "growth": len(words) - len(previous),
            "calls": len(calls(step)),
            "errors": len(tool_errors(step)),
            "result_length": len(result),
            "new_words": len(own - seen),
            "new_word_share": len(own - seen) / max(len(own), 1),
            "new_pairs": len(pairs - seen_pairs),
            "new_pair_share": len(pairs - seen_pairs) / max(len(pairs), 1),
            "numbers": len(numbers),
            "new_numbers": len(numbers - seen),
            "task_share": len(own & task) / max(len(own), 1),
            "like_previous": len(pairs & earlier) / max(len(pairs | earlier), 1),
        } | {f"signal:{name}": math.nan if x is None else x for name, x in scores.items()}
        seen |= {*words, *result}
        seen_pairs |= {*pairs, *pairwise(result)}
        previous = words


def in_hindsight(episode: Episode, index: int) -> dict[str, float]:
    """Return what is known of a step once its episode has ended."""
    if episode.status in ("open", "failed"):
        return {}
    size = len(episode.steps)
    place = {"steps": size, "steps_left": size - index - 1, "progress": (index + 1) / size}
    return place if episode.outcome is None else place | {"outcome": episode.outcome}


def _words(text: str) -> list[str]:
    return WORD.findall(text.lower())
