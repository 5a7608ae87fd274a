"""Texts to vectors, from a stock `transformers` encoder."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

from perstep.core.errors import log
from perstep.engine.loading import in_turn
from perstep.engine.shortening import shortened

BATCH = 32


@torch.inference_mode()
def embed(texts: Sequence[str], model: str) -> list[list[float]]:
    """Return the mean of each text's last hidden states. A text too long is read by its end."""
    tokenizer, network = _load(model)
    limit = min(tokenizer.model_max_length, getattr(network.config, "max_position_embeddings", 512))
    encode = partial(tokenizer.encode, verbose=False)
    vectors, cut = [], 0
    for start in range(0, len(texts), BATCH):
        some = [shortened(text, encode, limit) for text in texts[start : start + BATCH]]
        inputs = tokenizer(
            some, padding=True, truncation=True, max_length=limit, return_tensors="pt"
        )
        mask = inputs["attention_mask"].unsqueeze(-1)
        cut += int((mask.sum(1) == limit).sum())
        vectors += (
            (network(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1).clamp(min=1)
        ).tolist()
    if cut:
        log.warning("%d states fill the encoder's %d tokens: only their ends count.", cut, limit)
    return vectors


@lru_cache(maxsize=1)
@in_turn()
def _load(model: str) -> tuple[Any, Any]:
    tokenizer = AutoTokenizer.from_pretrained(
        model, truncation_side="left", trust_remote_code=False
    )
    return tokenizer, AutoModel.from_pretrained(
        model, use_safetensors=True, trust_remote_code=False
    )
