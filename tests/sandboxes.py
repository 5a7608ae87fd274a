"""What the tests of the sandboxed environments share."""

import json
import shutil

import pytest

from perstep.core.protocols import Action
from perstep.core.settings import RunSettings
from perstep.rollout.groups import Rollouts
from perstep.rollout.tasks import Task

from acting import Script

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")


def started(env, task):
    env.reset(seed=0, options={"task": task})
    return env


def called(*calls):
    """An action with these calls, each a tool's name and its arguments."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    return Action("", [{"id": f"c{i}", "function": f} for i, f in enumerate(functions)])


def played(make_env, task, *replies, samples=1, **settings):
    rollouts = Rollouts(Script(*replies), make_env, "test", RunSettings(**settings))
    return rollouts.collect([Task("t", 0, task)], samples, "test")


def program(folder, name, body):
    """Write an executable shell script, to stand in for a program."""
    path = folder / name
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
