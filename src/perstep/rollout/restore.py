"""Bringing an environment back to where an episode stood: from a snapshot, or by replay.

The record keeps what a replay needs beside `seed` under `meta["replay"]`: on the episode the
`sample` that `reset` was given, and on the first step after a `fork(seed)` that `seed`.
"""

import asyncio
from dataclasses import dataclass, field
from typing import Any

from perstep.core.episode import Episode, Step, text_of
from perstep.core.protocols import Ended, Env
from perstep.core.steps import contexts, observation_messages, with_advice
from perstep.rollout.echoes import as_sampled
from perstep.rollout.environment import Answer, Guarded
from perstep.rollout.guidance import instructed, noted
from perstep.rollout.play import ADVICE, action_at, opening
from perstep.rollout.tasks import Task

REPLAY = "replay"


class DivergedError(Exception):
    """A replay did not repeat the record."""


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A fork that is never stepped, and all that the environment had answered until then."""

    env: Env
    answers: tuple[Answer, ...]
    _lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def restore(self, env: Guarded, seed: int) -> bool:
        """Let `env` play on from here. Return whether its chance now comes from `seed`."""
        async with self._lock:  # a user's `fork` need not be safe on two threads at once
            return await env.become(self.env, seed)


class Snapshots:
    """The states that episodes passed through, by episode id and number of steps taken."""

    def __init__(self) -> None:
        self.wanted = False
        self.groups: dict[str | None, list[Ended]] = {}  # those with which branches are scored
        self._by_episode: dict[str | None, dict[int, Snapshot]] = {}
        self._taken: list[Snapshot] = []

    def __len__(self) -> int:
        return len(self._taken)

    def find(self, episode: str | None, steps: int) -> Snapshot | None:
        return self._by_episode.get(episode, {}).get(steps)

    def open(self, episode: Episode) -> None:
        """Begin an episode's list, with its parent's states as far as they are shared."""
        inherited = self._by_episode.get(episode.parent.episode, {}) if episode.parent else {}
        self._by_episode[episode.id] = {n: s for n, s in inherited.items() if n <= episode.shared}

    async def take(self, episode: Episode, env: Guarded, answers: list[Answer]) -> None:
        kept = self._by_episode[episode.id]
        if env.forks and len(episode.steps) not in kept:
            kept[len(episode.steps)] = snapshot = Snapshot(await env.fork(), tuple(answers))
            self._taken.append(snapshot)

    def drain(self) -> list[Env]:
        """Forget every snapshot, and return their environments, which the caller must close."""
        taken, self._taken, self._by_episode = self._taken, [], {}
        self.groups.clear()
        return [snapshot.env for snapshot in taken]


async def replay(episode: Episode, steps: int, task: Task, env: Guarded) -> list[Answer]:
    """Take an episode's first steps again from `reset`, checking each answer against the record."""
    answers = [await env.reset(task, sample_of(episode))]
    _require_same("the opening", episode.messages, instructed(opening(answers[0]), noted(episode)))
    taken = zip(episode.steps[: steps + 1], contexts(episode), strict=False)
    for number, (step, shown) in enumerate(taken, 1):
        info = answers[-1].info
        if step.state is not None:  # a log from elsewhere has none
            _require_same(f"the state before step {number}", step.state, info.state_key)
        if info.context is not None:
            guided = instructed(instructed(info.context, noted(episode)), noted(step))
            again = as_sampled(guided, episode.steps[: number - 1])
            told = step.meta.get(ADVICE) if shown != again else None
            _require_same(f"the context of step {number}", shown, with_advice(again, told))
        if number > steps:
            break
        if (seed := _noted(step, "seed")) is not None:
            await env.redraw(seed)
        answers.append(answer := await env.step(action_at(episode, number)))
        seen = observation_messages(step)
        _require_same(f"the observation of step {number}", seen, answer.observation)
        if episode.status != "failed" and answer.reward is not None:  # else it may lack rewards
            _require_same(f"the reward of step {number}", step.reward, answer.reward)
        if answer.terminated or answer.truncated:
            raise DivergedError(f"it ended at step {number}, where the episode went on")
    return answers


def sample_of(episode: Episode) -> int:
    """Return the `options["sample"]` that the episode's environment was reset with."""
    return int(_noted(episode, "sample") or 0)


def _noted(on: Episode | Step, key: str) -> Any:
    note = on.meta.get(REPLAY)
    return note.get(key) if isinstance(note, dict) else None


def _require_same(what: str, recorded: Any, now: Any) -> None:
    if recorded != now:
        if isinstance(recorded, list) and text_of(recorded) != text_of(now):
            recorded, now = text_of(recorded), text_of(now)
        raise DivergedError(f"{what} was {recorded!r:.200}, and is now {now!r:.200}")
