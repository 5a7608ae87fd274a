"""The judges that ask a reward model."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from perstep.core.episode import Episode, Feedback
from perstep.core.errors import InputError
from perstep.core.loading import Location
from perstep.core.settings import ModelSettings
from perstep.engine.core import Engine
from perstep.judges.finding import Found
from perstep.judges.gaps import unscored
from perstep.judges.learned.aggregation import Aggregate, aggregated
from perstep.judges.learned.scoring import kind_of, step_scores
from perstep.judges.llm.client import JudgeClient
from perstep.judges.llm.summaries import summarised
from perstep.models.loading import open_model
from perstep.models.masking import masking
from perstep.models.reward_inputs import ModelInputs, at_each, open_reward, readout_of


def reward_model(
    episodes: list[Episode],
    engine: Engine | None = None,
    *,
    reward_model: Location | None = None,
    aggregate: Aggregate | None = None,
    rescale: bool = False,
    summary_model: Location | None = None,
    keep_credentials: bool | None = None,
) -> Iterator[Found]:
    """Score each step with a model that perstep trained, and each episode by its steps.

    `rescale` divides by the largest sum of scores still to come at any step, as PRIME does.
    With `summary_model`, a step is read after that model's summary of those before it.
    """
    engine = _opened(reward_model, engine)
    kind = kind_of(engine)
    if aggregate == "product" and not kind.odds:
        raise InputError("aggregate = 'product' needs a reward model that gives probabilities")
    chat = masking(open_model(str(summary_model)), keep_credentials) if summary_model else None
    writer = chat and JudgeClient(chat, "summary_model")
    rows = step_scores(engine, summarised(episodes, writer) if writer else episodes)
    if rescale:
        _rescale(rows)
    for episode, row in zip(episodes, rows, strict=True):
        if kind.odds and (wrong := [entry for entry in row if (entry.score or 0) < 0]):
            wrong[0].meta["shows"] = "cause"  # blame takes the first error, not what followed it
        yield from zip(episode.steps, row, strict=True)
        how = aggregate or kind.aggregate
        yield episode, Feedback(source="", score=_overall(row, how), meta={"aggregate": how})


def success_chance(
    episodes: list[Episode], engine: Engine, *, reward_model: Location | None = None
) -> Iterator[Found]:
    """Give a classifier's probability after each step as a value, so that its rises are paid."""
    readout_of(engine := _opened(reward_model, engine), "classifier")
    for episode, row in zip(episodes, step_scores(engine, episodes), strict=True):
        for step, said in zip(episode.steps, row, strict=True):
            value = {"kind": "value", "score": said.meta.get("probability")}
            yield step, said.model_copy(update=value)


def token_rewards(
    episodes: list[Episode], engine: Engine, *, reward_model: Location
) -> Iterator[Found]:
    """Score each of a step's n sampled tokens (2 p - 1) / n, p being its chance to be kept.

    Xu et al. 2024. The model, of the kind `tokens`, must have the policy's tokenizer.
    """
    readout_of(reward := open_reward(str(reward_model), engine), "tokens")
    if reward.tokenizer.get_vocab() != engine.tokenizer.get_vocab():
        raise InputError(f"token_rewards needs a model with the policy's tokens: {reward_model}")
    inputs, asked, unread = ModelInputs(reward), [], []
    for episode in episodes:
        for step, read in zip(episode.steps, inputs.of_steps(episode), strict=True):
            if read and step.tokens and step.tokens.action:
                asked.append((step, read.model_copy(update={"action": step.tokens.action})))
            else:
                unread.append(step)
    inputs.warn()
    logits = reward.scorer.values([at_each(tokens) for _, tokens in asked])
    chances = logits.cpu().double().sigmoid()
    rows = (2 * chances - 1).split([len(tokens.action) for _, tokens in asked])
    for (step, _), row in zip(asked, rows, strict=True):
        meta = {"by_token": (row / len(row)).tolist()}
        yield step, Feedback(source="", score=row.mean().item(), meta=meta)
    yield from unscored(unread, "token_rewards", "they are too long, or have no token ids")


def _opened(name: Location | None, engine: Engine | None) -> Engine:
    if engine is None:
        if not name:
            raise InputError("reward_model needs a local --model: the run that trained one")
        return open_reward(str(name), ModelSettings())
    is_another = name or not engine.readout
    return open_reward(str(name or engine.settings.model), engine) if is_another else engine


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
