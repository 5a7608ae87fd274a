"""The probability that the local policy gives each choice."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from perstep.engine.scoring import Request
from perstep.engine.tree import Ids
from perstep.episode import Message
from perstep.policies.local import LocalPolicy
from perstep.policies.transcript import Transcript


def odds(
    policy: LocalPolicy, prompts: Sequence[tuple[list[Message], Sequence[str]]]
) -> NDArray[np.float64]:
    """Return the probability of each prompt's distinct choices, in order."""
    requests = []
    for messages, choices in prompts:
        context = Transcript(policy._template).context(messages, [])
        spelled = list(policy._spell(tuple(choices)))
        for ids in spelled:
            allowed = tuple(_next_ids(spelled, ids[:n]) for n in range(len(ids)))
            requests.append(Request(context, ids, allowed, policy._settings.temperature))
    owner = np.repeat(np.arange(len(requests)), [len(r.decisions()) for r in requests])
    logprobs = policy._engine.scorer.logprobs(requests).cpu().numpy()
    return np.exp(np.bincount(owner, logprobs, len(requests)), dtype=np.float64)


def _next_ids(choices: Sequence[Ids], start: Ids) -> Ids:
    return tuple(sorted({ids[len(start)] for ids in choices if ids[: len(start)] == start}))
