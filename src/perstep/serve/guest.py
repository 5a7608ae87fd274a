"""The worker of `perstep.serve.interpreter`. It runs in any Python, so it imports none of perstep.

Each line of its input is a call, or the number of one to cancel. Each line of its output is a
result. When its input closes, it ends with every process that it started. Its arguments are
folders to import from.
"""

import asyncio
import atexit
import functools
import importlib
import importlib.util
import inspect
import json
import os
import signal
import sys
import threading
import traceback
from concurrent.futures import Future
from itertools import takewhile
from pathlib import Path
from typing import Any, TextIO

GRACE = 2.0  # seconds that calls get to clean up at the end
_PACKAGE = Path(__file__).parents[1]
_LOADING = threading.Lock()


@functools.cache
def _module(source: str) -> Any:
    if not source.endswith(".py"):
        return importlib.import_module(source)
    path = Path(source)
    name = f"_{path.stem}"
    if _PACKAGE not in path.parents:
        packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
        name = ".".join([*(folder.name for folder in reversed(packages)), name])
        if packages:  # it finds what `python -m` would, and else what `python file.py` would
            sys.path[:] = [str(packages[-1].parent), *sys.path, str(path.parent)]
        else:
            sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec
    assert spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _begin(name: str, arguments: list[Any], done: "Future[Any]") -> None:
    try:
        source, _, attribute = name.rpartition(":")
        with _LOADING:
            function = functools.reduce(getattr, attribute.split("."), _module(source))
        done.set_result((function(*arguments), None))
    except BaseException as error:  # a future cannot carry every one, such as StopIteration
        done.set_result((None, _described(error)))


def _described(error: BaseException) -> str:
    """Return an exception as one line, with the last place that is in no library."""
    libraries = (sys.prefix, sys.base_prefix, "<", str(_PACKAGE))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"


def _plain(value: Any) -> Any:
    """Return NumPy's and pydantic's values as JSON's."""
    for method in ("tolist", "model_dump"):
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)


async def _answer(number: int, name: str, arguments: list[Any], replies: TextIO) -> None:
    begun: Future[Any] = Future()
    begun.set_running_or_notify_cancel()
    threading.Thread(target=_begin, args=(name, arguments, begun), daemon=True).start()
    try:
        result, fault = await asyncio.wrap_future(begun)
        result = await result if inspect.isawaitable(result) else result
        reply = json.dumps([number, result, fault], default=_plain)
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        reply = json.dumps([number, None, _described(error)])
    print(reply, file=replies, flush=True)


def _read(requests: TextIO) -> str:
    """Return the next line. After the last, end the process even if a call blocks its loop."""
    if not (line := requests.readline()):
        deadline = threading.Timer(GRACE, os.killpg, (0, signal.SIGKILL))
        deadline.daemon = True
        deadline.start()
    return line


async def _serve(requests: TextIO, replies: TextIO) -> None:
    """On the way out every task is cancelled and exit handlers run, which stops what a package
    started in other process groups, or rented.
    """
    calls: dict[int, asyncio.Task[None]] = {}
    while line := await asyncio.to_thread(_read, requests):
        number, name, arguments = json.loads(line)
        calls = {key: call for key, call in calls.items() if not call.done()}
        if name:
            calls[number] = asyncio.create_task(_answer(number, name, arguments, replies))
        elif number in calls:
            calls[number].cancel()


if __name__ == "__main__":
    own = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    sys.path[:], sys.argv[1:] = sys.argv[1:] or own, []
    requests, replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what a function prints is no reply
    atexit.register(os.killpg, 0, signal.SIGKILL)  # the first handler runs last
    asyncio.run(_serve(requests, replies))
