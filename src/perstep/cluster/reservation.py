"""Keeping Ray's workers off the GPU on which the driver holds its model."""

import math
import os
from contextlib import ExitStack
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import GetTimeoutError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from perstep.cluster.connection import gpus_each
from perstep.cluster.pool import PATIENCE
from perstep.core.errors import log
from perstep.core.settings import Compute


class _Claim:
    def gpu(self) -> str:
        return str(ray.get_gpu_ids()[0])


def gpu_of(device: str) -> str | None:
    """Return Ray's name for the GPU that a device setting means in this process, if it is one."""
    from perstep.engine.hardware import choose_device  # here, so that a claim imports no torch

    if (chosen := choose_device(device)).type != "cuda":
        return None
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[chosen.index].strip() if visible else str(chosen.index)


def reserve(gpu: str | None, compute: Compute, stack: ExitStack) -> bool:
    """Hold a model's share of this node's GPU until the stack closes. Say whether it is held.

    Ray cannot be asked for a certain GPU. So idle actors claim one share after another, until one
    gets the right GPU, and then the others are let go.
    """
    share = gpus_each(compute)
    if gpu is None or not share or compute.address.startswith("ray://"):  # a client is no node
        return False
    node = ray.get_runtime_context().get_node_id()
    free = available_resources_per_node().get(node, {}).get("GPU", 0)
    here = NodeAffinitySchedulingStrategy(node, soft=False)
    claims = ray.remote(_Claim).options(num_cpus=0, num_gpus=share, scheduling_strategy=here)
    with ExitStack() as others:
        for _ in range(math.floor(round(free / share, 4))):
            claim = claims.remote()
            if (given := _gpu_given(claim)) == gpu:
                stack.callback(ray.kill, claim)
                return True
            others.callback(ray.kill, claim)
            if given is None:
                break
    if free:
        log.warning(f"The model goes on GPU {gpu}, which is not among those that Ray has free.")
    return False


def _gpu_given(claim: Any) -> str | None:
    """Return None if other work has taken what was free."""
    try:
        return str(ray.get(claim.gpu.remote(), timeout=PATIENCE))
    except GetTimeoutError:
        return None
