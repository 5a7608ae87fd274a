"""A vLLM process: started, waited for, restarted and stopped.

It listens on a Unix socket in a private folder. A port with a key would not do, since vLLM checks
its key only under `/v1`, and the routes that load weights lie outside that.
"""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock

import httpx2

from perstep.core.errors import InputError, log
from perstep.models.usage import StopError

RESTARTS = 3  # in a row, with nothing sampled in between
START_SECONDS, STOP_SECONDS, POLL_SECONDS = 1800, 10, 0.2
_TAIL_BYTES = 50_000
_ERROR = re.compile(r"\w*(?:Error|Exception): .+|error: .+")

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # or it opens a socket to the outside, to learn its own address
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "VLLM_API_KEY": "",
}

# It leads vLLM's process group, and ends the group when its input closes: when this process dies.
_WATCHDOG = 'trap "" TERM HUP; read _; kill -TERM 0; rm -rf "$0"; sleep 2; kill -KILL 0'


class VllmProcess:
    """Runs `command`, which is a whole `vllm serve` but for its address. Output goes to `log`.

    `make_room` is called before each start, to free the memory that the server needs.
    """

    def __init__(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        log: Path,
        make_room: Callable[[], None] = lambda: None,
    ) -> None:
        self._make_room = make_room
        self._folder = TemporaryDirectory(prefix="perstep-", ignore_cleanup_errors=True)
        self.socket, self.log = Path(self._folder.name, "vllm.sock"), log
        self._command = [*command, "--host", "127.0.0.1", "--uds", str(self.socket)]
        self._variables = {**variables, **_PRIVATE, "VLLM_RPC_BASE_PATH": self._folder.name}
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._server: subprocess.Popen[bytes] | None = None
        self._restarts = self._log_start = 0
        self._is_closed = False
        self._changing = Lock()

    def start(self, show: Callable[[str], None] = lambda line: None) -> None:
        """Return once it answers. Meanwhile, `show` gets the latest line of its output."""
        self._make_room()
        try:
            server = self._spawn()
        except OSError as error:
            raise InputError(f"cannot run {self._command[0]}: {error.strerror}") from error
        deadline = time.monotonic() + START_SECONDS
        while not self._is_healthy():
            if (status := server.poll()) is not None:
                raise InputError(self._first_error() or f"it exited with status {status}")
            if time.monotonic() > deadline:
                raise InputError(f"it did not answer in {START_SECONDS // 60} minutes")
            show(next(reversed(self._output().splitlines()), ""))
            time.sleep(POLL_SECONDS)

    def revive(self) -> None:
        """Restart it, unless it is healthy."""
        cause = None
        while not self._is_closed and not self._is_healthy():
            cause = cause or self._first_error() or "it gave no reason"
            if self._restarts == RESTARTS:
                raise StopError(
                    f"vLLM failed again after {RESTARTS} restarts in a row: {cause}. "
                    f"Its output is in {self.log}"
                )
            self._restarts += 1
            log.warning("vLLM has stopped, and is being restarted. See %s.", self.log)
            try:
                self.start()
            except InputError as error:
                cause = str(error)

    def note_success(self) -> None:
        self._restarts = 0

    def close(self) -> None:
        """Stop it for good. Another thread may be restarting it."""
        with self._changing:
            self._is_closed = True
            self._stop()
        self._folder.cleanup()

    def _spawn(self) -> subprocess.Popen[bytes]:
        with self._changing:
            if self._is_closed:
                raise InputError("the run has ended")
            self._stop()
            self.socket.unlink(missing_ok=True)
            with self.log.open("ab") as output:
                self._log_start = output.tell()
                self._watchdog = subprocess.Popen(
                    ["/bin/sh", "-c", _WATCHDOG, self._folder.name],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    process_group=0,
                )
                self._server = subprocess.Popen(
                    self._command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=self._variables,
                    process_group=self._watchdog.pid,
                )
            return self._server

    def _stop(self) -> None:
        """The watchdog is waited for last, so that until then no other group can have its id."""
        watchdog, server = self._watchdog, self._server
        if not watchdog:
            return
        self._watchdog = self._server = None
        with watchdog:
            try:
                if server and server.poll() is None:
                    os.killpg(watchdog.pid, signal.SIGTERM)
                    with suppress(subprocess.TimeoutExpired):
                        server.wait(STOP_SECONDS)
            finally:
                with suppress(ProcessLookupError, PermissionError):  # if all have ended
                    os.killpg(watchdog.pid, signal.SIGKILL)
            if server:
                server.wait()

    def _is_healthy(self) -> bool:
        if not (server := self._server) or server.poll() is not None:
            return False
        transport = httpx2.HTTPTransport(uds=str(self.socket))
        with suppress(httpx2.HTTPError), httpx2.Client(transport=transport, timeout=30) as client:
            return client.get("http://localhost/health").is_success
        return False

    def _output(self) -> str:
        """Return the end of what it has written since it was last started."""
        with self.log.open("rb") as file:
            file.seek(max(self._log_start, self.log.stat().st_size - _TAIL_BYTES))
            return file.read().decode(errors="replace").strip()

    def _first_error(self) -> str | None:
        """The later ones say only that the engine has failed."""
        lines = (line for line in self._output().splitlines() if "WARNING" not in line)
        found = next(filter(None, map(_ERROR.search, lines)), None)
        return found[0][:500].rstrip(". ") if found else None
