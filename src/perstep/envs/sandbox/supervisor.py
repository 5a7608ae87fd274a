"""The first process of a sandbox: it runs one command within limits, and reports how it went.

It reads a job as JSON and writes a report as JSON. It is sent as source text, so it imports only
the standard library, and other modules only where they are needed, since every run pays for them.
As process 1 it cannot be killed from inside, and it closes its memory to the command.
"""

import binascii
import ctypes
import io
import json
import os
import resource
import signal
import stat
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

PAGE = os.sysconf("SC_PAGE_SIZE")
CONTAINED = os.getpid() == 1  # then every process in sight is the command's
_PR_SET_DUMPABLE = 4


class Usage(NamedTuple):
    cpu: float
    memory: int
    runnable: bool


def main() -> None:
    if CONTAINED:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only signals that it handles
        if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
            raise OSError("cannot close the supervisor's memory")
    job = json.load(sys.stdin)
    if job["as_machine"]:
        import tarfile  # noqa: F401  # the command may move the folder that it is loaded from
    if job["folder"]:
        unpack(job["folder"], job["as_machine"])
    for name, text in job["files"].items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode(errors="backslashreplace"))
    json.dump(run(job), sys.stdout)


def run(job: dict[str, Any]) -> dict[str, Any]:
    given, *outputs = (nameless() for _ in range(4))
    given.write(job["stdin"].encode(errors="backslashreplace"))
    given.seek(0)
    notes = outputs[2].fileno()
    process = subprocess.Popen(
        job["command"],
        stdin=given,
        stdout=outputs[0],
        stderr=outputs[1],
        pass_fds=[notes],
        env=job["environment"] | {"HOME": str(Path.cwd()), "NOTES_FD": str(notes)},
        start_new_session=True,
        preexec_fn=lambda: restrict(job),
    )
    limit, seconds = watch(process, outputs, job)
    code = end(process)
    folder = pack(job["disk"]) if job["keep"] else None
    if written(outputs) > job["output"]:
        limit = "output"
    if job["keep"] and folder is None:
        limit = "disk"
    texts = [os.pread(file.fileno(), job["output"], 0).decode(errors="replace") for file in outputs]
    return {"code": code, "limit": limit, "texts": texts, "folder": folder, "seconds": seconds}


def nameless() -> IO[bytes]:
    """Return a file that no path leads to and, on Linux, that a full disk does not stop."""
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create("perstep"), "w+b")
    return tempfile.TemporaryFile()


def restrict(job: dict[str, Any]) -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: 256}
    limits[resource.RLIMIT_FSIZE] = max(job["disk"], job["output"] + 1)
    if sys.platform == "linux" and not job["as_machine"]:  # Java and Go reserve more than they use
        limits[resource.RLIMIT_AS] = job["memory"]
    if job["processes"]:
        limits[resource.RLIMIT_NPROC] = job["processes"]
    for kind, value in limits.items():
        _, most = resource.getrlimit(kind)
        value = value if most == resource.RLIM_INFINITY else min(value, most)
        resource.setrlimit(kind, (value, value))


def watch(
    process: subprocess.Popen[bytes], outputs: Sequence[IO[bytes]], job: dict[str, Any]
) -> tuple[str | None, float]:
    """Wait for the command to end or pass a limit. Return that limit, if any, and its time.

    Its time is the CPU time of all its processes, plus the time in which all of them slept.
    Waiting for a core costs it nothing, so a busy machine makes no answer wrong.
    """
    running = asleep = 0.0
    pause, before = 0.002, time.monotonic()
    limit = None
    while limit is None:
        time.sleep(pause)
        if process.poll() is not None:
            break
        now, used = time.monotonic(), usage() if CONTAINED else Usage(0, 0, False)
        if not used.runnable:
            asleep += min(now - before, 2 * pause)  # any more is our own wait for a core
        running = max(running, used.cpu)
        before, pause = now, min(1.2 * pause, 0.02)
        if running + asleep > job["seconds"]:
            limit = "time"
        elif used.memory > job["memory"]:
            limit = "memory"
        elif written(outputs) > job["output"]:
            limit = "output"
        elif CONTAINED and max(map(entries, (".", "/tmp", "/dev/shm"))) > job["disk"] // PAGE:
            limit = "disk"
    return limit, running + asleep


def usage() -> Usage:
    """Add up every process but this one. The time of those that were reaped is their parent's."""
    ticks = pages = 0
    runnable = False
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):  # it ended just now
            fields = _status(process)
            if process.name != "1":
                ticks += sum(map(int, fields[11:15]))
                pages += int(fields[21])
                runnable |= any(_status(task)[0] in b"RD" for task in (process / "task").iterdir())
    return Usage(ticks / os.sysconf("SC_CLK_TCK"), pages * PAGE, runnable)


def _status(task: Path) -> list[bytes]:
    return (task / "stat").read_bytes().rpartition(b")")[2].split()


def written(outputs: Sequence[IO[bytes]]) -> int:
    return sum(os.fstat(file.fileno()).st_size for file in outputs)


def entries(folder: str) -> int:
    """Count a file system's files: empty ones take memory too, which its size does not limit."""
    with suppress(OSError):
        counts = os.statvfs(folder)
        return counts.f_files - counts.f_ffree
    return 0


def end(process: subprocess.Popen[bytes]) -> int:
    """Kill whatever the command left running, and return its status."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(-1 if CONTAINED else -process.pid, signal.SIGKILL)
    code = process.wait()
    with suppress(ChildProcessError):
        while True:
            os.wait()
    return code


def unpack(folder: str, as_machine: bool) -> None:
    """Restore the work folder. The folders that hold a machine's programs stay as they are."""
    import tarfile

    with tarfile.open(fileobj=io.BytesIO(binascii.a2b_base64(folder))) as archive:
        archive.extraction_filter = lambda member, _: member  # `pack` made it
        archive.errorlevel = 0 if as_machine else 1
        archive.extractall(members=[one for one in archive if not os.path.lexists(one.name)])


def pack(room: int) -> str | None:
    """Return the work folder as an archive, or None if it is too large or too deep."""
    import tarfile

    modes: dict[int, int] = {}
    device = Path().stat().st_dev

    def admit(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        nonlocal room
        path = Path(member.name)
        if CONTAINED and path.lstat().st_dev != device:
            return None  # a mount
        room -= PAGE * max(1, -(-member.size // PAGE))  # sparse files count in full
        if room < 0 or member.name.count("/") > 100:
            raise OSError("no room")
        member.mode = modes.setdefault(path.lstat().st_ino, member.mode)
        if member.isdir() or member.isfile():
            path.chmod(stat.S_IRWXU)  # so that it can be read
        return member

    packed = io.BytesIO()
    try:
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=admit)
    except OSError:
        return None
    return binascii.b2a_base64(packed.getvalue()).decode()


if __name__ == "__main__":
    main()
