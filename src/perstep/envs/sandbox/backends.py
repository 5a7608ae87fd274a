"""The command lines that start Python in a sandbox. None lets it write to this machine's disks."""

import os
import shutil
import sys
import sysconfig
import uuid
from pathlib import Path
from typing import NamedTuple

WORK = "/work"
IMAGE = "docker.io/library/python:3.12-slim"
PROCESSES = 64

_NOBODY = "65534"
_SETPRIV = ("setpriv", "--reuid", _NOBODY, "--regid", _NOBODY, "--clear-groups")
_OWN = "/opt/python"
_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PROGRAMS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec")
_SYSTEM = ("/usr/share", "/usr/include", "/etc/alternatives", "/etc/ld.so.cache")


class Launch(NamedTuple):
    """How to start Python, what the commands under it get, and how to clear up after a hang."""

    python: list[str]
    environment: dict[str, str]
    processes: int | None = None
    remove: list[str] | None = None


def bubblewrap(disk: int) -> Launch:
    """Show the system's programs and this Python with its packages, and nothing else.

    The limit on processes does not bind root. So for root an outer sandbox lays out the same
    view, which may lie in root's home, and starts the real one as the user `nobody`.
    """
    python = os.path.realpath(sys.executable)
    prefixes = ("/", "/usr", "/usr/local", os.path.realpath(sys.base_prefix))
    programs = [str(Path(prefix, part)) for prefix in prefixes for part in _PROGRAMS]
    view = _read_only(*programs, *_SYSTEM)
    packages = sysconfig.get_path("purelib")
    as_user_site = sysconfig.get_path("purelib", "posix_user", {"userbase": _OWN})
    bwrap = shutil.which("bwrap") or "bwrap"

    command = [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    command += ["--die-with-parent", "--new-session", "--as-pid-1", "--clearenv"]
    command += ["--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    for folder in (WORK, "/tmp", "/dev/shm"):
        command += ["--size", str(disk), "--tmpfs", folder]
    command += [*view, "--ro-bind-try", packages, as_user_site]
    for name in ("python", "python3"):
        command += ["--symlink", python, f"{_OWN}/bin/{name}"]
    command += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", WORK, python]
    if _is_root():
        command = [bwrap, *_as_nobody(), *view, *_read_only(packages, bwrap), *_SETPRIV, *command]
    return Launch(command, {"PATH": f"{_OWN}/bin:{_PATH}", "PYTHONUSERBASE": _OWN}, PROCESSES)


def _as_nobody() -> list[str]:
    rights = ["--cap-drop", "ALL", "--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
    mounts = ["--bind", "/proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--chdir", "/"]
    return ["--die-with-parent", "--setenv", "PATH", _PATH, *rights, *mounts]


def _read_only(*paths: str) -> list[str]:
    found = [path for path in dict.fromkeys(paths) if Path(path).exists()]
    parents = {str(parent) for path in found for parent in Path(path).parents[:-1]}
    folders = [word for parent in sorted(parents) for word in ("--dir", parent)]
    return folders + [word for path in found for word in ("--ro-bind", path, path)]


def _is_root() -> bool:
    """Say whether this is the machine's root, and not a user who is called so in a container."""
    mapping = Path("/proc/self/uid_map")
    return os.getuid() == 0 and mapping.exists() and mapping.read_text().split()[:2] == ["0", "0"]


def container(engine: str, image: str, memory: int, disk: int) -> Launch:
    """Use the image's Python, in Docker or Podman. No folder is shared, and nothing is pulled."""
    name = f"perstep-{uuid.uuid4().hex}"
    total = str(2 * memory + 6 * disk)  # the supervisor should be the one to stop a hog
    command = [engine, "run", "--rm", "--interactive", "--name", name, "--pull=never"]
    command += ["--network=none", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
    command += ["--read-only", f"--user={_NOBODY}:{_NOBODY}", "--log-driver=none"]
    command += [f"--pids-limit={PROCESSES}", f"--memory={total}", f"--memory-swap={total}"]
    command += ["--init=false", f"--shm-size={disk}", f"--workdir={WORK}"]
    for folder in (WORK, "/tmp"):
        command += ["--tmpfs", f"{folder}:rw,exec,mode=1777,size={disk}"]
    command += ["--entrypoint=python3", image or IMAGE]
    return Launch(command, {"PATH": _PATH}, remove=[engine, "rm", "--force", name])


def unconfined() -> Launch:
    """Use this Python, with all the user's rights."""
    return Launch([sys.executable], {"PATH": f"{Path(sys.executable).parent}:{_PATH}"})
