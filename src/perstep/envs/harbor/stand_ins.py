"""The sandbox's `apt-get`, `pip`, `uv` and `uvx`, and the commands of its Python packages.

An installer here installs nothing. It checks that this machine has each package, in any version.
This file is run in the sandbox under each of those names, so it imports only the standard library.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

INSTALLERS = ("apt", "apt-get", "pip", "pip3", "uv", "uvx")

_PYTHON_ITSELF = re.compile(r"python(-is-python3|3[\d.]*(-(pip|venv|dev|full|setuptools|wheel))?)")
_UPKEEP = ("", "autoclean", "autoremove", "cache", "clean", "config", "update", "upgrade")
_PACKAGING = ("pip", "setuptools", "uv", "wheel")
_WITH_VALUE = re.compile(
    r"-[cfiop]|--(constraint|(extra-)?index(-url)?|find-links|python|retries|trusted-host"
    r"|(default-)?timeout|(no|only)-binary)"
)


def main(name: str, words: list[str]) -> Any:
    if name not in INSTALLERS:
        sys.argv = [name, *words]
        return metadata.entry_points(group="console_scripts")[name].load()()
    try:
        return uvx(words) if name == "uvx" else installer(name, words)
    except (IndexError, OSError) as error:
        return f"{name}: {error if isinstance(error, OSError) else 'an argument is missing'}"


def installer(name: str, words: list[str]) -> str | None:
    given = operands(words)
    action = next(given, "")
    if (name, action) == ("uv", "pip"):
        name, action = "uv pip", next(given, "")
    if action == "install":
        failure = report(list(lacking_debian(given) if "apt" in name else lacking_python(given)))
        return None if "LACKING_LOG" in os.environ else failure  # a build goes on, to list them all
    if "pip" in name and action in ("list", "freeze"):
        sys.stdout.writelines(f"{one.name}=={one.version}\n" for one in metadata.distributions())
        return None
    return None if action in _UPKEEP else report([f"the command `{name} {action}`"])


def uvx(words: list[str]) -> str | None:
    """Run a package's command, as in `uvx --with pytest==8.4.1 pytest -q`."""
    wanted = []
    while words[0].startswith("-"):
        option, _, value = words.pop(0).partition("=")
        if option in ("-w", "--with", "--from"):
            wanted.append(value or words.pop(0))
        elif _WITH_VALUE.fullmatch(option) and not value:
            words.pop(0)
    command = re.split(r"[@=]", words[0])[0]
    if not shutil.which(command):
        wanted.append(command)
    if not (failure := report(list(lacking_python(wanted)))):
        os.execvp(command, [command, *words[1:]])
    return failure


def operands(words: list[str]) -> Iterator[str]:
    """Yield an installer's arguments less its options, and the packages in files that they name."""
    rest = iter(words)
    for word in rest:
        if word in ("-r", "--requirement"):
            lines = Path(next(rest, "")).read_text(encoding="utf-8").splitlines()
            for line in filter(None, (line.partition("#")[0].strip() for line in lines)):
                yield from operands(line.split() if line.startswith("-") else [line])
        elif _WITH_VALUE.fullmatch(word):
            next(rest, None)
        elif not word.startswith("-"):
            yield word


def lacking_python(requirements: Iterable[str]) -> Iterator[str]:
    for requirement in requirements:
        name = re.split(r"[\s<>=!~;@\[]", requirement)[0]
        if name not in _PACKAGING and not (name and any(metadata.distributions(name=name))):
            yield f"the Python package {name}" if name[:1].isalnum() else f"a build of `{name}`"


def lacking_debian(packages: Iterable[str]) -> Iterator[str]:
    installed = Path(__file__).with_name("debian.txt").read_text(encoding="utf-8").split()
    for name in (package.partition("=")[0] for package in packages):
        if _PYTHON_ITSELF.fullmatch(name):
            continue
        if name.startswith("python3-"):
            yield from lacking_python([name.removeprefix("python3-").replace("yaml", "pyyaml")])
        elif name not in installed and not shutil.which(name):
            yield f"the system package {name}"


def report(lacking: list[str]) -> str | None:
    """Return the message to fail with, if anything is lacking, and add it to the log, if any."""
    if log := os.environ.get("LACKING_LOG"):
        with Path(log).open("a", encoding="utf-8") as file:
            file.writelines(f"{name}\n" for name in lacking)
    return f"There is no network, and the sandbox lacks {', '.join(lacking)}." if lacking else None


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[0]).name, sys.argv[1:]))
