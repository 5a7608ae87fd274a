"""KTO: learning from examples that are each good or bad, with nothing to compare them to."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import cycle

from torch import Tensor

from perstep.core.data import Data
from perstep.core.grouping import task_name
from perstep.core.steps import LABELS, Names
from perstep.credit.operations import NonNegative
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.models.encoding import window
from perstep.trainer.objectives.base import Loss, Measured
from perstep.trainer.objectives.dpo import Beta, Reference, anchored, on_ratios
from perstep.trainer.objectives.encoded import EncodedBatch
from perstep.trainer.objectives.preference_formulas import unpaired_loss
from perstep.transforms.labels import rated_replies, succeeded


def kto(
    data: Data,
    engine: Engine,
    *,
    beta: Beta = 0.1,
    good_weight: NonNegative = 1.0,
    bad_weight: NonNegative = 1.0,
    labels: Names = LABELS,
    reference: Reference = "start",
) -> Loss:
    """The mean of `unpaired_loss` over rated steps. A correction is a good example too."""
    examples, known = EncodedBatch(engine), []
    for episode in data.episodes:
        for decision, reply, good, _ in rated_replies(episode, labels):
            if encoded := examples.inputs.replies(decision, [reply]):
                examples.add(encoded)
                known.append((task_name(episode), good))
    return _loss(examples, known, engine, reference, beta, good_weight, bad_weight)


def outcome_kto(
    data: Data,
    engine: Engine,
    *,
    beta: Beta = 0.1,
    good_weight: NonNegative = 1.0,
    bad_weight: NonNegative = 1.0,
    reference: Reference = "start",
) -> Loss:
    """The mean of `unpaired_loss` over whole episodes, which are good if they succeeded."""
    examples = EncodedBatch(engine)
    known = [
        (task_name(episode), good)
        for episode in data.episodes
        if (good := succeeded(episode)) is not None and examples.add_episode(episode) is not None
    ]
    return _loss(examples, known, engine, reference, beta, good_weight, bad_weight)


def _loss(
    examples: EncodedBatch,
    known: Sequence[tuple[str, bool]],
    engine: Engine,
    reference: Reference,
    *weights: float,
) -> Loss:
    good = examples.column(good for _, good in known).bool()
    strays = list(_mismatched(examples, [task for task, _ in known]))
    anchor = anchored(engine, strays, reference)

    @cache
    def level() -> Tensor:
        return (engine.scorer.logprobs(strays) - anchor).sum() / len(known)

    def loss(ratios: Tensor, logprobs: Tensor) -> Measured:
        return unpaired_loss(examples.sums(ratios), good, level(), *weights).mean(), {}

    inner = on_ratios(examples, engine, loss, reference)

    def moved() -> None:
        inner.moved()
        level.cache_clear()

    return examples.counted(inner._replace(moved=moved), len(known))


def _mismatched(examples: EncodedBatch, tasks: Sequence[str]) -> Iterator[ScoreRequest]:
    """Give each example's contexts the actions of the nearest one before it of another task."""
    for number, unit in enumerate(examples.units):
        before = range(number - 1, number - len(tasks), -1)
        other = next((examples.units[n] for n in before if tasks[n] != tasks[number]), [])
        for own, stray in zip(unit, cycle(other)):
            context = window(own.keyed()[0], examples.inputs.limit - len(stray.action))
            yield ScoreRequest(context, tuple(stray.action))
