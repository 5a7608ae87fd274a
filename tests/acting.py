"""Scripted policies and helper models, and playing them as `perstep run` would."""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import perstep
from perstep.config.flat import gather
from perstep.config.resolve import resolve
from perstep.core.settings import RunSettings
from perstep.models.base import Model
from perstep.models.tools import parse
from perstep.rollout.groups import Rollouts
from perstep.rollout.tasks import Tasks


def call(name, /, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Script:
    """A policy that says these in turn, and then the last again. It keeps what it was shown."""

    def __init__(self, *lines):
        self.lines, self.shown = lines, []

    @contextmanager
    def conversation(self, seed, past=()):
        async def act(messages, tools, choices):
            self.shown.append(json.dumps([messages, tools]))
            turn = sum(message["role"] == "assistant" for message in messages)
            line = self.lines[min(turn, len(self.lines) - 1)]
            return perstep.Step(action=parse(line(seed) if callable(line) else line, f"c{turn}"))

        yield act


class Helper(Model):
    """A model whose replies come from a function of the prompt's text and the options."""

    def __init__(self, answer):
        self.answer, self.prompts = answer, []

    async def generate(self, request):
        self.prompts.append(text := perstep.core.episode.text_of(request.messages))
        options = request._asdict() | self._settings.model_dump()
        return perstep.Step(action={"role": "assistant", "content": self.answer(text, options)})


def prepared(env, rows, policy, **settings):
    """Check the settings and the rows, and return the rollouts and their tasks."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tasks.json")).write_text(json.dumps(rows))
        given = {"env": env | ({"data": file} if rows else {})} | settings
        config = resolve(RunSettings, gather(None, given))
        read, _ = config.rows()
    tasks = Tasks(0, held_out=read).held_out(len(read) or 1)
    return Rollouts(policy, config.make_env, "test", config.settings), tasks


def played(env, rows, policy, samples=1, **settings):
    rollouts, tasks = prepared(env, rows, policy, **settings)
    return rollouts.collect(tasks, samples, "test")


def one(env, row, *lines, **settings):
    [episode] = played(env, [row] if row else [], Script(*lines), **settings)
    return episode


def seen(episode):
    """The text of each step's observation."""
    return [perstep.core.episode.text_of(step.observation) for step in episode.steps]
