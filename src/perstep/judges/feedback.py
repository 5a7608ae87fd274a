"""Writing a judge's verdicts into episodes."""

import math
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
from pydantic import ValidationError

from perstep.core.episode import Episode, Feedback, Step
from perstep.core.errors import InputError, explain
from perstep.core.protocols import Judge, Metrics, Verdict

_Judged = TypeVar("_Judged", Episode, Step)


def add_feedback(
    episodes: Sequence[Episode], judge: Judge, source: str
) -> tuple[list[Episode], Metrics]:
    """Return copies of the episodes with the judge's feedback, in place of any from `source`."""
    copies = [_without(episode, source) for episode in episodes]
    for episode in copies:
        episode.steps = [_without(step, source) for step in episode.steps]
    ours = {id(judged) for episode in copies for judged in (episode, *episode.steps)}
    verdicts = list(judge(copies))
    for pair in verdicts:
        if not isinstance(pair, tuple) or len(pair) != 2 or id(pair[0]) not in ours:
            raise InputError(
                f"the judge {source} must yield pairs of a verdict's subject and the verdict, the "
                f"subject an episode or a step that it was given; got {pair!r:.60}"
            )
        pair[0].feedback.append(_feedback(pair[1], source))
    return copies, {f"{source}_verdicts": len(verdicts)}


def _without(judged: _Judged, source: str) -> _Judged:
    kept = [entry for entry in judged.feedback if entry.source != source]
    return judged.model_copy(update={"feedback": kept})


def _feedback(verdict: Verdict | None, source: str) -> Feedback:
    if isinstance(verdict, Feedback):
        return verdict.model_copy(update={"source": source})
    if verdict is None or (isinstance(verdict, float) and math.isnan(verdict)):
        verdict = {"missing": True}
    elif not isinstance(verdict, Mapping):
        verdict = {"text" if isinstance(verdict, str) else "score": verdict}
    if isinstance(passed := verdict.get("score"), bool | np.bool_):
        verdict = {**verdict, "score": 1.0 if passed else -1.0}
    try:
        return Feedback.model_validate({**verdict, "source": source})
    except ValidationError as error:
        raise InputError(f"the judge {source} gave a bad verdict: {explain(error)}") from error
