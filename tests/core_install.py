"""Run each argument as a command, as if only the core were installed, and print how each ends."""

import io
import json
import shlex
import sys
import tomllib
from contextlib import redirect_stderr, redirect_stdout
from importlib.machinery import PathFinder
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement


def modules_of(requirements):
    """Return the top-level modules of these packages, and of all that they require."""
    modules, seen, left = set(), set(), list(requirements)
    while left:
        wanted = Requirement(left.pop())
        if wanted.name not in seen and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            seen.add(wanted.name)
            package = distribution(wanted.name)
            paths = package.read_text("RECORD").splitlines()
            modules |= {path.partition("/")[0].partition(".")[0] for path in paths}
            left += package.requires or []
    return modules


def hide_all_but(modules):
    find = PathFinder.find_spec

    def find_spec(name, path=None, target=None):
        spec = find(name, path, target)
        where = spec and str(spec.origin or spec.submodule_search_locations)
        is_hidden = where and "site-packages" in where and name.partition(".")[0] not in modules
        return None if is_hidden else spec

    PathFinder.find_spec = find_spec


def outcome(line):
    from perstep.cli import main

    sys.argv = ["perstep", *shlex.split(line)]
    with redirect_stdout(said := io.StringIO()), redirect_stderr(said):
        try:
            main()
        except SystemExit as stop:
            return stop.code, " ".join(said.getvalue().split())


if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    hide_all_but(modules_of(project["dependencies"]) | {"perstep"})
    print(json.dumps([outcome(line) for line in sys.argv[1:]]))
