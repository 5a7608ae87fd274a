"""Weights, optimiser and progress in one safetensors file, which is replaced atomically.

No random state is kept, as there is none: every draw is seeded by the run's seed and its place.
The keys of any model but the policy begin with its name and a colon.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from perstep.core.data import POLICY
from perstep.core.errors import InputError, log
from perstep.core.files import replacing
from perstep.engine.loading import writing
from perstep.trainer.learner import Learner
from perstep.trainer.run_folder import Summary


def save(path: Path, learners: Mapping[str, Learner], summary: Summary) -> None:
    metadata, tensors = {"summary": summary.model_dump_json()}, dict[str, Tensor]()
    for name, learner in learners.items():
        metadata[f"{_prefix(name)}version"] = str(learner.engine.version)
        tensors |= {_prefix(name) + key: tensor for key, tensor in learner.state().items()}
    with writing(), replacing(path) as draft:
        save_file(tensors, draft, metadata)


def restore(path: Path, learners: Mapping[str, Learner]) -> Summary:
    with _metadata(path) as metadata:
        tensors = load_file(path)
        for name, learner in learners.items():
            if (prefix := _prefix(name)) and f"{prefix}version" not in metadata:
                log.warning(f"The checkpoint has no {name} model, so that starts untrained.")
                continue
            own = {k.rpartition(":")[2]: v for k, v in tensors.items() if _owner(k) == name}
            learner.restore(own, int(metadata[f"{prefix}version"]))
        return Summary.model_validate_json(metadata["summary"])


def summary_in(path: Path) -> Summary | None:
    """Return how far a run had got at its checkpoint, if it has one."""
    if not path.exists():
        return None
    with _metadata(path) as metadata:
        return Summary.model_validate_json(metadata["summary"])


def require_resumable(path: Path, updates: int, tasks: str | None) -> None:
    """Refuse to take a checkpoint backwards, or on to other tasks."""
    if not (saved := summary_in(path)):
        return
    if saved.updates > updates:
        raise InputError(f"cannot resume with updates = {updates}: already made {saved.updates}")
    if saved.tasks != tasks:
        raise InputError(
            "cannot resume: the log or the task file has changed, and with it what is held out. "
            "A run that counted the copies in a folder of logs needs --set keep_copies=true"
        )


def _prefix(name: str) -> str:
    return "" if name == POLICY else f"{name}:"


def _owner(key: str) -> str:
    return key.rpartition(":")[0] or POLICY


@contextmanager
def _metadata(path: Path) -> Iterator[dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            yield file.metadata()
    except (SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{path} is damaged, or is another model's: {error}") from error
