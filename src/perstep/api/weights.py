"""Fingerprints of the weights that a run rests on, so that it never resumes with others."""

import hashlib
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from perstep.core.errors import InputError
from perstep.core.steps import listed
from perstep.models.server import is_server

_NAMES_A_MODEL = re.compile(r"(.*[._])?model")
_MARKS = ("config.json", "model_index.json", "adapter_config.json")  # of a model's folder
_HUB_BLOB = re.compile(r"[0-9a-f]{64}")


def fingerprints(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return a fingerprint for each of the flat settings that names weights on this machine.

    Call it once the models are loaded: until then, the hub's may be absent or out of date.
    """
    names = {
        key: value
        for key, value in settings.items()
        if _NAMES_A_MODEL.fullmatch(key) and isinstance(value, str) and not is_server(value)
    }
    for number, judge in enumerate(listed(settings.get("judge") or ()), 1):
        if os.path.isdir(judge):  # noqa: PTH112 (never raises)
            names[f"judge {number}"] = judge
    found = {key: _weight_files(name) for key, name in names.items()}
    return {key: _fingerprint(files) for key, files in found.items() if files}


def require_same_weights(saved: Mapping[str, str], now: Mapping[str, str]) -> None:
    if changed := [key for key in saved if key in now and saved[key] != now[key]]:
        raise InputError(
            f"cannot resume: the weights of {changed[0]} have changed since the run began. "
            "Put them back, or start a new run with another --out"
        )


def _weight_files(name: str) -> list[Path]:
    """Return a model's files, and for an adapter those of the model under it too."""
    with suppress(ValueError, ModuleNotFoundError):  # if it is a model, loading it names the cause
        if place := name if os.path.isdir(name) else _in_hub_cache(name):  # noqa: PTH112
            from perstep.engine.loading import base_of, locate

            folder = Path(locate(place))
            files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("*/*.safetensors"))
            if not (base := base_of(str(folder))):
                return files
            return [*files, *under] if (under := _weight_files(base)) else []
    return []


def _in_hub_cache(name: str) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    cached = (try_to_load_from_cache(name, file) for file in _MARKS)
    return next((str(Path(file).parent) for file in cached if isinstance(file, str)), None)


def _fingerprint(files: list[Path]) -> str:
    real = [file.resolve() for file in files]
    with ThreadPoolExecutor() as pool:
        digests = pool.map(_digest, real, [file.stat().st_ctime_ns for file in real])
        return hashlib.sha256("".join(digests).encode()).hexdigest()[:16]


@lru_cache(maxsize=1024)
def _digest(file: Path, changed: int) -> str:
    """Return a file's SHA-256, by which the hub's cache has named its own already."""
    if file.parent.name == "blobs" and _HUB_BLOB.fullmatch(file.name):
        return file.name
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()
