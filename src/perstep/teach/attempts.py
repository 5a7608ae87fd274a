"""Learning from the attempts that follow feedback, so that the first attempt needs none.

Each step is an attempt at the whole task, with its score in `turn_score`, as in `--env retry`.
"""

from itertools import pairwise, permutations
from typing import Annotated

from pydantic import Field

from perstep.credit.batch import Batch
from perstep.credit.operations import Fraction
from perstep.credit.result import Credit
from perstep.credit.signals import read_turn_scores
from perstep.credit.turns import PoolName, compare_returns
from perstep.episode import Episode, Step
from perstep.errors import InputError
from perstep.steps import signal
from perstep.transforms.lessons import excerpt, lesson, played, preferred


def attempt_returns(
    batch: Batch, *, gamma: Fraction = 0.1, pool: PoolName = "turn", use_std: bool = False
) -> Credit:
    """A = an attempt's score + gamma (the next one's return), centred in its pool."""
    batch, score, _, _ = read_turn_scores(batch, None, None)
    return compare_returns(batch, score, gamma, pool, use_std)


def improvements(episodes: list[Episode]) -> list[Episode]:
    """Prefer an attempt to the one before it if it scored higher, both under the first prompt."""
    made = []
    for episode in played(episodes):
        for before, after in pairwise(episode.steps[max(0, episode.shared - 1) :]):
            if score_of(after) > score_of(before) and after.text != before.text:
                better, worse = (as_first(episode, s, "improvements") for s in (after, before))
                made += preferred(better, worse)
    return episodes + made


def ranked_attempts(
    episodes: list[Episode], *, most_pairs: Annotated[int, Field(ge=1)] = 6
) -> list[Episode]:
    """Pair an episode's attempts by their scores, each after its own history. POLO.

    Of each episode, the `most_pairs` whose scores differ most are kept.
    """
    made = []
    for episode in played(episodes):
        own = list(enumerate(episode.own_steps, episode.shared))
        leads = [(score_of(a) - score_of(b), i, j) for (i, a), (j, b) in permutations(own, 2)]
        for _, *places in sorted((x for x in leads if x[0] > 0), reverse=True)[:most_pairs]:
            better, worse = (excerpt(episode, "ranked_attempts", n, n + 1) for n in places)
            made += preferred(better, worse)
    return episodes + made


def as_first(episode: Episode, step: Step, by: str) -> Episode:
    """Return an attempt as a lesson under the first prompt, with nothing that was said since."""
    first = episode.steps[0]
    update = {"context": first.context, "tools": first.tools, "observation": None}
    return lesson(episode, by, [step.model_copy(update=update)])


def score_of(step: Step) -> float:
    """Return an attempt's own score."""
    if (score := signal(step, "turn_score")) is None:
        raise InputError(
            "this method needs attempts at one task, each with a turn_score: use --env retry, "
            "which can wrap any single-turn environment as env.inner"
        )
    return score
