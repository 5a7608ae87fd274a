"""Several whole attempts, which vote on the final answer."""

import asyncio
import math
from collections.abc import Sequence

from perstep.core.episode import Episode
from perstep.core.settings import Count
from perstep.core.steps import calls
from perstep.engine.budget import OutOfBudgetError
from perstep.envs.answers import final_answer
from perstep.judges.attempts import step_key
from perstep.judges.learned.aggregation import weighted_vote
from perstep.judges.measured.answers import agree, stated_answer
from perstep.search.core import Search
from perstep.search.moves import or_worst


async def vote(search: Search, *, branches: Count = 8, weighted: bool = True) -> Episode:
    """Return the best attempt among those whose answer has the most weight, or the most attempts.

    After Hugging Face's search-and-learn. Ties go to the first seen. An attempt that has no answer
    or no score has no vote. Under a budget they are drawn in turn, and those that it paid for vote.
    """
    drawn: list[Episode] = []
    scores: list[float | None] = []
    try:
        for amount in [1] * branches if any(search.settings.limits) else [branches]:
            new = await search.propose(search.root, amount, steps=None)
            scores += await search.score(new) if weighted else [1.0] * len(new)
            drawn += new
    except OutOfBudgetError:
        if not drawn:
            raise
    parties = await asyncio.to_thread(_parties, drawn)
    voters = [i for i, score in enumerate(scores) if score is not None and parties[i] is not None]
    if voters:
        won = weighted_vote([parties[i] for i in voters], weights([scores[i] or 0 for i in voters]))
        voters = [i for i in voters if parties[i] == won]
    return drawn[max(voters or range(len(drawn)), key=lambda i: or_worst(scores[i]))]


def weights(scores: Sequence[float]) -> list[float]:
    """Return the scores, unless one is negative, which would count against its own answer.

    Then they are read as 2p - 1 if all lie within 1 of 0, or else as logits, and the weight is p.
    Weights that are all 0 are equal.
    """
    if min(scores) < 0:
        are_logits = max(map(abs, scores)) > 1
        scores = [(1 + (math.tanh(score / 2) if are_logits else score)) / 2 for score in scores]
    return list(scores) if any(scores) else [1.0] * len(scores)


def _parties(attempts: Sequence[Episode]) -> list[str | None]:
    """Name each attempt's answer by the first that equals it. Tool calls must be the very same."""
    founders: list[str] = []

    def party(attempt: Episode) -> str | None:
        steps = attempt.steps
        if steps and calls(steps[-1]):
            return step_key(steps[-1])
        start = max((place for place, step in enumerate(steps) if not step.continues), default=0)
        reply = "".join(step.text for step in steps[start:])
        if not (answer := stated_answer(reply) or final_answer(reply)):
            return None
        if not (founder := next((other for other in founders if agree(answer, other)), None)):
            founders.append(answer)
        return founder or answer

    return list(map(party, attempts))
