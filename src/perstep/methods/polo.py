"""POLO: pairs of an episode's attempts, by their scores."""

from typing import Annotated

from pydantic import Field

from perstep import Data, Episode, PreferencePair
from perstep.transforms import Candidate, picked, rivals, turn_score


def ranked_attempts(episodes: list[Episode], *, max_pairs: Annotated[int, Field(ge=1)] = 6) -> Data:
    """Pair an episode's attempts by their scores, each after its own history. POLO.

    Of each episode, the `max_pairs` whose scores differ most are kept.
    """
    pairs = [
        PreferencePair(better.side(), worse.side())
        for ranked in rivals(episodes, "episode", turn_score)
        for better, worse in sorted(picked(ranked, "all"), key=_lead, reverse=True)[:max_pairs]
    ]
    return Data(episodes, pairs=pairs)


def _lead(pair: tuple[Candidate, Candidate]) -> tuple[float, int, int]:
    """Among equal leads, later attempts come first."""
    better, worse = pair
    return better.value - worse.value, better.decision.place, worse.decision.place
