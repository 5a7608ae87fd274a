"""An agent that is a command, which is started once for each episode."""

import asyncio
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from perstep.core.errors import InputError
from perstep.envs.base import lacking
from perstep.rollout.environment import EnvError
from perstep.serve.agents.variables import pointing_at
from perstep.serve.interpreter import activated

MOST_OUTPUT = 2**20  # bytes that are read, from the end

_COLUMN = re.compile(r"(?<![$\w])\{([A-Za-z_]\w*)\}")
_OPTION = re.compile(r"(--?[\w-]+=)?")
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")
_OF_A_SHELL = re.compile(r"\s(\||&&|\d?>|<)")
_WATCHDOG = ["/bin/sh", "-c", "read _; kill -KILL 0"]


def anchored(command: str) -> str:
    """Return a command whose scripts are found from any working folder."""
    if found := _OF_A_SHELL.search(_QUOTED.sub("quoted", command)):
        raise InputError(f"the agent's command gets no shell, so put `{found[1]}` in a script")

    def full(word: str) -> str:
        path = os.path.expanduser(word)  # noqa: PTH111 (unlike pathlib, these never raise)
        is_script = ("/" in word or "." in word) and os.path.isfile(path)  # noqa: PTH113
        return str(Path(path).absolute()) if is_script else word

    return shlex.join(map(full, shlex.split(command)))


class Command:
    """It gets a column in place of an argument `{column}`, or else the task as JSON on its input.

    It never gets both, since many programs add their input to the prompt, answer and all.
    """

    def __init__(self, command: str, python: str | Path | None) -> None:
        self._words, self._python = shlex.split(command), python

    def check(self, task: Any) -> None:
        path = activated(self._python, os.environ).get("PATH")
        program, *_ = self._arguments(task) or [""]
        if not shutil.which(program, path=path):
            raise InputError(
                f"the agent {program!r} is no program that can be run. Give a command such as "
                "'python agent.py {question}', or a function as file.py:name."
            )

    async def run(self, task: Any, base_url: str) -> str:
        """Return what it printed."""
        arguments = self._arguments(task)
        with (
            TemporaryFile() as given,
            TemporaryFile() as output,
            TemporaryFile() as errors,
            _process_group() as group,
        ):
            if arguments == self._words:
                given.write(json.dumps(task).encode() + b"\n")
                given.seek(0)
            process = await asyncio.create_subprocess_exec(
                *arguments,
                stdin=given,
                stdout=output,
                stderr=errors,
                env=activated(self._python, pointing_at(base_url)),
                process_group=group,
            )
            if status := await process.wait():
                last = (_end_of(errors) or _end_of(output)).rpartition("\n")[2][-300:]
                raise EnvError(f"the agent ended with status {status}: {last}".rstrip(": "))
            return _end_of(output)

    def _arguments(self, task: Any) -> list[str]:
        columns = task if isinstance(task, dict) else {"prompt": task}
        return [_filled(word, columns) for word in self._words]


@contextmanager
def _process_group() -> Iterator[int]:
    """Yield a group that ends with this block. If we die first, its leader sees its input close."""
    with subprocess.Popen(_WATCHDOG, stdin=subprocess.PIPE, process_group=0) as leader:
        try:
            yield leader.pid
        finally:
            with suppress(ProcessLookupError, PermissionError):  # if all have ended
                os.killpg(leader.pid, signal.SIGKILL)


def _filled(word: str, columns: dict[str, Any]) -> str:
    """A column is a whole argument, so that no shell or other program reads it as code."""
    if not (found := _COLUMN.search(word)):
        return word
    before, name, after = word[: found.start()], found[1], word[found.end() :]
    if after or not _OPTION.fullmatch(before):
        if name not in columns:
            return word
        raise InputError(f"in the agent's command, {found[0]} must be an argument of its own")
    if name not in columns:
        raise InputError(lacking(name, columns))
    text = columns[name] if isinstance(columns[name], str) else json.dumps(columns[name])
    if not before and re.match(r"--?[A-Za-z]", text):
        return f" {text}"  # or it would be taken for an option
    return before + text


def _end_of(file: IO[bytes]) -> str:
    file.seek(max(0, file.seek(0, os.SEEK_END) - MOST_OUTPUT))
    return file.read().decode(errors="replace").strip()
