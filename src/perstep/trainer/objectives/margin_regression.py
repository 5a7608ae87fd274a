"""A value model that learns to mirror the reward that DPO implies. Chen et al. 2024, SVPO."""

from torch import Tensor

from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.credit.operations import NonNegative
from perstep.engine.core import Engine
from perstep.models.reward_inputs import at_end, likelihood, readout_of, reference_logprobs
from perstep.trainer.objectives.base import Loss, Measured, of_head
from perstep.trainer.objectives.batch_loss import BatchLoss, sums
from perstep.trainer.objectives.dpo import Beta
from perstep.trainer.objectives.encoded import EncodedBatch
from perstep.trainer.objectives.preference_formulas import pair_loss
from perstep.transforms.lessons import preferences

_MARGIN = "implied_margin"  # in the meta of a pair's chosen side


def implied(episodes: list[Episode], engine: Engine, *, beta: Beta = 0.1) -> list[Episode]:
    """Note on each pair the policy's own margin, beta (D(chosen) - D(rejected))."""
    examples, margins = EncodedBatch(engine), dict[int, float]()
    pairs = [(pair.chosen, examples.add_sides(pair)) for pair in preferences(episodes)]
    if requests := list(map(likelihood, examples.steps)):
        ratios = engine.scorer.logprobs(requests) - reference_logprobs(engine, requests)
        rewards = (beta * examples.sums(ratios)).tolist()
        for chosen, sides in pairs:
            if len(known := [rewards[side] for side in sides if side is not None]) == 2:
                margins[id(chosen)] = known[0] - known[1]
    return [
        e.model_copy(update={"meta": e.meta | {_MARGIN: margins[id(e)]}}) if id(e) in margins else e
        for e in episodes
    ]


def mirror(
    episodes: list[Episode],
    engine: Engine,
    *,
    gap_weight: NonNegative = 0.25,
    head_learning_rate: NonNegative = 0.3,
) -> Loss:
    """-log sigmoid(v) + gap_weight (v - m)², v being the chosen side's lead in value.

    m is the policy's margin, as `implied` noted it. A side's value is its steps' mean.
    """
    readout_of(engine, "ranking")
    examples, marked = EncodedBatch(engine), list(preferences(episodes))
    found = [
        (examples.add_sides(p), p.chosen.meta[_MARGIN]) for p in marked if _MARGIN in p.chosen.meta
    ]
    if marked and not found:
        raise InputError("mirror needs the transform implied before it")
    better, worse, targets = examples.as_pairs(found)
    counts = examples.step_counts

    def of_values(values: Tensor) -> Measured:
        scores = sums(values, counts) / examples.column(counts)
        lead = scores.index_select(0, better) - scores.index_select(0, worse)
        gap = (lead - targets).square().mean()
        metrics = {"pair_accuracy": (lead > 0).float().mean(), "gap": gap}
        return pair_loss(lead).mean() + gap_weight * gap, metrics

    loss = BatchLoss(engine, list(map(at_end, examples.steps)), "values", of_values).loss()
    return examples.counted(of_head(loss, engine, head_learning_rate), len(better))
