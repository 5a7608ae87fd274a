"""The `vllm serve` command that samples for an engine, and its environment variables."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from perstep.core.settings import TrainSettings
from perstep.engine import wrappers
from perstep.engine.core import Engine

RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # all that vLLM accepts
SHARE_IF_SLEEPING, SHARE_IF_AWAKE = 0.8, 0.5  # of the memory that the learner's state leaves
CPU_CACHE_BYTES = 2**31
_LEARNER_COPIES = 3  # of each weight that learns: its gradient, and Adam's two moments


def is_installed() -> bool:
    return find_spec("vllm") is not None


def command(engine: Engine, settings: TrainSettings, sleeps: bool) -> list[str]:
    """Where a flag is given twice vLLM takes the last, which is the user's."""
    model: Any = engine.network.model
    flags: dict[str, object] = {
        "--dtype": str(engine.network.dtype).removeprefix("torch."),
        "--max-model-len": engine.room(settings.max_context) if settings.max_context else "auto",
        "--logprobs-mode": "processed_logprobs",
        "--generation-config": "vllm",
        "--distributed-executor-backend": "uni",
    }
    switches = ["--disable-uvicorn-access-log"]
    if isinstance(model, PeftModel):
        switches.append("--enable-lora")
        flags["--max-lora-rank"] = _rank(model.peft_config["default"])
        flags["--max-loras"] = settings.compute.staleness + 1
        flags["--max-cpu-loras"] = settings.compute.staleness + 2
    if settings.compute.vllm_memory or engine.network.device.type == "cuda":
        flags["--gpu-memory-utilization"] = settings.compute.vllm_memory or _share(engine, sleeps)
    else:
        flags["--kv-cache-memory-bytes"] = CPU_CACHE_BYTES
    if sleeps:
        switches.append("--enable-sleep-mode")
    if wrappers.is_wrapper(model.config):
        switches.append("--language-model-only")
    return [
        *_program(settings.compute.vllm),
        "serve",
        model.config.name_or_path,
        *switches,
        *(str(word) for pair in flags.items() for word in pair),
        *settings.compute.vllm_args,
    ]


def variables(engine: Engine, settings: TrainSettings) -> dict[str, str]:
    """Return this process's variables, with the routes that take weights and the engine's GPU."""
    given = dict(os.environ, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", VLLM_SERVER_DEV_MODE="1")
    if (device := engine.network.device).type == "cuda":
        visible = given.get("CUDA_VISIBLE_DEVICES")
        index = device.index or 0
        given["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    if isinstance(home := settings.compute.vllm, Path):
        given["PATH"] = os.pathsep.join([str(home / "bin"), *os.get_exec_path()])
        given.pop("PYTHONPATH", None)  # these packages have other versions there
    return given


def _program(vllm: object) -> list[str]:
    if isinstance(vllm, Path):
        return [str(vllm / "bin" / "vllm")]
    return [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main"]


def _rank(lora: Any) -> int:
    """One that is above all of vLLM's is left for it to refuse."""
    needed: int = max([lora.r, *lora.rank_pattern.values()])
    return next((rank for rank in RANKS if rank >= needed), needed)


def _share(engine: Engine, sleeps: bool) -> float:
    """Return vLLM's share of the whole GPU. It must still be free once learning has begun."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(engine.network.device)
    state = _LEARNER_COPIES * sum(weight.nbytes for weight in engine.weights.values())
    share = (SHARE_IF_SLEEPING if sleeps else SHARE_IF_AWAKE) * (free - state) / total
    return max(0.01, round(share, 2))
