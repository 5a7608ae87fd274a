"""Running a transform as a stage, and counting what it did."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from perstep.core.arguments import settings_of
from perstep.core.data import POLICY, Data, PreferencePair, SFTExample
from perstep.core.episode import Episode
from perstep.core.errors import InputError, log
from perstep.core.loading import naming_errors
from perstep.core.protocols import Metrics
from perstep.models.concurrent import wait_for
from perstep.pipeline.slots import BoundPart
from perstep.trainer.context import Context


def run_transform(parts: Sequence[BoundPart], data: Data, context: Context) -> Data:
    """A transform takes the episodes, or all the data if its first parameter is a `Data`."""
    [(slot, transform, _)] = parts
    takes_data = any(s.annotation is Data for s in list(settings_of(slot.function).values())[:1])
    with naming_errors(slot.name):
        result = transform(data if takes_data else data.episodes)
        result = wait_for(result) if inspect.iscoroutine(result) else result
    result, own = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    new = _updated(data, result, takes_data, slot.name)
    counts = _changes(data, new) | (_made(result, data) if isinstance(result, Data) else {}) | own
    if not context.learners and (told := [f"{n:g} {what}" for what, n in counts.items() if n]):
        log.warning("%s, of %d episodes: %s.", slot.label, len(data.episodes), ", ".join(told))
    context.metrics.update({f"{slot.label}_{what}": n for what, n in counts.items()})
    return _stamped(new, slot.label, context)


def _updated(data: Data, result: Any, is_whole: bool, name: str) -> Data:
    """A transform that was given only episodes adds to the examples and pairs that there are."""
    if is_episodes(result):
        return data.with_episodes(result)
    if not isinstance(result, Data) or not is_episodes(result.episodes):
        raise InputError(f"the transform {name} must return a list of episodes, or a perstep.Data")
    if is_whole:
        return result
    return Data.joined([data.with_episodes(result.episodes), replace(result, episodes=[])])


def _stamped(data: Data, label: str, context: Context) -> Data:
    """Note which stage made each new example and pair, and warn of any that has no learner."""
    made: list[SFTExample | PreferencePair] = [*data.examples, *data.pairs]
    models = {one.model for one in made if not one.made_by}
    if context.learners and (strange := models - {None, POLICY, *context.learners}):
        log.warning(
            "%s made data for %r, a model that the recipe does not train.", label, strange.pop()
        )
    examples = [e if e.made_by else replace(e, made_by=label) for e in data.examples]
    pairs = [pair if pair.made_by else replace(pair, made_by=label) for pair in data.pairs]
    return Data(data.episodes, examples, pairs)


def _changes(old: Data, new: Data) -> Metrics:
    added = len(new.episodes) - len(old.episodes)
    grown = {"added": added, "masked": _masked(new.episodes) - _masked(old.episodes)}
    return {"dropped": max(0, -added)} | {what: n for what, n in grown.items() if n > 0}


def _made(result: Data, given: Data) -> Metrics:
    return {
        "examples": len(set(map(id, result.examples)) - set(map(id, given.examples))),
        "pairs": len(set(map(id, result.pairs)) - set(map(id, given.pairs))),
    }


def _masked(episodes: Iterable[Episode]) -> int:
    return sum(not all(step.train for step in episode.own_steps) for episode in episodes)


def is_episodes(result: Any) -> bool:
    """Say whether a part returned a list of episodes."""
    return isinstance(result, list) and all(isinstance(item, Episode) for item in result)
