"""The reward that is implied by a model which was trained by teacher forcing."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from perstep.core.episode import Episode, Feedback
from perstep.judges.finding import Found
from perstep.judges.gaps import steps_of, unscored

if TYPE_CHECKING:
    from perstep.engine.core import Engine


def teacher_forcing(episodes: list[Episode], engine: "Engine") -> Iterator[Found]:
    """r = log p(the token) - log p(the likeliest token), under the model that the run began with.

    Hao et al. 2022 read the logits as action values, so that r_t = q(s_t, a_t) - max q(s_t+1, .).
    That is this reward shaped by the potential max q, and so has the same policy gradient.
    """
    from perstep.engine.packing import ScoreRequest

    sampled = [(step, step.tokens) for step in steps_of(episodes) if step.tokens]
    requests = [ScoreRequest.of(*tokens.keyed(), tokens.allowed, 1.0) for _, tokens in sampled]
    with engine.at_start():
        best = iter(engine.scorer.likeliest(requests, 1))
        asked = [r._replace(among=tuple(islice(best, len(r.decisions())))) for r in requests]
        scores = engine.scorer.whole(asked)
    regrets = iter((scores.logprobs - scores.among.flatten()).tolist())
    for (step, _), request in zip(sampled, requests, strict=True):
        chosen = set(request.decisions())
        own = [next(regrets) if i in chosen else 0.0 for i in range(len(request.action))]
        yield step, Feedback(source="", score=math.fsum(own), meta={"by_token": own})
    bare = (step for step in steps_of(episodes) if not step.tokens)
    yield from unscored(bare, "teacher_forcing", "they have no token ids")
