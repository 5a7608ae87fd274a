"""Reading an attempt and its score, and the credit that the scores give."""

from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError
from perstep.core.steps import signal
from perstep.credit.batch import Batch
from perstep.credit.operations import Fraction
from perstep.credit.result import Credit
from perstep.credit.signals import read_turn_scores
from perstep.credit.turns import PoolName, compare_returns
from perstep.transforms.lessons import lesson


def attempt_returns(
    batch: Batch, *, gamma: Fraction = 0.1, pool: PoolName = "turn", use_std: bool = False
) -> Credit:
    """A = an attempt's score + gamma (the next one's return), centred in its pool."""
    batch, score, _, _ = read_turn_scores(batch, None, None)
    return compare_returns(batch, score, gamma, pool, use_std)


def as_first(episode: Episode, step: Step, by: str) -> Episode:
    """Return an attempt as a lesson under the first prompt, with nothing that was said since."""
    first = episode.steps[0]
    update = {"context": first.context, "tools": first.tools, "observation": None}
    return lesson(episode, by, [step.model_copy(update=update)])


def turn_score(step: Step) -> float:
    """Return an attempt's own score."""
    if (score := signal(step, "turn_score")) is None:
        raise InputError(
            "this method needs attempts at one task, each with a turn_score: use --env retry, "
            "which can wrap any single-turn environment as env.inner"
        )
    return score
