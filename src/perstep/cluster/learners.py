"""A training loop on several processes under Ray Train, which restarts them after a loss."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import ray.train
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer
from torch import distributed as dist

from perstep.cluster.connection import gpus_each, variables
from perstep.core.errors import InputError
from perstep.core.settings import Compute

T = TypeVar("T")

RESTARTS = 5
_IDLE = timedelta(days=7)  # followers wait for as long as episodes are played
_FINAL = (InputError, OSError, FloatingPointError)  # a restart would only meet these again


def on_learners(work: Callable[[int], T], compute: Compute) -> T:
    """Call `work(rank)` on each learner, within a process group, and return the first's result.

    After a loss they all start again, with fewer if need be, unless the model is sharded.
    """
    gpus, is_private = gpus_each(compute), ip_address(ray.util.get_node_ip_address()).is_loopback
    backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
    trainer, group = (_PrivateTrainer, _NoGroup) if is_private else (TorchTrainer, TorchConfig)
    scaling = ray.train.ScalingConfig(
        num_workers=compute.learners if compute.shard else (1, compute.learners),
        use_gpu=bool(gpus),
        resources_per_worker={"CPU": compute.cpus} | ({"GPU": gpus} if gpus else {}),
    )
    with TemporaryDirectory() as scratch, variables({"RAY_CHDIR_TO_TRIAL_DIR": "0"}):
        failures = ray.train.FailureConfig(RESTARTS)
        learners = trainer(
            partial(_in_group, work, backend, Path(scratch)),
            torch_config=group(backend, timeout_s=int(_IDLE.total_seconds())),
            scaling_config=scaling,
            run_config=ray.train.RunConfig(storage_path=scratch, failure_config=failures),
        )
        result: T | Exception = learners.fit().return_value
    if isinstance(result, Exception):
        raise result
    return result


def _in_group(work: Callable[[int], Any], backend: str, scratch: Path) -> Any:
    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    if not dist.is_initialized():
        meeting = scratch / f"group-{broadcast_from_rank_zero(os.getpid())}"
        dist.init_process_group(backend, meeting.as_uri(), _IDLE, size, rank)
    try:
        return work(rank)
    except _FINAL as error:
        return error


class _Bare(Backend):  # type: ignore[misc]
    share_cuda_visible_devices = True  # NCCL needs to see a node's other GPUs


class _NoGroup(TorchConfig):  # type: ignore[misc]
    """Torch's store would listen on every address. On one machine, the learners meet in a file."""

    backend_cls = _Bare


class _PrivateTrainer(TorchTrainer):  # type: ignore[misc]
    def _create_default_callbacks(self) -> list[Any]:
        """Ray's cleaner asks the dashboard every second, and a private cluster has none."""
        usual = super()._create_default_callbacks()
        return [one for one in usual if type(one).__name__ != "PlacementGroupCleanerCallback"]
