"""Resuming from a checkpoint whose weights are not those that a new run would train."""

import re
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from perstep.core.errors import InputError, log

_ROUTER = re.compile(r"\.(gate|router|router\.\w+)\.lora_A\.")
_WRAPPER = re.compile(
    r"(?<=model\.)language_model\.(?!model\.)|language_model\.(?=model\.|lm_head)"
)


def adapts_routers(checkpoint: Path) -> bool:
    """Say whether a checkpoint has LoRA on routers, which only PEFT's `all-linear` puts there."""
    try:
        with safe_open(checkpoint, "pt") as file:
            return any(map(_ROUTER.search, file.keys()))
    except (OSError, SafetensorError):  # restoring it will name the cause
        return False


def fitted(tensors: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a checkpoint's tensors, whose keys are `kind/name`, for a model with these weights.

    Names from outside a wrapper move into it. Weights that never had a gradient, such as a vision
    tower's, may be left out, and experts that had no LoRA start with a new one.
    """
    names = {_WRAPPER.sub("", name, count=1): name for name in weights}
    names |= {name: name for name in weights}
    result = {}
    for key, tensor in tensors.items():
        kind, _, name = key.partition("/")
        if name in names:
            result[f"{kind}/{names[name]}"] = tensor
        elif kind not in ("weight", "average", "moments"):  # the optimiser has stepped it
            raise InputError(f"cannot resume: the checkpoint trained {name}, which this run lacks")
    new = [n for n in weights if ".experts." in n and "lora_" in n and f"weight/{n}" not in result]
    if new:
        log.warning("The checkpoint has no LoRA on the experts, so theirs starts untrained.")
    has_average = any(key.startswith("average/") for key in result)
    for name in new:
        for kind in ("weight", "average") if has_average else ("weight",):
            result[f"{kind}/{name}"] = weights[name].detach().to("cpu", copy=True)
    return result
