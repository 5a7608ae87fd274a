"""DialogRPT: pairs from how a crowd took to replies, such as their upvotes."""

from typing import Annotated

from pydantic import Field

from perstep import Data, Episode, InputError, PreferencePair
from perstep.core import Metrics, action_key, signal, with_action
from perstep.transforms import Candidate, Margin, families, picked


def engaging(
    episodes: list[Episode],
    *,
    engagement: str = "upvotes",
    pair_margin: Margin = 0.0,
    posted_within: Annotated[float, Field(gt=0)] | None = None,
) -> tuple[Data, Metrics]:
    """Prefer, of two replies to one prompt, that with more `engagement`.

    Gao et al. 2020, DialogRPT. Counts grow with exposure, so with `posted_within` only replies
    whose `time` is that close are compared. Each prompt's best also beats the best reply to another
    prompt, which is out of place there.
    """
    ranked, pairs, apart = families(episodes, engagement, "engagement"), [], 0
    for family, other in zip(ranked, [*ranked[1:], *ranked[:1]], strict=True):
        for better, worse in picked(family, "all", pair_margin):
            if posted_within and abs(_time(better) - _time(worse)) > posted_within:
                apart += 1
            else:
                pairs.append(PreferencePair(better.side(), worse.side()))
        best, stray = family[0].decision, other[0].decision.reply()
        if all(action_key(stray) != action_key(sibling.decision.reply()) for sibling in family):
            pairs.append(
                PreferencePair(family[0].side(), with_action(best.episode, best.place, stray))
            )
    return Data(episodes, pairs=pairs), {"too_far_apart": apart}


def _time(sibling: Candidate) -> float:
    turn = sibling.decision
    given = (signal(subject, "time") for subject in (turn.step, turn.episode))
    if (time := next((x for x in given if x is not None), None)) is None:
        raise InputError(f"posted_within needs a number as time, which {turn.episode.id} lacks")
    return time
