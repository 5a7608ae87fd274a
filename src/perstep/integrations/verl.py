"""perstep's estimators in verl's registry. verl imports this through its `verl.plugins` group."""

import json
import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from verl.trainer.ppo.core_algos import register_adv_est

from perstep.core.episode import Episode, Step, Tokens
from perstep.core.errors import InputError
from perstep.integrations.rows import RowCredit, turns

__all__ = ["token_rewards"]

_METHODS = (  # those that need nothing but groups and rewards
    "best-turn ctc-grpo dr-grpo g-ra grpo gtpo mapo "
    "reinforce++ reinforce++-baseline rloo worst-turn"
).split()


def token_rewards(turn_rewards: Sequence[float], response_mask: Sequence[int]) -> Tensor:
    """Return a row of `rm_scores` with each turn's reward on that turn's last token."""
    spans = turns(response_mask)
    if len(turn_rewards) != len(spans):
        raise InputError(f"{len(turn_rewards)} rewards for the {len(spans)} turns of response_mask")
    rewards = torch.zeros(len(response_mask))
    rewards[[span.stop - 1 for span in spans]] = torch.tensor(turn_rewards, dtype=rewards.dtype)
    return rewards


def _estimate(
    method: str | None,
    /,
    token_level_rewards: Tensor,
    response_mask: Tensor,
    index: Sequence[Any] | None = None,
    config: Any = None,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Return advantages, and the same again for returns, as verl's own critic-free ones do."""
    settings = dict((config.get("perstep") if config else None) or {})
    if not (method := method or settings.pop("method", None)):
        raise InputError("name a method: +algorithm.perstep.method=NAME")
    if "judge" in settings:
        raise InputError(
            "verl gives an estimator no text to judge: call perstep.judge in your reward function "
            "(see `perstep docs integrations`)"
        )
    if index is None:
        raise InputError("verl gave no group ids: the batch needs its `uid` column")
    spans = [turns(mask) for mask in response_mask.tolist()]
    groups = index.tolist() if isinstance(index, Tensor) else index
    episodes = [
        _episode(*row) for row in zip(token_level_rewards.tolist(), spans, groups, strict=True)
    ]
    credit, _metrics = _credit(method, json.dumps(settings, default=list))(
        episodes, spans, response_mask.shape[1]
    )
    advantages = torch.from_numpy(credit).nan_to_num().to(response_mask.device, torch.float32)
    return advantages, advantages


@cache
def _credit(method: str, settings: str) -> RowCredit:
    return RowCredit(method, json.loads(settings))


def _episode(rewards: Sequence[float], spans: Sequence[slice], group: Any) -> Episode:
    """A turn earns what lies on it and on the observation after it. The last earns the outcome."""
    edges = [0, *(span.start for span in spans[1:]), len(rewards)]
    *earned, outcome = (sum(rewards[start:end]) for start, end in pairwise(edges))
    if not spans or not all(map(math.isfinite, [*earned, outcome])):
        return Episode(steps=[Step() for _ in spans], status="failed")
    steps = [
        Step(reward=reward, tokens=Tokens(context=[], action=[0] * (span.stop - span.start)))
        for reward, span in zip([*earned, 0.0], spans, strict=True)
    ]
    return Episode(steps=steps, outcome=outcome, group=str(group))


register_adv_est("perstep")(partial(_estimate, None))
for _method in _METHODS:
    register_adv_est(f"perstep_{_method}")(partial(_estimate, _method))
