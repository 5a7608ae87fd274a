"""Random numbers of an episode's own, for packages that seed and draw from the global generators.

While any call runs under `EpisodeRNG`, the functions of `random` and `numpy.random` are stand-ins.
They draw from the calling thread's own generators. A thread that has none draws from the global
ones, which are never read or set here. No lock is held during a call, so a hang holds up no other.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from threading import Lock
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_NUMPY_ALIASES = {"ranf": "random_sample", "sample": "random_sample"}
_in_use: ContextVar["EpisodeRNG | None"] = ContextVar("episode_rng", default=None)


class EpisodeRNG:
    """The global generators as `random.seed(seed)` and `numpy.random.seed(seed)` leave them."""

    def __init__(self, seed: int) -> None:
        self.python, self.numpy = random.Random(seed), np.random.RandomState(seed % 2**32)

    def call(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Call a function, which draws from these dice where it asks for the global generators."""
        token = _in_use.set(self)
        try:
            with _STAND_INS.installed():
                return function(*args, **kwargs)
        finally:
            _in_use.reset(token)


class _StandIns:
    def __init__(self) -> None:
        self._lock, self._calls = Lock(), 0
        python = {name: name for name in random.__all__ if hasattr(random.Random, name)}
        numpy = {name: name for name in np.random.__all__ if hasattr(np.random.RandomState, name)}
        kinds = [(random, "python", python), (np.random, "numpy", numpy | _NUMPY_ALIASES)]
        self._swaps = [
            (module, name, getattr(module, name), _stand_in(getattr(module, name), kind, method))
            for module, kind, methods in kinds
            for name, method in methods.items()
        ]

    @contextmanager
    def installed(self) -> Iterator[None]:
        try:
            self._count(+1)
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._calls += change
            for module, name, original, stand_in in self._swaps:
                if getattr(module, name) in (original, stand_in):  # else the user replaced it
                    setattr(module, name, stand_in if self._calls else original)


def _stand_in(original: Callable[..., Any], kind: str, method: str) -> Callable[..., Any]:
    @wraps(original)
    def draw(*args: Any, **kwargs: Any) -> Any:
        dice = _in_use.get()
        return (getattr(getattr(dice, kind), method) if dice else original)(*args, **kwargs)

    return draw


_STAND_INS = _StandIns()
