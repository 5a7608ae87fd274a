"""Running one command in a new sandbox, and telling its faults from the sandbox's own."""

import json
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing.pool import ThreadPool
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Annotated, Any, NamedTuple, TypeAlias

from pydantic import AfterValidator, Field

from perstep.core.errors import InputError, log
from perstep.envs.sandbox import backends
from perstep.envs.workers import cores, thread_pool


def _known(kind: str) -> str:
    if not re.fullmatch(r"auto|bubblewrap|none|(docker|podman)(:\w[\w.:/@-]*)?", kind):
        kinds = "auto, bubblewrap, docker[:IMAGE], podman[:IMAGE] or none"
        raise ValueError(f"give {kinds}, not {kind!r}")
    return kind


Kind: TypeAlias = Annotated[str, AfterValidator(_known)]
Seconds: TypeAlias = Annotated[float, Field(ge=0.1, le=3600)]
Megabytes: TypeAlias = Annotated[int, Field(ge=1, le=1 << 20)]

OUTPUT_MB = 8
SHOWN = 2000
_SLACK = 120.0  # seconds to start in, and to wait for a core
_PROGRAMS = {"bubblewrap": "bwrap", "docker": "docker", "podman": "podman"}
_SUPERVISOR = Path(__file__).with_name("supervisor.py").read_text(encoding="utf-8")
_ENVIRONMENT = {
    "LANG": "C.UTF-8",
    "MALLOC_ARENA_MAX": "1",  # or each thread reserves 64 MB of the memory limit
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONHASHSEED": "0",
}
_ON_LINUX = (
    "On Linux, install bubblewrap 0.8 or later (`apt install bubblewrap`) and allow user "
    "namespaces."
)
_ADVICE = (
    f"{_ON_LINUX} On macOS, start Docker or Podman and `docker pull {backends.IMAGE}`. "
    "To run the model's code with all your own rights, as in a throwaway container: "
    "--set env.sandbox=none"
)


class SandboxError(Exception):
    """The sandbox broke, which says nothing of the code that it was to run."""


class Run(NamedTuple):
    """How a command went."""

    code: int
    stdout: str
    stderr: str
    notes: str
    """What it wrote to the file descriptor `$NOTES_FD`."""
    stopped: str | None
    """A sentence on the limit that it passed, if any."""
    folder: str | None
    """The work folder that it left, if that was to be kept and fits. Only a sandbox opens it."""
    seconds: float = 0.0
    """Its time, as the limit counts it."""

    @property
    def ok(self) -> bool:
        return self.code == 0 and not self.stopped

    @property
    def shown(self) -> str:
        """What a model is told of it."""
        ending = self.stopped or (f"Exit status {self.code}." if self.code else "")
        parts = [clipped(self.stdout.rstrip()), clipped(self.stderr.rstrip()), ending]
        return "\n".join(filter(None, parts)) or "(no output)"


@dataclass(frozen=True)
class Sandbox:
    """A kind of sandbox and its limits. Each run gets a new one, so there is nothing to close."""

    kind: str = "auto"
    seconds: float = 10.0
    memory_mb: int = 1024
    disk_mb: int = 64
    as_machine: bool = False
    """Whether the work folder is `/`, all but the system's programs. It needs bubblewrap."""

    def __post_init__(self) -> None:
        if self.as_machine and self.kind != "bubblewrap":
            raise ValueError("only bubblewrap can make / the work folder")

    def run(
        self,
        command: Sequence[str],
        *,
        stdin: str = "",
        files: Mapping[str, str] | None = None,
        folder: str | None = None,
        keep: bool = False,
    ) -> Run:
        """Run a command in a work folder that holds `folder`, from an earlier run, and `files`.

        It blocks. As many commands run at a time as there are cores, and the rest wait in turn.
        """
        job = {"command": command, "stdin": stdin, "files": dict(files or {})}
        with _making_pool:
            pool = _pool()
        return pool.apply(self._run, (job | {"folder": folder, "keep": keep},))

    def check(self) -> None:
        """Raise an `InputError` that says what to do, unless this sandbox works."""
        try:
            trial = self.run(["bash", "-c", "python3 -c pass && exit"])
        except SandboxError as error:
            raise InputError(f"{error}. {_ON_LINUX if self.as_machine else _ADVICE}") from error
        if not trial.ok:
            raise InputError(f"Python cannot start within the sandbox's limits: {trial.shown}")
        if self.kind == "none":
            log.warning("there is no sandbox: the model's code can read and change your files")

    def _run(self, job: dict[str, Any]) -> Run:
        launch = self._launch()
        job |= {
            "environment": _ENVIRONMENT | launch.environment,
            "seconds": self.seconds,
            "memory": self.memory_mb << 20,
            "disk": self.disk_mb << 20,
            "output": OUTPUT_MB << 20,
            "processes": launch.processes,
            "as_machine": self.as_machine,
        }
        report = _supervised(launch, job, _SLACK + 20 * self.seconds)
        limits = {
            "time": f"the time limit of {self.seconds:g} s",
            "memory": f"the memory limit of {self.memory_mb} MB",
            "output": f"the output limit of {OUTPUT_MB} MB",
            "disk": f"the disk limit of {self.disk_mb} MB",
        }
        stopped = report["limit"] and f"Stopped at {limits[report['limit']]}."
        stdout, stderr, notes = report["texts"]
        return Run(
            report["code"], stdout, stderr, notes, stopped, report["folder"], report["seconds"]
        )

    def _launch(self) -> backends.Launch:
        kind, _, image = self.kind.partition(":")
        if kind == "none":
            return backends.unconfined()
        wanted = list(_PROGRAMS) if kind == "auto" else [kind]
        found = next((name for name in wanted if shutil.which(_PROGRAMS[name])), None)
        if found is None:
            raise SandboxError(f"the model's code needs a sandbox: found no {' or '.join(wanted)}")
        if found == "bubblewrap":
            return backends.bubblewrap(self.disk_mb << 20, self.as_machine)
        return backends.container(found, image, self.memory_mb << 20, self.disk_mb << 20)


def clipped(text: str, length: int = SHOWN) -> str:
    """Return the text, or its start and end around a note of how much is left out."""
    if len(text) <= length:
        return text
    half = length // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def _supervised(launch: backends.Launch, job: dict[str, Any], patience: float) -> Any:
    with TemporaryDirectory(prefix="perstep-") as empty, _started(launch, empty) as process:
        try:
            report, errors = process.communicate(json.dumps(job).encode(), timeout=patience)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            if launch.remove:
                with suppress(subprocess.TimeoutExpired):
                    subprocess.run(launch.remove, capture_output=True, timeout=30)
            raise SandboxError(f"the sandbox gave no answer in {patience:g} s") from None
    if process.returncode == 0:
        with suppress(ValueError):
            return json.loads(report)
    cause = " ".join(errors.decode(errors="replace").split())[-400:].rstrip(".") or "no message"
    raise SandboxError(f"the sandbox broke, with status {process.returncode}: {cause}")


def _started(launch: backends.Launch, folder: str) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            [*launch.python, "-I", "-S", "-c", _SUPERVISOR],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=folder,  # the work folder, where there is no sandbox
            start_new_session=True,  # Ctrl-C must not pass for the command's own crash
        )
    except OSError as error:
        raise SandboxError(f"the sandbox did not start: {error}") from error


_making_pool = Lock()


@cache
def _pool() -> ThreadPool:
    """A pool, not a semaphore: an episode's thread may be abandoned at any line."""
    return thread_pool(cores())
