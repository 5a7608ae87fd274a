"""The judge that asks a reward model."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from perstep import parts
from perstep.engine.core import Engine
from perstep.episode import Episode, Feedback
from perstep.errors import InputError
from perstep.judges.finding import Found
from perstep.judges.learned.aggregation import Aggregate, aggregated
from perstep.judges.learned.outputs import open_reward
from perstep.judges.learned.scoring import kind_of, step_scores


def reward_model(
    episodes: list[Episode],
    engine: Engine,
    *,
    reward_model: parts.Location | None = None,
    aggregate: Aggregate | None = None,
    rescale: bool = False,
) -> Iterator[Found]:
    """Score each step with a model that perstep trained, and each episode by its steps.

    `rescale` divides by the largest sum of scores still to come at any step, as PRIME does.
    """
    if reward_model or not engine.readout:
        engine = open_reward(str(reward_model or engine.settings.model), engine)
    kind = kind_of(engine)
    if aggregate == "product" and not kind.odds:
        raise InputError("aggregate = 'product' needs a reward model that gives probabilities")
    rows = step_scores(engine, episodes)
    if rescale:
        _rescale(rows)
    for episode, row in zip(episodes, rows, strict=True):
        if kind.odds and (wrong := [entry for entry in row if (entry.score or 0) < 0]):
            wrong[0].meta["shows"] = "cause"  # blame takes the first error, not what followed it
        yield from zip(episode.steps, row, strict=True)
        how = aggregate or kind.aggregate
        yield episode, Feedback(source="", score=_overall(row, how), meta={"aggregate": how})


def _overall(row: Sequence[Feedback], how: Aggregate) -> float | None:
    """Return an episode's score, on the scale of its steps', or None unless all have one."""
    scores = [entry.score for entry in row if entry.score is not None]
    if not scores or len(scores) < len(row):
        return None
    if how == "product":
        return 2 * aggregated([(1 + score) / 2 for score in scores], how) - 1
    return aggregated(scores, how)


def _rescale(rows: Sequence[Sequence[Feedback]]) -> None:
    to_go = (accumulate(entry.score or 0.0 for entry in reversed(row)) for row in rows)
    largest = max((abs(total) for sums in to_go for total in sums), default=0.0)
    for entry in (entry for row in rows for entry in row):
        if entry.score is not None:
            entry.score /= largest + 1e-6
