"""Calling a checker that can hang, in processes that are killed at a time limit and replaced.

A thread cannot be stopped inside C code, and an alarm reaches only the main thread. A process
has neither trouble. This is no sandbox: the checker is trusted, and only its input is not.
"""

import atexit
import json
import os
import pkgutil
import resource
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from typing import Any

MEMORY = 4 << 30
_SLACK = 120.0  # seconds to start in, and to wait for a core


class CheckerError(Exception):
    """A checker gave no verdict, which is not the same as a wrong answer."""


class CheckerTimeoutError(CheckerError):
    """A checker used up its time."""


def cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_pool(size: int) -> ThreadPool:
    """Return threads that take calls in turn, and never hold up the end of the process."""
    pool = ThreadPool(size)
    atexit.register(pool.terminate)  # or it may be collected too late, with a traceback
    return pool


class Workers:
    """Processes that each run `package.module:function`, from JSON values to a JSON value.

    The limit is on CPU time, so neither waiting for a worker nor a busy machine counts.
    """

    def __init__(self, function: str, seconds: float, size: int | None = None) -> None:
        self.function, self.seconds = function, seconds
        self._threads = thread_pool(size or min(cores(), 8))
        self._own = threading.local()

    def __call__(self, *arguments: Any) -> Any:
        """Return the function's result. It blocks, and any number of threads may call it."""
        return self._threads.apply(self._call, (json.dumps(arguments).encode() + b"\n",))

    def close(self) -> None:
        """Let the threads go. Each worker ends when its pipe closes."""
        self._threads.terminate()

    def _call(self, request: bytes) -> Any:
        worker = getattr(self._own, "worker", None)
        if worker is None or worker.poll() is not None:
            worker = self._own.worker = self._start()
        assert worker.stdin is not None
        assert worker.stdout is not None
        with suppress(BrokenPipeError):  # its end is reported below
            worker.stdin.write(request)
            worker.stdin.flush()
        waiting = select.poll()
        waiting.register(worker.stdout, select.POLLIN)
        in_time = waiting.poll(1000 * (_SLACK + 10 * self.seconds))
        if in_time and (line := worker.stdout.readline()):
            result, error = json.loads(line)
            if error:
                raise CheckerError(f"the checker raised {error}")
            return result
        if not in_time:
            worker.kill()
        worker.communicate()
        if not in_time or worker.returncode == -signal.SIGPROF:
            raise CheckerTimeoutError(f"the checker timed out: its limit is {self.seconds:g} s")
        raise CheckerError(f"the checker's process ended with status {worker.returncode}")

    def _start(self) -> subprocess.Popen[bytes]:
        path = os.pathsep.join(filter(None, sys.path))
        return subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, self.function, str(self.seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # out of Ctrl-C's reach
        )


def _serve(name: str, seconds: float) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the checker prints is no reply
    function = pkgutil.resolve_name(name)
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # unhandled, so the kernel ends the process
        try:
            reply = json.dumps([function(*json.loads(line)), None])
        except Exception as error:
            reply = json.dumps([None, f"{type(error).__name__}: {error}"])
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(reply, file=replies, flush=True)


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # the run has ended
        _serve(sys.argv[1], float(sys.argv[2]))
