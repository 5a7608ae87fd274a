"""Which models the tree computes exactly. All others take the flat path."""

import sys
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

from perstep.engine import vision, wrappers

# Each of these is tested against stock `transformers`, in values and gradients. A list, because
# what breaks other models often shows only past some length, where a probe would not look.
ARCHITECTURES = frozenset(
    {
        "cohere",
        "deepseek_v2",
        "deepseek_v3",
        "gemma",
        "gemma2",
        "gemma3_text",
        "gemma4_text",
        "glm4",
        "glm4_moe",
        "glm4_moe_lite",
        "gpt2",
        "gpt_neox",
        "gpt_oss",
        "granite",
        "granitemoehybrid",
        "lfm2",
        "lfm2_moe",
        "llama",
        "ministral3",
        "mistral",
        "mixtral",
        "nemotron_h",
        "olmo2",
        "phi3",
        "qwen2",
        "qwen3",
        "qwen3_5_moe_text",
        "qwen3_5_text",
        "qwen3_moe",
        "qwen3_next",
        "smollm3",
    }
)
# Given only text, these wrappers give what their language model does, at the same positions.
WRAPPERS = frozenset({"gemma3", "gemma4", "mistral3", "qwen3_5", "qwen3_5_moe"})
_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "mlp", "moe"}


def obstacle(config: PreTrainedConfig) -> str | None:
    """Return why this model cannot share tokens along a tree, or None if it can."""
    text = config.get_text_config()
    if other := set(getattr(text, "layer_types", None) or ()) - _LAYERS:
        return f"it has {min(other)} layers"
    if stable_length(text) != sys.maxsize:
        return "its rotary positions change with the length of the sequence"
    if not wrappers.is_causal(config):
        return "its attention is not causal"
    tested = text if config.model_type in WRAPPERS or vision.sees(config) else config
    if tested.model_type not in ARCHITECTURES:
        return f"the {tested.model_type} architecture has not been tested on the tree"
    return None


def stable_length(config: PreTrainedConfig) -> int:
    """Return the length up to which a token's output does not depend on how many follow it."""
    lengths = [sys.maxsize]
    for rope in _ropes(config):
        if rope.get("rope_type") == "dynamic":
            lengths.append(config.max_position_embeddings)
        elif rope.get("rope_type") == "longrope":
            lengths.append(rope["original_max_position_embeddings"])
    return min(lengths)


def padded_length(config: PreTrainedConfig) -> int:
    """Return the length up to which padding on the left changes nothing that a trial would miss.

    Llama 4 scales its queries by their places in the row, from `floor_scale` on.
    """
    return min(stable_length(config), getattr(config, "floor_scale", sys.maxsize) - 1)


def key_count(config: Any) -> int:
    """Return how many numbers a token's keys and values have at most, going by the config."""
    count = 0
    for layer in config.per_layer_config:
        heads = getattr(layer, "num_attention_heads", 1)
        width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
        count += 2 * width * (getattr(layer, "num_key_value_heads", None) or heads)
    return count


def _ropes(config: PreTrainedConfig) -> Iterator[dict[str, Any]]:
    """Yield the rotary settings, which some models give once for each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    yield rope
    yield from (value for value in rope.values() if isinstance(value, dict))
