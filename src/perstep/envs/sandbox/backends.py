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


def bubblewrap(disk: int, as_machine: bool = False) -> Launch:
    """Show the system's programs and this Python with its packages, and nothing else.

    The limit on processes does not bind root. So for root an outer sandbox lays out the same
    view, which may lie in root's home, and starts the real one as the user `nobody`.

    Args:
        disk: The size of each writable folder, in bytes.
        as_machine: Whether the work folder is `/` itself, and its user is called root.
    """
    python = os.path.realpath(sys.executable)
    view = _read_only(*_system_folders())
    packages = sysconfig.get_path("purelib")
    as_user_site = sysconfig.get_path("purelib", "posix_user", {"userbase": _OWN})
    bwrap = shutil.which("bwrap") or "bwrap"

    command = [bwrap, "--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    command += ["--die-with-parent", "--new-session", "--as-pid-1", "--clearenv"]
    if as_machine:
        command += ["--uid", "0", "--gid", "0", "--size", str(disk), "--tmpfs", "/"]
    command += ["--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev"]
    # A machine's files must not decide what later commands' programs are, or what they load.
    sealed = [_OWN, "/etc/ld.so.preload"] if as_machine else []
    for folder in ["/dev/shm", *(sealed or [WORK, "/tmp"])]:
        command += ["--size", str(disk), "--tmpfs", folder]
    command += [*view, "--ro-bind-try", packages, as_user_site]
    for name in ("python", "python3"):
        command += ["--symlink", python, f"{_OWN}/bin/{name}"]
    for folder in ["/dev", *(sealed or ["/"])]:
        command += ["--remount-ro", folder]
    command += ["--chdir", "/" if as_machine else WORK, python]
    if _is_root():
        command = [bwrap, *_as_nobody(), *view, *_read_only(packages, bwrap), *_SETPRIV, *command]
    environment = {"PATH": search_path(), "PYTHONUSERBASE": _OWN}
    return Launch(command, environment, 4 * PROCESSES if as_machine else PROCESSES)


def search_path() -> str:
    """Return the PATH in bubblewrap, all of whose folders are read-only."""
    return ":".join([f"{_OWN}/bin", *filter(os.path.isdir, _PATH.split(":"))])


def shows(path: Path) -> bool:
    """Say whether a command in bubblewrap can see this path of the machine's."""
    folders = [*_system_folders(), sysconfig.get_path("purelib")]
    return any(path.resolve().is_relative_to(Path(folder).resolve()) for folder in folders)


def _system_folders() -> list[str]:
    prefixes = ("/", "/usr", "/usr/local", os.path.realpath(sys.base_prefix))
    return [*(str(Path(prefix, part)) for prefix in prefixes for part in _PROGRAMS), *_SYSTEM]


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
