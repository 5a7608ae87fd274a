"""Groups and trees of episodes, played side by side."""

import asyncio
import hashlib
from collections import Counter
from collections.abc import (
    AsyncIterator,
    Callable,
    Container,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from itertools import product
from time import perf_counter
from typing import Any, NamedTuple, Self, cast

from perstep.core import threads
from perstep.core.console import progress
from perstep.core.episode import Episode, valid_text
from perstep.core.errors import InputError, log
from perstep.core.protocols import Ended, Env, Metrics, ModelError
from perstep.core.settings import RunSettings
from perstep.models.base import Policy
from perstep.models.usage import StopError, raise_if_stopped, wave
from perstep.rollout.branches import Branch, led_by, sprout
from perstep.rollout.environment import Answer, EnvError, Guarded
from perstep.rollout.group_scores import Waiting, score, unscored
from perstep.rollout.guidance import note_of
from perstep.rollout.play import begin, past, play
from perstep.rollout.restore import REPLAY, DivergedError, Snapshot, Snapshots, replay, sample_of
from perstep.rollout.statistics import CutReplies, counts, unshared_tokens, warn_of_trouble
from perstep.rollout.tasks import Task


class Job(NamedTuple):
    """An episode to fill in, from `point` if it is a branch. `keeps` allows snapshots along it."""

    episode: Episode
    task: Task
    point: Branch | None = None
    keeps: bool = True


@dataclass(frozen=True)
class Rollouts:
    """A policy and an environment, which the record calls `env`. Ids begin with `prefix`.

    `spent` adds up the `counts`, tokens and seconds of all that was played. A copy made with
    `dataclasses.replace` shares it, and can branch from the same episodes.
    """

    policy: Policy
    make_env: Callable[[], Env]
    env: str | dict[str, Any]
    settings: RunSettings
    prefix: str = ""
    spent: Metrics = field(default_factory=dict)
    task_data: dict[str, Any] = field(default_factory=dict)  # by task, to branch from a log
    _snapshots: Snapshots = field(default_factory=Snapshots)
    _rows: dict[tuple[str | None, int | None], Task] = field(default_factory=dict)

    def collect(
        self,
        tasks: Sequence[Task],
        samples: int,
        label: str,
        ended: Callable[[Episode], None] | None = None,
        skip: Container[str | None] = (),
    ) -> list[Episode]:
        """Play each task `samples` times, less the ids in `skip`. `ended` gets each as it ends."""
        self._rows.update({(t.name, t.seed): t for t in tasks if t.data is not None})
        ids = episode_ids(self.prefix, label, len(tasks), samples)
        jobs = [
            Job(self._blank(name, task, sample), task)
            for name, (task, sample) in zip(ids, product(tasks, range(samples)), strict=True)
            if name not in skip
        ]
        return self._play_all(jobs, label, ended)

    def branch(self, points: Sequence[Branch], label: str, *, keep: bool = True) -> list[Episode]:
        """Play a new episode from each point, in its parent's group.

        Draws depend on the run's seed, the group, `label` and the order of the group's points, so
        use a label once. Without `keep`, no snapshots are taken along these branches.
        """
        jobs, numbers = [], Counter[str | None]()
        for point in points:
            parent = point.episode
            home = parent.group or parent.id
            episode = sprout(point, f"{home}/{label}/{numbers[home]}")
            numbers[home] += 1
            bare = Task(str(parent.task), parent.seed or 0, self.task_data.get(str(parent.task)))
            jobs.append(Job(episode, self._rows.get((parent.task, parent.seed), bare), point, keep))
        return self._play_all(jobs, label)

    @contextmanager
    def snapshots(self) -> Iterator[None]:
        """Within this block, fork the environment in every state, so that no branch replays."""
        nested, self._snapshots.wanted = self._snapshots.wanted, True
        try:
            yield
        finally:
            self._snapshots.wanted = nested
            if not nested and (forks := self._snapshots.drain()):
                self._run(self._close(forks))

    def at_temperature(self, temperature: float) -> Self:
        """Return rollouts in which the policy samples at another temperature."""
        if temperature == self.settings.temperature:
            return self
        policy = cast("Any", self.policy).with_sampling(temperature=temperature)
        settings = self.settings.model_copy(update={"temperature": temperature})
        return replace(self, policy=policy, settings=settings)

    def reseeded(self, memory: dict[str, Any]) -> Self:
        """Return rollouts with another seed at each call, for a log whose episodes recur."""
        memory["forkings"] = memory.get("forkings", 0) + 1
        seed = self.settings.seed ^ memory["forkings"] << 32
        return replace(self, settings=self.settings.model_copy(update={"seed": seed}))

    def seeds(self, name: str | None) -> tuple[int, int]:
        """Return the seeds of the policy and of a fork's chance, for the episode of this id."""
        place = str(name).removeprefix(self.prefix)
        digest = hashlib.sha256(f"{self.settings.seed}/{place}".encode()).digest()
        return int.from_bytes(digest[:8]), int.from_bytes(digest[8:12]) // 2

    def _blank(self, name: str, task: Task, sample: int) -> Episode:
        return Episode(
            id=name,
            task=task.name,
            group=name.rpartition("/")[0],
            env=self.env,
            seed=task.seed,
            steps=[],
            meta={REPLAY: {"sample": sample}} | note_of(self.settings),
        )

    def add_spent(self, amounts: Mapping[str, float]) -> None:
        for name, amount in amounts.items():
            self.spent[name] = self.spent.get(name, 0) + amount

    def _play_all(
        self, jobs: list[Job], label: str, ended: Callable[[Episode], None] | None = None
    ) -> list[Episode]:
        started, episodes = perf_counter(), [job.episode for job in jobs]
        cuts = CutReplies()

        def note(episode: Episode) -> None:
            cuts.add(episode)
            if ended:
                ended(episode)

        self.play(jobs, label, note)
        cuts.warn()
        cost = {"tokens": unshared_tokens(episodes), "seconds": perf_counter() - started}
        self.add_spent(counts(episodes) | cost)
        warn_of_trouble(episodes)
        return episodes

    def play(
        self, jobs: list[Job], label: str, ended: Callable[[Episode], None] | None = None
    ) -> None:
        """Fill in the jobs' episodes, and count nothing.

        Keep `concurrency` episodes going. If some are replays, or under `max_cost`, play in waves.

        A wave waits for all its replays before it acts, or else how long they take would decide
        what the engine batches together, and with that its rounding. After a `StopError` no episode
        starts, and those in play go as far as they can. An episode that is scored with its group
        goes to `ended` only once that is done.
        """
        width = self.settings.concurrency
        replays = any(job.point and not self._snapshot(job.point) for job in jobs)
        stops: list[StopError] = []
        waiting = Waiting(job.episode for job in jobs)

        async def work(queue: Iterator[Job], start: asyncio.Barrier) -> None:
            for job in queue:
                try:
                    ready, group = waiting.add(job.episode, await self._play(job, start))
                    if group:
                        await self._score(group, are_branches=bool(job.point))
                except StopError as stop:
                    stops.append(stop)
                    return
                if ended:
                    for episode in ready:
                        ended(episode)
                advance()
                if stops:
                    return

        async def work_together(some: list[Job]) -> None:
            queue, start = iter(some), asyncio.Barrier(len(some) if replays else 1)
            running = [asyncio.create_task(work(queue, start)) for _ in some[:width]]
            try:
                await asyncio.gather(*running)
            finally:
                for worker in running:
                    worker.cancel()

        with progress(f"{label}: episodes", len(jobs)) as advance:
            while jobs:
                with wave(min(width, len(jobs)) if replays else len(jobs)) as size:
                    self._run(work_together(jobs[:size]))
                    if stops:
                        raise stops[0]
                jobs = jobs[size:]

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        try:
            threads.run(work, patience=self.settings.step_timeout)
        except DivergedError as error:
            raise InputError(
                f"a replay diverged: {error}. To branch, the environment must draw all chance "
                "from the seed and options of reset, or have a fork method"
            ) from error
        except threads.LoopBlockedError as error:
            raise InputError(
                "an async method of the environment hung without awaiting, for longer than "
                "step_timeout; a method that blocks must be a plain one"
            ) from error

    async def _score(self, group: list[Ended], are_branches: bool) -> None:
        """Branches are compared with the group that they left, so they are scored beside it."""
        name, kept = group[0].episode.group, self._snapshots.groups
        await score(group, kept.get(name, []) if are_branches else [], self.policy, self.settings)
        if self._snapshots.wanted and not are_branches:
            kept[name] = group

    async def _play(self, job: Job, start: asyncio.Barrier) -> list[Ended]:
        """Fill in the job's episode, and return it if it has yet to be scored with its group."""
        episode, _, point, keeps = job
        seed, chance = self.seeds(episode.id)
        pause_at = point.shared + point.steps if point and point.steps else None
        keeps &= self._snapshots.wanted
        if keeps:
            self._snapshots.open(episode)

        async def keep() -> None:
            if keeps:
                await self._snapshots.take(episode, env, answers)

        redrawn, guarded = False, Guarded(self.make_env, self.settings.step_timeout)
        try:
            async with AsyncExitStack() as stack:
                async with _then_waiting(start):
                    turns = past(episode, self.settings.history)
                    act = stack.enter_context(self.policy.conversation(seed, turns))
                    act = led_by(point, act, seed) if point else act
                    env = await stack.enter_async_context(guarded)
                    answers, redrawn = await self._enter(job, env, chance)
                begin(episode, answers[0])
                await play(episode, answers, env, act, self.settings, pause_at, keep)
        except StopError:
            raise
        except (EnvError, InputError, ModelError) as error:
            raise_if_stopped()  # an environment's own model may have hit the limit
            episode.status, episode.reason = "failed", valid_text(str(error))
            log.warning("An episode failed, and is counted but not scored: %s", episode.reason)
        if redrawn and episode.own_steps:
            episode.own_steps[0].meta[REPLAY] = {"seed": chance}
        return unscored(episode, guarded.instance)

    async def _enter(self, job: Job, env: Guarded, chance: int) -> tuple[list[Answer], bool]:
        """Bring `env` to where play starts. Return its answers, and whether chance was redrawn."""
        if not (point := job.point):
            return [await env.reset(job.task, sample_of(job.episode))], False
        if snapshot := self._snapshot(point):
            return list(snapshot.answers), await snapshot.restore(env, chance)
        return await replay(point.episode, point.shared, job.task, env), await env.redraw(chance)

    def _snapshot(self, point: Branch) -> Snapshot | None:
        return self._snapshots.find(point.episode.id, point.shared)

    async def _close(self, forks: list[Env]) -> None:
        async with Guarded(self.make_env, self.settings.step_timeout) as guard:
            for fork in forks:
                await guard.close(fork)


def episode_ids(prefix: str, label: str, tasks: int, samples: int) -> list[str]:
    """Return the ids that `collect` gives, in its order."""
    return [
        f"{prefix}{label}/{task}/{sample}" for task in range(tasks) for sample in range(samples)
    ]


@asynccontextmanager
async def _then_waiting(start: asyncio.Barrier) -> AsyncIterator[None]:
    """Wait for the others after the block, even if this episode failed in it."""
    try:
        yield
    except (EnvError, InputError):
        await start.wait()
        raise
    await start.wait()
