"""Models in and out, as stock `transformers` and PEFT keep them."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from threading import RLock
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from peft import PeftConfig, PeftModel
from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer
from transformers.utils.hub import cached_file

from perstep.core.errors import InputError, explain, needs_extras, warn_once
from perstep.core.settings import READOUT, Readout
from perstep.engine import lora, vision, wrappers
from perstep.engine.head import ValueHead

_HEAD = "head.safetensors"
_ADAPTER, _PIPELINE = "adapter_config.json", "model_index.json"
_OF_AN_ADAPTER = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model"]
_loading = RLock()


@contextmanager
def in_turn() -> Iterator[None]:
    """Load one model at a time, quietly.

    `transformers` patches its classes meanwhile. Two threads can leave a patch in place for good.
    """
    transformers.logging.disable_progress_bar()
    with _loading:
        yield


@contextmanager
def explaining(opening: str) -> Iterator[None]:
    """Turn a library's failure to load into one line: `opening`, and then its cause."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, HfHubHTTPError, SafetensorError) as error:
        raise InputError(opening + str(error).strip().partition("\n")[0]) from error


@in_turn()
def load(name: str, dtype: torch.dtype, **options: Any) -> tuple[Any, Any]:
    """Return the frozen model and the tokenizer of a hub name, a folder or a run folder."""
    source = locate(name)
    with _explaining_load(name, source):
        if base := base_of(source):
            model, tokenizer = load(base, dtype, **options)
            if (Path(source) / "tokenizer_config.json").is_file():
                tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            model = lora.opened(model, source)
        else:
            tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            config = AutoConfig.from_pretrained(source, trust_remote_code=False)
            model = wrappers.auto_class(config).from_pretrained(
                source, dtype=dtype, use_safetensors=True, trust_remote_code=False, **options
            )
    return model.requires_grad_(False), tokenizer


@in_turn()
def skeleton(name: str) -> Any | None:
    """Return a model's layers with no weights, which is quick. An adapter gives None."""
    source = locate(name)
    with _explaining_load(name, source):
        if base_of(source):
            return None
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        with torch.device("meta"):
            return wrappers.auto_class(config).from_config(config, trust_remote_code=False)


def _explaining_load(name: str, source: str) -> AbstractContextManager[None]:
    missing = "" if Path(source).exists() else "it is no folder here, and the hub says: "
    return explaining(f"cannot load the model {name!r}: {missing}")


def quantised(dtype: torch.dtype, device: torch.device, lora_rank: int | None) -> dict[str, Any]:
    """Return the options that keep the linear layers in four bits. Dettmers et al. 2023, QLoRA."""
    if lora_rank == 0:
        raise InputError("a quantised model learns only through LoRA: set lora_rank above 0")
    with needs_extras():
        import bitsandbytes  # noqa: F401
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": {"": device}}


@contextmanager
def writing() -> Iterator[None]:
    """Have safetensors report a full disk as all else does."""
    try:
        yield
    except SafetensorError as error:
        raise OSError(f"weights could not be written: {error}") from error


@writing()
def save(
    model: Any, tokenizer: Any, folder: Path, tensors: dict[str, torch.Tensor] | None = None
) -> None:
    """Write the adapter, or the whole model if it has none, and the tokenizer.

    `tensors` stands in for the model's `state_dict`.
    """
    options = {"save_embedding_layers": False} if isinstance(model, PeftModel) else {}
    if options:
        model.create_or_update_model_card = lambda _: None  # PEFT's card is empty, and slow to make
    model.save_pretrained(folder, state_dict=tensors, **options)
    if not options and vision.sees(model.config):
        vision.processor_of(model).save_pretrained(folder)
    elif not options and wrappers.is_wrapper(model.config):
        wrappers.copy_processor(model, folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


@writing()
def save_readout(readout: Readout, head: ValueHead, folder: Path) -> None:
    """Write, beside a reward model, its head and how it is read."""
    save_file(head.state_dict(), folder / _HEAD)
    (folder / READOUT).write_text(readout.model_dump_json(indent=2) + "\n", "utf-8")


def load_readout(name: str, width: int) -> tuple[Readout, ValueHead] | None:
    """Return what `save_readout` wrote beside a model, or None if it is no reward model."""
    folder = Path(locate(name))
    if not (folder / READOUT).is_file():
        return None
    try:
        readout = Readout.model_validate_json((folder / READOUT).read_bytes())
        head = ValueHead(width, readout.heads)
        head.load_state_dict(load_file(folder / _HEAD))
    except ValidationError as error:
        raise InputError(f"{folder / READOUT}: {explain(error)}") from error
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{folder / _HEAD} is damaged, or is another model's: {error}") from error
    return readout, head


def locate(name: str) -> str:
    """Return the hub name of a whole model as it is, or else the folder that holds the weights."""
    if "://" in name:
        raise InputError(f"the model {name!r} is a server; give a hub name or a folder")
    path = Path(name)
    if not path.is_dir():
        if path.is_absolute() or name.startswith(".") or path.exists():
            raise InputError(f"cannot load the model {name!r}: no such folder")
        beside = map(str, path.parent.iterdir()) if "/" in name and path.parent.is_dir() else ()
        if near := get_close_matches(name, list(beside), n=1, cutoff=0.8):
            warn_once(f"{name} is no folder, so the hub is asked. Did you mean {near[0]}?")
        return _hub_adapter(name) or name
    for folder in (path, path / "adapter", path / "model", path / "reward"):
        if any((folder / file).is_file() for file in (_ADAPTER, "config.json", _PIPELINE)):
            return str(folder.resolve())
    if (path / "config.toml").is_file():
        raise InputError(f"the run in {name} has no model yet: finish it with --resume")
    raise InputError(f"cannot load the model {name!r}: the folder has no config.json")


@cache
def _hub_adapter(name: str) -> str | None:
    """Download a repository that holds an adapter, less any pickles, and return its folder."""
    try:
        if isinstance(try_to_load_from_cache(name, "config.json"), str):
            return None
        hf_hub_download(name, _ADAPTER)
    except (OSError, ValueError, HfHubHTTPError, EntryNotFoundError):  # loading names the cause
        return None
    with explaining(f"cannot load the model {name!r}: "):
        return snapshot_download(name, allow_patterns=_OF_AN_ADAPTER, ignore_patterns="*/*")


def is_pipeline(name: str) -> bool:
    """Say whether a model, or the one under an adapter, is a pipeline of `diffusers`."""
    source = locate(name)
    try:
        return (
            is_pipeline(base) if (base := base_of(source)) else bool(cached_file(source, _PIPELINE))
        )
    except (OSError, ValueError, HfHubHTTPError):  # loading it will name the cause
        return False


def base_of(folder: str) -> str | None:
    """Return the model under the adapter in a folder, or None if that holds no adapter."""
    if not (Path(folder) / _ADAPTER).is_file():
        return None
    if not (Path(folder) / lora.WEIGHTS).is_file():
        raise InputError(f"{folder} has no {lora.WEIGHTS}; pickles are never loaded")
    config = PeftConfig.from_pretrained(folder)
    if config.peft_type != "LORA":
        raise InputError(f"{folder} holds an adapter of another kind than LoRA")
    return str(config.base_model_name_or_path)
