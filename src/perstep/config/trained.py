"""The settings that a trained model brings with it."""

import os
from collections.abc import Container
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from perstep.config.flat import gather
from perstep.core.console import stderr
from perstep.core.settings import GUIDANCE, PolicySettings, Settings
from perstep.trainer.run_folder import RunFolder

# What a run folder brings with it as a model. Its templates are saved with its tokenizer.
_OF_THE_MODEL = ("thinking", "chat_template_kwargs", "renderer", "image_tiles", "instructions")
_OF_PLAY = (*PolicySettings.model_fields, "history", "max_steps", "guidance")


def trained_with(model: object) -> dict[str, Any]:
    """Return the settings of the run that made a model, given its folder or one within."""
    if not isinstance(model, str | Path) or not os.path.isdir(model):  # noqa: PTH112 (never raises)
        return {}
    path = Path(model).resolve()
    for run in map(RunFolder, (path, path.parent, path.parent.parent)):
        if path in (run.path, run.adapter, run.model, run.best) and run.metrics.is_file():
            learned = {"guidance": run.path / GUIDANCE} if (run.path / GUIDANCE).is_file() else {}
            return gather(run.config if run.config.is_file() else None, learned)
    return {}


def as_trained(
    model: object,
    kind: type[Settings],
    given: Container[str],
    env: str | None = None,
    env_defaults: Container[str] = (),
) -> dict[str, Any]:
    """Return the settings under which a trained model plays as it did in training, and say so.

    Another environment than the one that it was trained in keeps its own defaults.
    """
    saved = trained_with(model)
    names = {*_OF_THE_MODEL, *(_OF_PLAY if "env" in saved else ())}
    if saved.get("env") != env:
        names = {name for name in names if name not in env_defaults}
    taken = {
        name: saved[name]
        for name, field in kind.model_fields.items()
        if name in names and name in saved and name not in given
        if saved[name] != to_jsonable_python(field.default) or name in env_defaults
    }
    if taken:
        told = ", ".join(f"{name} = {value!r:.200}" for name, value in taken.items())
        stderr.print(f"Playing as the model was trained: {told}")
    return taken
