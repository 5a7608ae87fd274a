"""Asking a search's judges, and making one number of their verdicts."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from statistics import fmean
from typing import NamedTuple

from perstep.core.console import quiet
from perstep.core.episode import Episode, Feedback, Step
from perstep.core.errors import InputError
from perstep.core.protocols import Judge
from perstep.core.steps import is_missing, verdict_on
from perstep.core.threads import on_caller
from perstep.engine.budget import Budget
from perstep.judges.feedback import add_feedback, add_feedback_async
from perstep.judges.finding import Found
from perstep.judges.learned.aggregation import Aggregate, aggregated
from perstep.models.caching import caching
from perstep.search.lockstep import SETTLING

ENVIRONMENT = "perstep.search.scoring:environment"


class PanelJudge(NamedTuple):
    """A judge, the source of its feedback, and which model it uses: `engine`, `chat` or None."""

    source: str
    judge: Judge
    uses: str | None = None
    guard: Callable[[], AbstractContextManager[None]] = nullcontext  # it is called within this


async def _quietly_async(judge: PanelJudge, episodes: list[Episode]) -> list[Episode]:
    """Nothing is cached, or what a budget pays for would depend on the runs before this one."""
    quiet.set(True)
    with judge.guard(), caching(enabled=False):
        return (await add_feedback_async(episodes, judge.judge, judge.source))[0]


class JudgePanel:
    """The judges of all the searches of a run.

    One that uses no model is called once for all the searches that wait. One that uses a
    model is called once a search, so that its tokens are charged to the right budget.
    """

    def __init__(self, judges: Sequence[PanelJudge]) -> None:
        self._judges = judges
        self.sources = [judge.source for judge in judges]
        self._waiting: dict[str, list[tuple[list[Episode], asyncio.Future[list[Episode]]]]] = {}
        self._calls: set[asyncio.Task[None]] = set()

    async def judged(self, episodes: list[Episode], budget: Budget) -> list[Episode]:
        """Return copies with every judge's feedback."""
        if not self._judges:
            raise InputError("this search needs a judge: name one with --judge")
        for judge in self._judges:
            if not judge.uses:
                episodes = await self._together(judge, episodes)
                continue
            with budget.charged():
                if judge.uses == "chat":
                    episodes = await asyncio.create_task(_quietly_async(judge, episodes))
                else:
                    episodes = await on_caller(partial(_quietly, judge, episodes))
        return episodes

    async def _together(self, judge: PanelJudge, episodes: list[Episode]) -> list[Episode]:
        if judge.source not in self._waiting:
            self._waiting[judge.source] = []
            self._calls.add(call := asyncio.create_task(self._call(judge)))
            call.add_done_callback(self._calls.discard)
        answer: asyncio.Future[list[Episode]] = asyncio.get_running_loop().create_future()
        self._waiting[judge.source].append((episodes, answer))
        return await asyncio.shield(answer)

    async def _call(self, judge: PanelJudge) -> None:
        """Those that come while the judge is at work make its next batch."""
        waiting = self._waiting[judge.source]
        while waiting:
            for _ in range(SETTLING):
                await asyncio.sleep(0)
            batch, waiting[:] = list(waiting), []
            everything = [episode for episodes, _ in batch for episode in episodes]
            try:
                copies = iter(await on_caller(partial(_quietly, judge, everything)))
            except Exception as error:
                for _, answer in batch:
                    answer.set_exception(error)
            else:
                for episodes, answer in batch:
                    answer.set_result([next(copies) for _ in episodes])
        del self._waiting[judge.source]


def _quietly(judge: PanelJudge, episodes: list[Episode]) -> list[Episode]:
    quiet.set(True)
    with judge.guard():
        return add_feedback(episodes, judge.judge, judge.source)[0]


def step_score(step: Step, source: str) -> float | None:
    return verdict_on(step, source, silence=None)


def number(node: Episode, first: int, source: str, how: Aggregate | None) -> float | None:
    """Return a node's score, from the judge's on the whole or on the steps from `first`.

    Without `how`, that on the whole counts, or else the latest value, or else the worst step.
    Silence throughout is no objection, and so 0. A verdict that was lost leaves no score.
    """
    steps = node.steps[first:]
    on_steps = [entry for step in steps for entry in step.feedback if entry.source == source]
    on_whole = [f for f in node.feedback if f.source == source and f.kind != "value"]
    scores = [score for step in steps if (score := step_score(step, source)) is not None]
    whole = [f for f in on_whole if f.score is not None]
    own = whole[0].meta.get("aggregate") if whole else None  # a reward model's, over all steps
    if whole and (not (how and scores) or how == own) and not (first and own):
        return fmean(entry.score or 0.0 for entry in whole)
    if any(is_missing(step, source) for step in steps):
        return None
    if not scores:
        return None if on_steps or on_whole else 0.0
    how = how or own
    if how == own == "product":  # its scores are 2p - 1
        return 2 * aggregated([(1 + score) / 2 for score in scores], "product") - 1
    if how == "product" and min(scores) < 0:
        raise InputError(f"aggregate = 'product' needs scores from 0 up; {source} gave one below")
    return aggregated(scores, how or ("last" if on_steps[-1].kind == "value" else "min"))


def environment(episodes: list[Episode]) -> Iterator[Found]:
    """Score by the environment's own signals, as far as `reveal` shows them.

    A step has the mean score of the environment's feedback, or else its reward, and the last step
    the outcome too. An episode has its return, or while that is unknown its steps' sum.
    """
    for episode in episodes:
        total = 0.0
        for step in episode.steps:
            said = [entry for entry in step.feedback if entry.source == "env"]
            given = [entry.score for entry in said if entry.score is not None]
            total += (score := fmean(given) if given else step.reward)
            score += (episode.outcome or 0) if step is episode.steps[-1] else 0
            text = "\n".join(entry.text for entry in said if entry.text)
            yield step, Feedback(source="", score=score, text=text or None)
        yield episode, Feedback(source="", score=total if episode.score is None else episode.score)
