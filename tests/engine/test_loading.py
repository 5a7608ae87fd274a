"""Loading models, from several threads."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import LlamaForCausalLM, PreTrainedModel

from perstep.engine import loading

import tiny


def test_loads_that_overlap_all_tie_their_weights_and_leave_no_patch(tmp_path, monkeypatch):
    folder = tiny.save(tmp_path, tiny.model(tie_word_embeddings=True))
    tie, start = PreTrainedModel.tie_weights, LlamaForCausalLM.post_init
    monkeypatch.setattr(PreTrainedModel, "tie_weights", tie)  # undone even if this fails
    monkeypatch.setattr(LlamaForCausalLM, "post_init", lambda m: time.sleep(0.2) or start(m))
    with ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(loading.load, [folder] * 3, [torch.float32] * 3))
    assert all(model.lm_head.weight is model.model.embed_tokens.weight for model, _ in loaded)
    assert PreTrainedModel.tie_weights is tie
