"""Calling functions in another process, which may be of a Python with other packages."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator

from perstep.core.errors import InputError
from perstep.rollout.environment import EnvError

_GUEST = Path(__file__).with_name("guest.py")


def executable(python: str | Path) -> str:
    """Return a virtual environment's Python. A link is not followed, as that would leave it."""
    path = Path(python).expanduser().absolute()
    path = path / "bin" / "python" if path.is_dir() else path
    if not os.access(path, os.X_OK):
        raise InputError(f"{python} is neither a virtual environment nor its python")
    return str(path)


Python: TypeAlias = Annotated[str | Path, AfterValidator(executable)]
"""The type of the setting `env.python`."""


def activated(python: str | Path | None, variables: Mapping[str, str]) -> dict[str, str]:
    """Return these environment variables, with the programs of that Python first on the path."""
    if python is None:
        return dict(variables)
    folders = [str(Path(executable(python)).parent), variables.get("PATH", os.defpath)]
    return {**variables, "PATH": os.pathsep.join(folders)}


class Interpreter:
    """A process that makes any number of calls at once, from JSON values to a JSON value."""

    def __init__(self, python: str | Path | None, variables: Mapping[str, str]) -> None:
        # As PYTHONPATH, these would break any other Python that a function starts.
        folders = [] if python else list(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [executable(python or sys.executable), _GUEST, *folders],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=activated(python, variables),
            start_new_session=True,  # out of Ctrl-C's reach
        )
        self._calls: dict[int, Future[Any]] = {}
        self._numbers, self._writing = count(), threading.Lock()
        self._ending: str | None = None
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._ending is not None

    def submit(self, function: str, *arguments: Any) -> Future[Any]:
        """Call `file.py:name`, plain or async. What it raises becomes an `EnvError`."""
        number, future = next(self._numbers), Future[Any]()
        self._calls[number] = future
        future.add_done_callback(lambda _: self._forget(number))
        self._send(number, function, arguments)
        if self._ending:
            _settle(future, None, self._ending)
        return future

    def kill(self) -> None:
        """End it at once, with all that it started."""
        if not self.has_ended:  # or another group may have its id by now
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def _forget(self, number: int) -> None:
        if self._calls.pop(number).cancelled():
            self._send(number, None, ())

    def _send(self, *request: Any) -> None:
        assert self._process.stdin
        line = json.dumps(request).encode() + b"\n"
        with self._writing, suppress(BrokenPipeError):  # `_listen` reports its end
            self._process.stdin.write(line)
            self._process.stdin.flush()

    def _listen(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            number, result, error = json.loads(line)
            if future := self._calls.get(number):
                _settle(future, result, error)
        self.kill()
        self._ending = f"its Python ended with status {self._process.wait()}"
        for future in list(self._calls.values()):
            _settle(future, None, self._ending)


def _settle(future: Future[Any], result: Any, error: str | None) -> None:
    with suppress(InvalidStateError):  # it was cancelled
        if error:
            future.set_exception(EnvError(error))
        else:
            future.set_result(result)


_shared: dict[str | Path | None, Interpreter] = {}
_starting = threading.Lock()


def _running(python: str | Path | None) -> Interpreter:
    with _starting:
        if python not in _shared or _shared[python].has_ended:
            _shared[python] = Interpreter(python, os.environ)
        return _shared[python]


async def call(python: str | Path | None, function: str, *arguments: Any) -> Any:
    """Call `file.py:name` in the one process of that Python. None is the one that runs perstep."""
    return await asyncio.wrap_future(_running(python).submit(function, *arguments))


def call_now(python: str | Path | None, function: str, *arguments: Any) -> Any:
    """As `call`, for code that may block."""
    return _running(python).submit(function, *arguments).result()
