"""Groups of episodes, played side by side."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from perstep import threads
from perstep.console import progress
from perstep.episode import Episode
from perstep.errors import InputError, log
from perstep.parts import Env, Metrics, Policy
from perstep.rollout.environment import Guarded
from perstep.rollout.play import OVERFLOW, play
from perstep.rollout.tasks import Task
from perstep.settings import RunSettings


@dataclass(frozen=True)
class Rollouts:
    """A policy and an environment, which the record calls `env`. Ids begin with `prefix`."""

    policy: Policy
    make_env: Callable[[], Env]
    env: str | dict[str, Any]
    settings: RunSettings
    prefix: str = ""

    def collect(
        self, tasks: Sequence[Task], samples: int, label: str, into: list[Episode] | None = None
    ) -> list[Episode]:
        """Play each task `samples` times. `into` gets each episode as soon as it ends."""
        jobs = [
            (task, self._blank(task, f"{self.prefix}{label}/{number}", sample))
            for number, task in enumerate(tasks)
            for sample in range(samples)
        ]
        queue = iter(jobs)
        finished = [] if into is None else into

        async def work(advance: Callable[[], None]) -> None:
            for task, episode in queue:
                await self._play(task, episode)
                finished.append(episode)
                advance()

        async def work_together(advance: Callable[[], None]) -> None:
            workers = min(self.settings.concurrency, len(jobs))
            running = [asyncio.create_task(work(advance)) for _ in range(workers)]
            try:
                await asyncio.gather(*running)
            finally:
                for worker in running:
                    worker.cancel()

        with progress(f"{label}: episodes", len(jobs)) as advance:
            try:
                threads.run(work_together(advance), patience=self.settings.step_timeout)
            except threads.LoopBlockedError as error:
                raise InputError(
                    "an async method of the environment hung without awaiting, for longer than "
                    "step_timeout; a method that blocks must be a plain one"
                ) from error
        episodes = [episode for _, episode in jobs]
        _warn_of_trouble(episodes)
        return episodes

    def _blank(self, task: Task, group: str, sample: int) -> Episode:
        name = f"{group}/{sample}"
        return Episode(id=name, task=task.name, group=group, env=self.env, seed=task.seed, steps=[])

    async def _play(self, task: Task, episode: Episode) -> None:
        place = str(episode.id).removeprefix(self.prefix)
        digest = hashlib.sha256(f"{self.settings.seed}/{place}".encode()).digest()
        with self.policy.conversation(int.from_bytes(digest[:8])) as act:
            async with Guarded(self.make_env, self.settings.step_timeout) as env:
                await play(episode, task, env, act, self.settings)
        if episode.status == "failed":
            log.warning("An episode failed, and is counted but not scored: %s", episode.reason)


def counts(episodes: Sequence[Episode]) -> Metrics:
    """Count episodes, steps, and everything that a limit or a fault cut short."""
    steps = [step for episode in episodes for step in episode.own_steps]
    return {
        "episodes": len(episodes),
        "steps": len(steps),
        "failed": sum(episode.status == "failed" for episode in episodes),
        "truncated": sum(episode.status == "truncated" for episode in episodes),
        "overflowed": sum((episode.reason or "").startswith(OVERFLOW) for episode in episodes),
        "cut_actions": sum(step.tokens.cut for step in steps if step.tokens),
    }


def require_some(episodes: Sequence[Episode]) -> None:
    """Stop, with the cause, if not one episode got as far as a step and a verdict."""
    if any(episode.steps and episode.status != "failed" for episode in episodes):
        return
    raise InputError(f"none of {len(episodes)} episodes could be played: {episodes[0].reason}")


def _warn_of_trouble(episodes: Sequence[Episode]) -> None:
    count = counts(episodes)
    if count["overflowed"]:
        log.warning(
            "%d episodes outgrew the context and were truncated; see the setting history.",
            count["overflowed"],
        )
    if count["cut_actions"] > count["steps"] / 2:
        log.warning(
            "%d of %d actions were cut at max_tokens.", count["cut_actions"], count["steps"]
        )
    openings: dict[str | None, Episode] = {}
    for episode in filter(lambda episode: episode.messages, episodes):
        if openings.setdefault(episode.group, episode).messages != episode.messages:
            log.warning(
                "Episodes with one seed began differently, so they compare badly. "
                "Draw the task from random.Random(seed) in reset."
            )
            break
