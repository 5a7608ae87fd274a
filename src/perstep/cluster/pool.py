"""Workers that may be lost. What one had not finished goes to the others, just once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from threading import Lock
from typing import Any, NamedTuple, TypeAlias

import ray
from ray.exceptions import RayError, RayTaskError

from perstep.core.errors import InputError, log, warning_once

Work: TypeAlias = Callable[..., Iterable[tuple[int, Any]]]
"""Takes a list of items and any arguments. Yields each item's index and result, as it ends."""

FRUITLESS = 3  # rounds in a row that lose workers and finish nothing
PATIENCE = 60.0  # seconds between two words on workers that have yet to start


class _Host:
    def __init__(self, make: Callable[[], Work]) -> None:
        self._make = make
        self._warnings = warning_once()
        self._warnings.__enter__()  # for the life of the process

    @cached_property
    def _work(self) -> Work:
        return self._make()

    def start(self) -> bool:
        return bool(self._work)

    def run(self, items: list[Any], *arguments: Any) -> Iterator[tuple[int, Any]]:
        """Ray calls `send`, which `yield from` would pass on to an iterator that has none."""
        yield from (result for result in self._work(items, *arguments))


class _Worker(NamedTuple):
    actor: Any
    started: Any


class Pool:
    """Each worker calls `make` once, and then does its `Work`. A lost one is asked for anew."""

    def __init__(self, name: str, make: Callable[[], Work], size: int, **resources: float) -> None:
        self._name, self._make = name, make
        self._class = ray.remote(_Host).options(scheduling_strategy="SPREAD", **resources)
        self._workers = [self._new() for _ in range(size)]
        self._wanted = size  # at first all must be there; after that, one will do
        self._lock = Lock()  # a batch may be played ahead, on another thread

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker.actor)

    def each(
        self, items: Sequence[Any], homes: Sequence[int], *arguments: Any
    ) -> Iterator[tuple[int, Any]]:
        """Yield every item's index and result once. Items of one home go to one worker."""
        waiting, fruitless = dict(enumerate(homes)), 0
        while before := len(waiting):
            workers, streams = self._ready(), {}
            for place, worker in enumerate(workers):
                if share := [i for i, home in waiting.items() if home % len(workers) == place]:
                    stream = worker.actor.run.remote([items[i] for i in share], *arguments)
                    streams[stream] = worker, share
            while streams:
                [stream], _ = ray.wait(list(streams))
                worker, share = streams[stream]
                if (answer := next(stream, None)) and (found := self._result(worker, answer)):
                    del waiting[share[found[0]]]
                    yield share[found[0]], found[1]
                else:
                    del streams[stream]
            if (fruitless := fruitless + 1 if len(waiting) == before else 0) == FRUITLESS:
                raise InputError(
                    f"{self._name} workers were lost {FRUITLESS} times over the same work, "
                    "which may be crashing its process or using up its memory"
                )

    def _ready(self) -> list[_Worker]:
        while True:
            workers = list(self._workers)
            asked = [worker.started for worker in workers]
            ray.wait(asked, num_returns=self._wanted, timeout=PATIENCE)
            answered = ray.wait(asked, num_returns=len(asked), timeout=0)[0]
            ready = [w for w in workers if w.started in answered and self._result(w, w.started)]
            if len(ready) >= self._wanted:
                self._wanted = 1
                return ready
            if len(ready) < len(answered):
                self._wanted = 1
            log.warning(f"Waiting for {self._name} workers: {len(ready)} of {len(asked)} are up.")

    def _result(self, worker: _Worker, answer: Any) -> Any:
        """Return what a worker sent, or None if it is lost. What its own code raised is raised."""
        try:
            return ray.get(answer)
        except RayTaskError as error:
            raise error.cause from error
        except RayError:
            with self._lock:
                if worker in self._workers:
                    log.warning(f"A {self._name} worker was lost. Its unfinished work is redone.")
                    ray.kill(worker.actor)
                    self._workers[self._workers.index(worker)] = self._new()
            return None

    def _new(self) -> _Worker:
        actor = self._class.remote(self._make)
        return _Worker(actor, actor.start.remote())
