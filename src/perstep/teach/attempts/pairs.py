"""Pairs of a better and a worse attempt of one episode."""

from itertools import pairwise, permutations
from typing import Annotated

from pydantic import Field

from perstep.core.episode import Episode
from perstep.teach.attempts.scores import as_first, turn_score
from perstep.transforms.lessons import excerpt, played, preferred


def improvements(episodes: list[Episode]) -> list[Episode]:
    """Prefer an attempt to the one before it if it scored higher, both under the first prompt."""
    made = []
    for episode in played(episodes):
        for before, after in pairwise(episode.steps[max(0, episode.shared - 1) :]):
            if turn_score(after) > turn_score(before) and after.text != before.text:
                better, worse = (as_first(episode, s, "improvements") for s in (after, before))
                made += preferred(better, worse)
    return episodes + made


def ranked_attempts(
    episodes: list[Episode], *, max_pairs: Annotated[int, Field(ge=1)] = 6
) -> list[Episode]:
    """Pair an episode's attempts by their scores, each after its own history. POLO.

    Of each episode, the `max_pairs` whose scores differ most are kept.
    """
    made = []
    for episode in played(episodes):
        own = list(enumerate(episode.own_steps, episode.shared))
        leads = [(turn_score(a) - turn_score(b), i, j) for (i, a), (j, b) in permutations(own, 2)]
        for _, *places in sorted((x for x in leads if x[0] > 0), reverse=True)[:max_pairs]:
            better, worse = (excerpt(episode, "ranked_attempts", n, n + 1) for n in places)
            made += preferred(better, worse)
    return episodes + made
