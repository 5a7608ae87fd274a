"""Writing a judge's verdicts into episodes."""

import inspect
import math
from collections.abc import AsyncIterable, Awaitable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from perstep.core import threads
from perstep.core.episode import Episode, Feedback, Step
from perstep.core.errors import InputError, explain
from perstep.core.protocols import Judge, Metrics, Verdict
from perstep.models.concurrent import wait_for

_Judged = TypeVar("_Judged", Episode, Step)


def add_feedback(
    episodes: Sequence[Episode], judge: Judge, source: str
) -> tuple[list[Episode], Metrics]:
    """Return copies of the episodes with the judge's feedback, in place of any from `source`."""
    copies = _copies(episodes, source)
    verdicts = judge(copies)
    if isinstance(verdicts, AsyncIterable | Awaitable):
        verdicts = wait_for(_awaited(verdicts))
    return _written(copies, list(verdicts), source)


async def add_feedback_async(
    episodes: Sequence[Episode], judge: Judge, source: str
) -> tuple[list[Episode], Metrics]:
    """Do as `add_feedback` does, within async code. A plain judge gets a thread of its own."""
    if not (inspect.iscoroutinefunction(judge) or inspect.isasyncgenfunction(judge)):
        return await threads.aside(partial(add_feedback, episodes, judge, source))
    copies = _copies(episodes, source)
    return _written(copies, await _awaited(judge(copies)), source)


async def _awaited(verdicts: Any) -> list[Any]:
    """An async judge may return its verdicts, or yield them."""
    if isinstance(verdicts, AsyncIterable):
        return [pair async for pair in verdicts]
    return list(await verdicts)


def _copies(episodes: Sequence[Episode], source: str) -> list[Episode]:
    copies = [_without(episode, source) for episode in episodes]
    for episode in copies:
        episode.steps = [_without(step, source) for step in episode.steps]
    return copies


def _written(
    copies: list[Episode], verdicts: list[Any], source: str
) -> tuple[list[Episode], Metrics]:
    ours = {id(judged) for episode in copies for judged in (episode, *episode.steps)}
    for pair in verdicts:
        if not isinstance(pair, tuple) or len(pair) != 2 or id(pair[0]) not in ours:
            raise InputError(
                f"the judge {source} must yield pairs of a verdict's subject and the verdict, the "
                f"subject an episode or a step that it was given; got {pair!r:.60}"
            )
        pair[0].feedback.append(as_feedback(pair[1], source))
    return copies, {f"{source}_verdicts": len(verdicts)}


def _without(judged: _Judged, source: str) -> _Judged:
    kept = [entry for entry in judged.feedback if entry.source != source]
    return judged.model_copy(update={"feedback": kept})


def as_feedback(verdict: Verdict | None, source: str) -> Feedback:
    """Return whatever a judge gave as feedback from `source`. None or NaN is a missing verdict."""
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


def mean_score(episodes: Sequence[Episode], source: str) -> Metrics:
    """Return a judge's mean score of steps, or else of episodes, as a metric."""
    of_steps = [entry for e in episodes for step in e.own_steps for entry in step.feedback]
    for entries in (of_steps, [entry for e in episodes for entry in e.feedback]):
        given = (f.score for f in entries if f.source == source and f.kind != "value")
        if scores := [score for score in given if score is not None]:
            return {f"{source}_mean": fmean(scores)}
    return {}
