"""Pairs from how a crowd took to replies, such as their upvotes."""

from itertools import permutations
from typing import Annotated

from pydantic import Field

from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.core.steps import action_key, signal
from perstep.teach.pairing import Margin, Sibling, Taught, families, leads, taught
from perstep.transforms.lessons import instead, preferred


def engaging(
    episodes: list[Episode],
    *,
    engagement: str = "upvotes",
    pair_margin: Margin = 0.0,
    posted_within: Annotated[float, Field(gt=0)] | None = None,
) -> Taught:
    """Prefer, of two replies to one prompt, that with more `engagement`.

    Gao et al. 2020, DialogRPT. Counts grow with exposure, so with `posted_within` only replies
    whose `time` is that close are compared. Each prompt's best also beats the best reply to another
    prompt, which is out of place there.
    """
    ranked, lessons, apart = list(families(episodes, engagement, "engagement")), [], 0
    for family, other in zip(ranked, [*ranked[1:], *ranked[:1]], strict=True):
        for better, worse in permutations(family, 2):
            if leads(better.value, worse.value, pair_margin):
                if posted_within and abs(_time(better) - _time(worse)) > posted_within:
                    apart += 1
                else:
                    lessons += preferred(better.lesson("engaging"), worse.lesson("engaging"))
        best, stray = family[0].decision, other[0].decision.reply()
        if all(action_key(stray) != action_key(sibling.decision.reply()) for sibling in family):
            lessons += preferred(
                family[0].lesson("engaging"), instead(best.episode, "engaging", best.place, stray)
            )
    return taught(episodes, lessons, too_far_apart=apart)


def _time(sibling: Sibling) -> float:
    turn = sibling.decision
    given = (signal(subject, "time") for subject in (turn.step, turn.episode))
    if (time := next((x for x in given if x is not None), None)) is None:
        raise InputError(f"posted_within needs a number as time, which {turn.episode.id} lacks")
    return time
