"""Forecasts of the tokens that an episode will use."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from perstep.core.decision import decisions
from perstep.core.episode import Episode, Step, text_of
from perstep.core.errors import InputError
from perstep.core.steps import calls, tool_errors
from perstep.formats.reading import ReadSettings, all_episodes
from perstep.models.usage import Usage, rough_tokens
from perstep.rollout.play import action_of

ENOUGH = 3  # past episodes, below which a kind of evidence gives way to a broader one


class Segment(NamedTuple):
    """Some turns: how many, what they cost had they begun with no context, and what they add."""

    calls: float = 0
    tokens: float = 0
    growth: float = 0

    def then(self, later: Self) -> Self:
        """Compose two. Each later call reads again all that the first has added."""
        tokens = self.tokens + later.tokens + later.calls * self.growth
        return type(self)(self.calls + later.calls, tokens, self.growth + later.growth)

    def cost(self, context: float) -> float:
        return self.tokens + self.calls * context


class Forecaster:
    """What is left of an episode is the mean of what was left of past ones at a like point.

    Our reading of TokenCast. Points are alike by their turn, the tools just called, and whether
    those failed, or where that is rare by fewer of these.
    """

    def __init__(self, past: Sequence[Episode]) -> None:
        self._rests = defaultdict[object, list[Segment]](list)
        for episode in past:
            rest, used = Segment(), usages(episode)
            for place in reversed(range(len(used))):
                for key in _evidence(episode.steps[place], place):
                    self._rests[key].append(rest)
                rest = _turn(used[max(0, place - 1)], used[place]).then(rest)
        if not self._rests:
            raise InputError("past_log has no finished episode to learn costs from")

    def __call__(self, episode: Episode) -> float:
        """Return the tokens that are read and written so far, and those to be expected."""
        if not (used := usages(episode)):
            return 0.0
        known = [self._rests.get(key, []) for key in _evidence(episode.steps[-1], len(used) - 1)]
        rests = next((own for own in known if len(own) >= ENOUGH), known[-1])
        return sum(map(sum, used)) + fmean(rest.cost(used[-1].input_tokens) for rest in rests)


def forecaster(log: str | Path) -> Forecaster:
    """Return what a log's finished episodes teach. It is read again only if it changes."""
    return _fitted(str(log), Path(log).stat().st_mtime_ns if Path(log).exists() else 0)


def forecast(used: Sequence[Usage], ahead: int) -> float:
    """Return the tokens so far, and in `ahead` more turns of the mean reply and the mean growth."""
    if not used:
        return 0.0
    first, latest = used[0].input_tokens, used[-1].input_tokens
    reply = fmean(usage.output_tokens for usage in used)
    growth = max(latest - first, 0) / (len(used) - 1) if len(used) > 1 else reply
    rest = reduce(Segment.then, [Segment(1, growth + reply, growth)] * ahead, Segment())
    return sum(map(sum, used)) + rest.cost(latest)


def usages(episode: Episode) -> list[Usage]:
    """Return each turn's tokens, as recorded or else as estimated from its text."""
    used = []
    for turn in decisions(episode):
        read, written = action_of(turn.step).usage
        read = read or rough_tokens(text_of(turn.prompt))
        used.append(Usage(read, written or rough_tokens(turn.step.text)))
    return used


@lru_cache(maxsize=4)
def _fitted(log: str, written: int) -> Forecaster:
    episodes = all_episodes(log, ReadSettings())
    return Forecaster([e for e in episodes if e.status in ("done", "truncated")])


def _turn(before: Usage, usage: Usage) -> Segment:
    growth = usage.input_tokens - before.input_tokens
    return Segment(1, growth + usage.output_tokens, growth)


def _evidence(step: Step, place: int) -> Iterator[object]:
    did = tuple(call.name for call in calls(step)), bool(tool_errors(step))
    yield from ((place, did), place, did, None)
