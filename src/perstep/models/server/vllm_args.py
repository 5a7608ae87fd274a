"""The flags that a user may not add to the vLLM that perstep starts."""

import re
from collections.abc import Sequence

from perstep.core.errors import InputError

# These choose its address or its model, read flags from a file, or open other connections.
_FLAGS = "config host model nnodes node-rank port served-model-name uds api-key headless".split()
_FAMILIES = (
    "data-parallel distributed-executor ec-transfer enable-fault-tolerance fault-tolerance grpc "
    "kv-events kv-transfer master- otlp pipeline-parallel ssl- tensor-parallel weight-transfer"
).split()


def require_allowed(words: Sequence[str]) -> None:
    """vLLM also takes a flag by its first letters, with underscores, or as `--flag.key=value`."""
    for word in words:
        if re.match(r"-[a-zA-NP-Z]", word):
            raise InputError(f"compute.vllm_args: write {word} by its long name")
        if not word.startswith("--"):
            continue
        name = re.split(r"[=.]", word[2:])[0].replace("_", "-")
        is_start = any(flag.startswith(name) for flag in (*_FLAGS, *_FAMILIES))
        if is_start or name.startswith(tuple(_FAMILIES)):
            raise InputError(
                f"compute.vllm_args cannot hold --{name}: perstep keeps its vLLM private, on one "
                "GPU. For another setup, start vLLM yourself and give compute.sampler"
            )
