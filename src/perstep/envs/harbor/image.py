"""A task's files in the sandbox: building them, and running scripts among them."""

import base64
import io
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Self

from perstep.envs.harbor import stand_ins
from perstep.envs.harbor.dockerfile import CONTEXT, Build, ignored_by, with_variables
from perstep.envs.harbor.task import Environment, UnplayableError, path_in, text_in, variables_of
from perstep.envs.sandbox import Run, Sandbox
from perstep.envs.sandbox.backends import search_path

STAND_INS = "/opt/stand-ins"
LACKING = f"{STAND_INS}/lacking.txt"
UNPACK = "base64 -d | tar -xi --no-same-owner -C /"  # any number of archives, from standard input

_OFFLINE = {"PIP_NO_INDEX": "1", "npm_config_offline": "true"}  # or they retry for a minute
_PLAIN_BASE = re.compile(
    r"(.*/library/)?(ubuntu|debian|python|buildpack-deps)([:@].*)?"
    r"|ghcr\.io/laude-institute/t-bench/(ubuntu|python)-.*"
)
_BEFORE = f"""\
{UNPACK} || exit
mkdir -p /tmp /var/tmp /var/log /home /root /mnt /srv /run /logs/{{agent,artifacts,verifier}}
echo root:x:0:0:root:/root:/bin/bash > /etc/passwd; echo root:x:0: > /etc/group
echo 127.0.0.1 localhost sandbox > /etc/hosts
export LACKING_LOG={LACKING}; trap 'cat {LACKING} >&$NOTES_FD 2>/dev/null' EXIT; exec 2>&1
"""


@dataclass(frozen=True)
class Image:
    """The files that a Dockerfile makes, and how commands run among them."""

    sandbox: Sandbox
    files: str
    variables: Mapping[str, str]
    workdir: str
    base: str

    @classmethod
    def build(cls, folder: Path, context: str, config: Environment, sandbox: Sandbox) -> Self:
        """Follow the Dockerfile in a part of a task's folder."""
        build = Build({"PATH": f"{STAND_INS}:{search_path()}", "HOME": "/root"} | _OFFLINE)
        if (folder / context / "Dockerfile").is_file() or not config.docker_image:
            build.read(text_in(folder, f"{context}/Dockerfile"))
        else:  # Harbor uploads the folder to the image's working directory
            build.read(f"FROM {config.docker_image}\nWORKDIR {config.workdir or '/'}\nCOPY . .")
        ignore = f"{context}/.dockerignore"
        is_ignored = ignored_by(text_in(folder, ignore) if (folder / ignore).is_file() else "")
        workdir = config.workdir or build.workdir
        after = f"chmod -R u+w {CONTEXT}; rm -r {CONTEXT}; mkdir -p {shlex.quote(workdir)}"
        sandbox = replace(sandbox, memory_mb=config.memory_mb or sandbox.memory_mb)
        run = replace(sandbox, seconds=config.build_timeout_sec).run(
            ["bash", "/.build"],
            files={".build": f"rm /.build\n{_BEFORE}mkdir -p {CONTEXT}\n{build.script}\n{after}"},
            stdin=stand_in_archive() + archive(folder, context, CONTEXT, sandbox, is_ignored),
            keep=True,
        )
        require_nothing_lacking(run.notes)
        if run.stopped or run.folder is None:
            raise UnplayableError(f"its build did not finish. {run.stopped}")
        if run.code:
            output, _, instruction = run.stdout.rpartition("\n")
            raise UnplayableError(f"`{instruction}` failed: {last_line(output)}")
        variables = build.variables | variables_of(config.env)
        return cls(sandbox, run.folder, variables, workdir, build.base or "")

    @property
    def has_plain_base(self) -> bool:
        """Whether the base image is known to hold nothing but a system and perhaps Python."""
        return bool(_PLAIN_BASE.fullmatch(self.base))

    def start(self, script: str, variables: Mapping[str, str]) -> str:
        """Return the bash that runs a script of the task's, as Harbor does."""
        words = with_variables({**self.variables, **variables}, "/bin/bash", "-c", script)
        return f"chmod +x {script}; cd {shlex.quote(self.workdir)}; {shlex.join(words)} 2>&1"

    def run(self, script: str, archives: str, seconds: float, keep: bool = False) -> Run:
        """Run bash of our own, which finds no program among these files."""
        sandbox = replace(self.sandbox, seconds=seconds)
        return sandbox.run(["bash", "-c", script], stdin=archives, folder=self.files, keep=keep)

    def export(self, paths: Sequence[str], excluded: Sequence[str] = ()) -> str:
        """Return an archive of those of these absolute paths that exist."""
        options = ["-chf-", "--ignore-failed-read", *(f"--exclude={one}" for one in excluded)]
        run = self.run(f"{shlex.join(['tar', *options, '--', *paths])} | base64", "", 60)
        if run.stopped:
            raise UnplayableError(f"its verifier's files could not be copied. {run.stopped}")
        return run.stdout


def archive(
    folder: Path,
    part: str,
    target: str,
    sandbox: Sandbox,
    is_ignored: Callable[[str], bool] = lambda _: False,
) -> str:
    """Return a part of a task's folder, to unpack at `target`. Links are never followed."""
    source = path_in(folder, part)
    room = sandbox.disk_mb << 20
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for path in sorted(source.rglob("*")):
            name = path.relative_to(source).as_posix()
            if is_ignored(name):
                continue
            if (room := room - path.lstat().st_size) < 0:
                raise UnplayableError(f"{part}/ is larger than env.disk_mb, {sandbox.disk_mb} MB")
            tar.add(path, f"{target}/{name}", recursive=False)
    return base64.b64encode(packed.getvalue()).decode()


@cache
def stand_in_archive() -> str:
    """Return the folder of commands that comes first in a task's PATH."""
    source = Path(stand_ins.__file__).read_bytes()
    files = {"stand_ins.py": b"#!/opt/python/bin/python3\n" + source, "debian.txt": _debian()}
    sites = [sysconfig.get_path("purelib", vars={"base": b}) for b in (sys.prefix, sys.base_prefix)]
    packages = metadata.distributions(path=sites)
    scripts = (package.entry_points.select(group="console_scripts") for package in packages)
    commands = {name for some in scripts for name in some.names}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        for name in [*files, *sorted({*commands, *stand_ins.INSTALLERS})]:
            member = tarfile.TarInfo(f"{STAND_INS[1:]}/{name}")
            member.mode, member.size = 0o755, len(files.get(name, b""))
            if name not in files:
                member.type, member.linkname = tarfile.SYMTYPE, "stand_ins.py"
            tar.addfile(member, io.BytesIO(files.get(name, b"")))
    return base64.b64encode(packed.getvalue()).decode()


def _debian() -> bytes:
    """Return the names of this machine's Debian packages, and of those that they provide."""
    if not shutil.which("dpkg-query"):
        return b""
    command = ["dpkg-query", "-W", "-f", "${db:Status-Status} ${Package} ${Provides}\n"]
    lines = subprocess.run(command, capture_output=True, check=False).stdout.splitlines()
    return b"\n".join(one.replace(b",", b"") for one in lines if one.startswith(b"installed "))


def require_nothing_lacking(log: str) -> None:
    if lacking := list(dict.fromkeys(log.splitlines())):
        raise UnplayableError(f"this machine lacks {', '.join(lacking)}")


def last_line(output: str) -> str:
    """Return the last line, or pytest's last on a test that failed."""
    lines = output.strip().splitlines() or ["no output"]
    failures = [line for line in lines if line.startswith(("FAILED ", "ERROR "))]
    return (failures or lines)[-1][:200]
