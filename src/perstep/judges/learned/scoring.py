"""A reward model's score for each step, whatever its kind."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from statistics import fmean
from typing import NamedTuple, TypeAlias

from perstep.core.console import progress
from perstep.core.decision import decisions
from perstep.core.episode import Episode, Feedback, Step, Tokens
from perstep.engine.core import Engine
from perstep.judges.learned.aggregation import Aggregate
from perstep.judges.learned.generative import GenerativeJudge
from perstep.judges.llm.answers import verdict
from perstep.models.reward_inputs import (
    ModelInputs,
    at_each,
    at_end,
    likelihood_request,
    readout_of,
    reference_logprobs,
)

_TOGETHER = 64  # episodes whose ids are in memory at once

_Read: TypeAlias = Callable[[Engine, Sequence[Tokens]], list[Feedback]]


class Kind(NamedTuple):
    """What scores the steps of some episodes, in order, and how those make an episode's score.

    With `odds`, a score is 2p - 1 for a probability p.
    """

    score: Callable[[Engine, Sequence[Episode]], Iterator[Feedback]]
    aggregate: Aggregate
    odds: bool = False


def step_scores(engine: Engine, episodes: Sequence[Episode]) -> list[list[Feedback]]:
    """Return feedback for each step of each episode. It has no score if the step is too long."""
    kind, rows = kind_of(engine), list[list[Feedback]]()
    starts = range(0, len(episodes), _TOGETHER)
    with progress("Scoring steps", len(starts)) as advance:
        for some in (episodes[start : start + _TOGETHER] for start in starts):
            scores = kind.score(engine, some)
            rows += [list(islice(scores, len(episode.steps))) for episode in some]
            advance()
    return rows


def kind_of(engine: Engine) -> Kind:
    return KINDS[readout_of(engine, *KINDS).kind]


def _from_ids(read: _Read, engine: Engine, episodes: Sequence[Episode]) -> Iterator[Feedback]:
    inputs = ModelInputs(engine)
    steps = [tokens for episode in episodes for tokens in inputs.of_steps(episode)]
    inputs.warn()
    scores = iter(read(engine, [tokens for tokens in steps if tokens]))
    return (next(scores) if tokens else verdict(None, missing="too long") for tokens in steps)


def _probabilities(engine: Engine, steps: Sequence[Tokens]) -> list[Feedback]:
    chances = engine.scorer.values(list(map(at_end, steps))).cpu().double().sigmoid()
    return [verdict(2 * p - 1, probability=p) for p in chances.tolist()]


def _outputs(engine: Engine, steps: Sequence[Tokens]) -> list[Feedback]:
    return list(map(verdict, engine.scorer.values(list(map(at_end, steps))).tolist()))


def _worst_tokens(engine: Engine, steps: Sequence[Tokens]) -> list[Feedback]:
    chances = engine.scorer.values(list(map(at_each, steps))).cpu().double().sigmoid()
    rows = _by_step((2 * chances - 1).tolist(), steps)
    pieces = (engine.tokenizer.batch_decode([[i] for i in tokens.action]) for tokens in steps)
    return [
        verdict(min(row), tokens=texts, token_scores=row)
        for row, texts in zip(rows, pieces, strict=True)
    ]


def _log_ratios(engine: Engine, steps: Sequence[Tokens]) -> list[Feedback]:
    """r = beta Σ log(p / p_ref) over the step's tokens. Yuan et al. 2024, Implicit PRM."""
    readout, requests = readout_of(engine, "implicit"), list(map(likelihood_request, steps))
    ratios = engine.scorer.logprobs(requests) - reference_logprobs(engine, requests)
    rows = _by_step(ratios.tolist(), steps)
    return [verdict(readout.beta * (fmean(row) if readout.average else sum(row))) for row in rows]


def _verdicts(engine: Engine, episodes: Sequence[Episode]) -> Iterator[Feedback]:
    examiner = GenerativeJudge(engine)
    prompts = [examiner.prompt(step) for episode in episodes for step in decisions(episode)]
    answers = examiner.expected([prompt for prompt in prompts if prompt])
    engine.sampler.reset()  # what is sampled next must not depend on what was scored
    scores = (Feedback(source="", score=score, text=text) for score, text in answers)
    return (next(scores) if prompt else verdict(None, missing="too long") for prompt in prompts)


def _by_step(values: list[float], steps: Sequence[Tokens]) -> list[list[float]]:
    flat = iter(values)
    return [list(islice(flat, len(tokens.action))) for tokens in steps]


KINDS = {
    "classifier": Kind(partial(_from_ids, _probabilities), "min", odds=True),
    "ranking": Kind(partial(_from_ids, _outputs), "mean"),
    "share": Kind(partial(_from_ids, _outputs), "sum"),
    "implicit": Kind(partial(_from_ids, _log_ratios), "sum"),
    "verdict": Kind(_verdicts, "min", odds=True),
    "gain": Kind(_verdicts, "sum"),
    "tokens": Kind(partial(_from_ids, _worst_tokens), "min", odds=True),
}


def mean_logprob(episodes: list[Episode], engine: Engine) -> Iterator[tuple[Episode | Step, float]]:
    """Score each step by the mean log-prob of its tokens, and an episode by its steps' mean."""
    inputs = ModelInputs(engine)
    encoded = [list(zip(e.steps, inputs.of_steps(e), strict=True)) for e in episodes]
    requests = [likelihood_request(tokens) for steps in encoded for _, tokens in steps if tokens]
    runs = iter(engine.scorer.logprobs(requests).split([len(r.action) for r in requests]))
    for episode, steps in zip(episodes, encoded, strict=True):
        scored = [(step, next(runs).mean().item()) for step, tokens in steps if tokens]
        yield from scored
        yield from [(episode, fmean(score for _, score in scored))] if scored else ()
