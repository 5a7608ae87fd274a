"""How much each token of a context contributes to the log-prob of what follows it."""

from typing import Any

import torch
from torch import Tensor

from perstep.engine.packing import ScoreRequest
from perstep.engine.scoring import Scorer


@torch.enable_grad()
def attribute(scorer: Scorer, request: ScoreRequest) -> tuple[float, list[float]]:
    """Return the action's log-prob L, and e_i . dL/de_i for each context token's embedding e_i.

    It takes one backward pass, and leaves no gradient on any weight.
    """
    embedded: list[Tensor] = []

    def watched(module: Any, inputs: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # which a model may change in place

    embeddings = scorer.network.model.get_input_embeddings()
    with scorer.fitting.uncut(), embeddings.register_forward_hook(watched):
        [scores] = scorer.packs([request])  # alone in its pack, so a slot is a position
    logprob = scores.logprobs.sum()
    [gradient] = torch.autograd.grad(logprob, embedded)
    products = (gradient.float() * embedded[0].detach()).sum(-1).flatten()
    return logprob.item(), products[: len(request.context)].tolist()
