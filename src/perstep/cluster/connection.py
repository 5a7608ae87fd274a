"""Joining a Ray cluster, or starting a private one that talks to nothing outside this machine."""

import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray._private import ray_constants

from perstep.core.errors import InputError, log
from perstep.core.settings import Compute

_token = cache(secrets.token_hex)  # Ray reads it once a process
_ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps 127.0.0.1 for the outward address
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
}


@contextmanager
def connected(compute: Compute) -> Iterator[None]:
    """Within this block, Ray is at hand. A connection that is open already is used, and left so."""
    with ExitStack() as stack:
        if not ray.is_initialized():
            lasting = stack.enter_context(ExitStack())
            stack.callback(ray.shutdown)
            if compute.address == "local":
                cpus = max(os.cpu_count() or 1, compute.processes * compute.cpus)
                with private(lasting) as options:
                    ray.init("local", num_cpus=cpus, include_dashboard=False, **options)
            else:
                try:
                    ray.init(compute.address, logging_level="warning")
                except (ConnectionError, ValueError) as error:
                    raise InputError(f"cannot join Ray at {compute.address!r}: {error}") from error
        yield


@contextmanager
def private(lasting: ExitStack) -> Iterator[dict[str, Any]]:
    """Keep the nodes that start in this block on loopback. Yield arguments for `ray.init`.

    Ray's head asks the clouds' metadata addresses where it is, unless its home has a launch file.
    So its daemons get a home of their own, and the workers get the user's back.
    """
    ray_constants.ENABLE_RAY_CLUSTER = False  # it was read when Ray was imported
    lasting.enter_context(variables(_ON_LOOPBACK | {"RAY_AUTH_TOKEN": _token()}))
    home = lasting.enter_context(TemporaryDirectory(prefix="perstep-ray-"))
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    options = {"logging_level": "warning", "runtime_env": {"env_vars": {"HOME": str(Path.home())}}}
    with variables({"HOME": home}):
        yield options


@contextmanager
def variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


def gpus_each(compute: Compute) -> float:
    """Return the GPUs of a process that holds the model: as set, or one if the cluster has any."""
    return float("GPU" in ray.cluster_resources()) if compute.gpus is None else compute.gpus


def check_room(compute: Compute, models: int) -> None:
    """Say what the cluster lacks. One that was started elsewhere may yet grow."""
    wanted = {"CPU": compute.processes * compute.cpus, "GPU": models * gpus_each(compute)}
    for kind, amount in wanted.items():
        if amount > (present := ray.cluster_resources().get(kind, 0)):
            lack = f"[compute] needs {amount:g} {kind}s, and the cluster has {present:g}"
            if compute.address == "local":
                raise InputError(f"{lack}: ask for fewer workers, or lower compute.gpus")
            log.warning(f"{lack}. Waiting for more.")
