"""Weights, optimiser and progress in one safetensors file, which is replaced atomically.

No random state is kept, as there is none: every draw is seeded by the run's seed and its place.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from perstep.errors import InputError
from perstep.files import replacing
from perstep.learn.folder import Summary
from perstep.learn.learner import Learner


def save(path: Path, learner: Learner, summary: Summary) -> None:
    metadata = {"summary": summary.model_dump_json(), "version": str(learner.engine.version)}
    with replacing(path) as draft:
        save_file(learner.state(), draft, metadata)


def restore(path: Path, learner: Learner) -> Summary:
    with _metadata(path) as metadata:
        learner.restore(load_file(path), int(metadata["version"]))
        return Summary.model_validate_json(metadata["summary"])


def require_resumable(path: Path, updates: int, tasks: str | None) -> None:
    """Refuse to take a checkpoint backwards, or on to other tasks."""
    if not path.exists():
        return
    with _metadata(path) as metadata:
        saved = Summary.model_validate_json(metadata["summary"])
    if saved.updates > updates:
        raise InputError(f"cannot resume with updates = {updates}: already made {saved.updates}")
    if saved.tasks != tasks:
        raise InputError("cannot resume: the task file has changed, and with it what is held out")


@contextmanager
def _metadata(path: Path) -> Iterator[dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            yield file.metadata()
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is another model's: {error}") from error
