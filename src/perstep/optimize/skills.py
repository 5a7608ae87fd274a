"""An environment for a writer of skills, which is paid by how a frozen agent does with them."""

import asyncio
from copy import copy
from statistics import fmean
from typing import Any, ClassVar, Self

from perstep.core.episode import Episode, text_of
from perstep.core.loading import Location
from perstep.core.protocols import Action
from perstep.core.settings import Count, RunSettings
from perstep.core.steps import strip_reasoning
from perstep.envs.base import Result, Start, seed_of
from perstep.envs.single import Inner, InnerGiven
from perstep.judges.llm.evidence import traces
from perstep.judges.llm.render import Block
from perstep.judges.llm.windows import joined
from perstep.models.loading import open_model
from perstep.models.teacher import TeacherPolicy
from perstep.rollout.environment import Guarded
from perstep.rollout.guidance import note_of
from perstep.rollout.play import begin, opening, play
from perstep.rollout.tasks import Task

_WRITE = "Write a skill: brief instructions with which an agent will do tasks like this one well."
_REFINE = "With that skill, the agent did better once than the other time. Write a better skill."


class Skills:
    """Each action is a skill, and its `turn_score` is the agent's mean return with it. WER.

    If the runs differ, the best and the worst are shown, and the skill is written again.

    Args:
        inner: The environment that the agent plays.
        agent_model: The agent, which does not learn.
        runs: How often it plays with each skill.
        phases: The most skills that are written for a task.
        agent_tokens: The most tokens of one of its replies.
    """

    defaults: ClassVar[dict[str, Any]] = {"method": "wer", "max_tokens": 256, "step_timeout": 3600}

    def __init__(
        self,
        inner: InnerGiven,
        agent_model: Location,
        runs: Count = 4,
        phases: Count = 2,
        agent_tokens: Count = 256,
    ) -> None:
        self._inner, self._chat = Inner(inner), open_model(str(agent_model))
        self._runs, self._left = runs, phases
        self._settings = RunSettings(max_tokens=agent_tokens, step_timeout=3600)

    def preflight(self, tasks: list[Any]) -> None:
        self._inner.preflight(tasks)

    async def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        self._task = Task("", seed, options["task"])
        async with Guarded(self._inner.make, self._settings.step_timeout) as env:
            task = text_of(opening(await env.reset(self._task)))
        return f"{Block('task', task)}{_WRITE}", {"outcome": 0.0}

    async def step(self, action: Action) -> Result:
        skill, self._left = strip_reasoning(action).strip(), self._left - 1
        runs = await asyncio.gather(*(self._run(skill, n) for n in range(self._runs)))
        worst, best = min(runs, key=_return), max(runs, key=_return)
        score = fmean(map(_return, runs))
        info = {"turn_score": score, "outcome": score, "success": all(e.success for e in runs)}
        if not self._left or _return(best) == _return(worst):
            return None, 0.0, True, False, info
        shown = f"{Block('skill', skill)}{joined(traces([best, worst]))}{_REFINE}"
        return shown, 0.0, False, False, info | {"context": [{"role": "user", "content": shown}]}

    def fork(self) -> Self:
        return copy(self)

    async def _run(self, skill: str, sample: int) -> Episode:
        """Every skill meets the same draws, so that skills differ by their words alone."""
        settings = self._settings.model_copy(update={"instructions": skill})
        episode, agent = (
            Episode(steps=[], meta=note_of(settings)),
            TeacherPolicy(self._chat, settings),
        )
        async with Guarded(self._inner.make, settings.step_timeout) as env:
            begin(episode, first := await env.reset(self._task, sample))
            with agent.conversation(seed_of(self._task.seed, sample)) as act:
                await play(episode, [first], env, act, settings, None, lambda: asyncio.sleep(0))
        return episode


def _return(episode: Episode) -> float:
    if episode.score is None:
        raise ValueError("env.inner gave a run no outcome")
    return episode.score
