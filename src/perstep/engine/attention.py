"""The attention that `transformers` calls: a token sees its ancestors and nothing else."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from perstep.engine import blocks, flex
from perstep.engine.layout import NO_WINDOW, Layout, Scoring

NAME = "perstep_tree"


def tree_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    key_owners: dict[nn.Module, nn.Module],
    watch: "list[tuple[nn.Module, flex.Heads]] | None" = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The batch is one row. Layers with the same owner keep one copy of their keys and values."""
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    scoring = Scoring(scale, sliding_window or NO_WINDOW, softcap, s_aux)
    owner = key_owners.get(module, module)
    if watch is not None:
        watch.append((owner, flex.Heads.of(query, key, value, scoring)))
    key, value = layout.store(owner, key[0].to(value.dtype), value[0])
    attend = flex.attend_if_it_compiles if layout.is_fused else blocks.attend
    return attend(layout, query[0].to(value.dtype), key, value, scoring)[None], None


def key_sources(config: Any) -> dict[int, int]:
    """Map each layer that has no keys and values of its own to the layer whose it reads."""
    modes = list(enumerate(getattr(config, "kv_sharing_modes", ())))
    sources = {config.layer_types[layer]: layer for layer, mode in modes if mode == "store"}
    return {
        layer: sources[config.layer_types[layer]]
        for layer, mode in modes
        if mode == "reuse" and sources
    }


AttentionInterface.register(NAME, tree_attention)
