"""Having episodes played elsewhere, and perhaps ahead of time, with the weights of one moment."""

import zlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple, Self, TypeAlias
from uuid import uuid4

from perstep.core.console import progress, quiet
from perstep.core.episode import Episode
from perstep.core.errors import log
from perstep.core.settings import RunSettings
from perstep.core.threads import Inbox, Worker, host
from perstep.models.base import Policy
from perstep.rollout.groups import Job, Rollouts
from perstep.rollout.tasks import Task


class Order(NamedTuple):
    """How jobs are to be played. Snapshots are kept for as long as `snapshots` has one name."""

    settings: RunSettings
    prefix: str
    weights: Any
    snapshots: str | None


Played: TypeAlias = Iterable[tuple[int, tuple[Episode, int]]]
"""For each job as it ends: its index, its episode, and the tokens computed since the last."""


class RolloutWorker:
    """Plays orders. `armed` gives the rollouts for some weights, and `computed` counts tokens."""

    def __init__(self, armed: Callable[[Any], Rollouts], computed: Callable[[], int]) -> None:
        self._armed, self._computed = armed, computed
        self._counted, self._snapshots = computed(), ExitStack()
        self._kept: str | None = None

    def __call__(self, jobs: list[Job], order: Order) -> Played:
        armed = self._armed(order.weights).at_temperature(order.settings.temperature)
        rollouts = replace(armed, settings=order.settings, prefix=order.prefix)
        if order.snapshots != self._kept:
            self._snapshots.close()
            if kept := order.snapshots:
                self._snapshots.enter_context(rollouts.snapshots())
            self._kept = kept
        places = {id(job.episode): place for place, job in enumerate(jobs)}
        ended, inbox, thread = SimpleQueue[Episode | None](), Inbox(), Worker()

        def report(episode: Episode | None) -> None:
            ended.put(episode)
            inbox.close()  # which ends one `serve`

        thread.submit(lambda: host.set(inbox))
        playing = thread.submit(lambda: _quietly(rollouts.play, jobs, "", report))
        playing.add_done_callback(lambda _: report(None))
        thread.close()
        while inbox.serve() and (episode := ended.get()):
            before, self._counted = self._counted, self._computed()
            yield places[id(episode)], (episode, self._counted - before)
        playing.result()


class _Early(NamedTuple):
    asked: tuple[Any, ...]
    rollouts: Rollouts
    episodes: Future[list[Episode]]


@dataclass(frozen=True, kw_only=True)
class RemoteRollouts(Rollouts):
    """Rollouts that `send` the jobs of the policy `own`. Those of any other are played here.

    `weights` returns a handle on the policy's present weights, which stays good while it is held.
    `sampling` encloses each sending, and yields False if the jobs have to be played here after all.
    """

    own: Policy
    weights: Callable[[], Any]
    send: Callable[[list[Job], list[int], Order], Played]
    sampling: Callable[[], AbstractContextManager[bool]] = lambda: nullcontext(True)
    _early: dict[str, _Early] = field(default_factory=dict)
    _thread: Worker = field(default_factory=Worker)
    _blocks: list[str] = field(default_factory=list)  # the open `snapshots` blocks

    def play_ahead(self, batches: Mapping[str, Sequence[Task]], samples: int) -> None:
        """Start on those of these batches, by label, that have not been started. Drop any other."""
        for label in self._early.keys() - batches.keys():
            self._drop(self._early.pop(label))
        for label, tasks in batches.items():
            if label not in self._early:
                self._early[label] = self._started(tasks, samples, label)

    def collect(
        self,
        tasks: Sequence[Task],
        samples: int,
        label: str,
        ended: Callable[[Episode], None] | None = None,
        skip: Container[str | None] = (),
    ) -> list[Episode]:
        early, started = self._early.pop(label, None), perf_counter()
        if not early or early.asked != self._asked(tasks, samples):
            self._drop(early)
            return super().collect(tasks, samples, label, ended, skip)
        episodes = early.episodes.result()
        self.add_spent(early.rollouts.spent | {"seconds": perf_counter() - started})
        return episodes

    def at_temperature(self, temperature: float) -> Self:
        changed = super().at_temperature(temperature)
        return replace(changed, own=changed.policy) if self.policy is self.own else changed

    @contextmanager
    def snapshots(self) -> Iterator[None]:
        self._blocks.append(uuid4().hex)
        try:
            with super().snapshots():
                yield
        finally:
            self._blocks.pop()

    def play(
        self, jobs: list[Job], label: str, ended: Callable[[Episode], None] | None = None
    ) -> None:
        if self.policy is not self.own or any(job.point and job.point.policy for job in jobs):
            return super().play(jobs, label, ended)
        with self.sampling() as is_remote:
            play = self._play_remotely if is_remote else super().play
            return play(jobs, label, ended)

    def _play_remotely(
        self, jobs: list[Job], label: str, ended: Callable[[Episode], None] | None
    ) -> None:
        order = Order(self.settings, self.prefix, self.weights(), next(iter(self._blocks), None))
        homes = [home_of(job.episode) for job in jobs]
        with progress(f"{label}: episodes", len(jobs)) as advance:
            for place, (played, computed) in self.send(jobs, homes, order):
                vars(episode := jobs[place].episode).update(vars(played))
                self.add_spent({"computed": computed})
                if ended:
                    ended(episode)
                advance()

    def _started(self, tasks: Sequence[Task], samples: int, label: str) -> _Early:
        weights = self.weights()
        pinned = replace(self, weights=lambda: weights, spent={}, _early={})
        playing = self._thread.submit(lambda: _quietly(pinned.collect, tasks, samples, label))
        return _Early(self._asked(tasks, samples), pinned, playing)

    def _asked(self, tasks: Sequence[Task], samples: int) -> tuple[Any, ...]:
        return list(tasks), samples, self.policy, self.settings, self.prefix

    def _drop(self, early: _Early | None) -> None:
        if early:
            early.episodes.cancel()
            log.warning(
                "The method changed a batch that was played ahead: set compute.staleness=0."
            )


def home_of(episode: Episode) -> int:
    """Number an episode's group. The groups of one batch take turns, and so spread evenly."""
    name = str(episode.group or episode.task or episode.id)
    last = name.rpartition("/")[2]
    return int(last) if last.isdecimal() else zlib.crc32(name.encode(errors="replace"))


def _quietly(work: Callable[..., Any], *arguments: Any) -> Any:
    quiet.set(True)
    return work(*arguments)
