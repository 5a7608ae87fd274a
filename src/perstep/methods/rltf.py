"""RLTF's self-distillation: a later attempt as a policy-gradient example for the first."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Annotated, NamedTuple

from pydantic import Field

from perstep import Episode
from perstep.core import Metrics, Tokens, groups, played
from perstep.engine import Engine, ScoreRequest
from perstep.transforms import as_first, turn_score


def second_attempts(
    episodes: list[Episode],
    engine: Engine,
    *,
    retry_weight: Annotated[float, Field(ge=0)] = 0.1,
    min_logprob: Annotated[float, Field(le=0)] = -5.0,
) -> tuple[list[Episode], Metrics]:
    """Add each later attempt y as if it had been the first, with no feedback in its context.

    A token's advantage is retry_weight (score(y) - the group's mean first score), or 0 where its
    log-prob under the first prompt is below `min_logprob`. Those log-probs are its old ones too,
    so its ratio starts at 1.
    """
    retries, made, unlikely = list(_retries(episodes)), [], 0
    scored = _logprobs(engine, [retry.tokens for retry in retries])
    for (example, tokens, gain), old in zip(retries, scored, strict=True):
        example.steps[0].advantage = advantage = retry_weight * gain
        advantages = [advantage if p >= min_logprob else 0.0 for p in old]
        changes = {"logprobs": old, "advantages": advantages, "version": engine.version}
        example.steps[0].tokens = tokens.model_copy(update=changes)
        unlikely += sum(p < min_logprob for p in old)
        made.append(example)
    return episodes + made, {"unlikely_tokens": unlikely}


class _Retry(NamedTuple):
    episode: Episode
    tokens: Tokens
    gain: float


def _retries(episodes: list[Episode]) -> Iterator[_Retry]:
    """The baseline is of first attempts, so a signal is left even if every retry succeeds."""
    for group in groups(played(episodes)):
        baseline = fmean(turn_score(episode.steps[0]) for episode in group)
        for episode in group:
            for step in episode.steps[max(1, episode.shared) :]:
                if (first := episode.steps[0].tokens) and step.tokens and step.train:
                    tokens = step.tokens.model_copy(
                        update={"context": first.context, "media": first.media}
                    )
                    example = as_first(episode, step)
                    yield _Retry(example, tokens, turn_score(step) - baseline)


def _logprobs(engine: Engine, actions: Sequence[Tokens]) -> Iterator[list[float]]:
    """Yield each action's log-probs, as it would be sampled now. A forced token's is 0."""
    requests = list(map(_request, actions))
    scored = iter(engine.scorer.logprobs(requests).tolist())
    for request in requests:
        chosen = set(request.decisions())
        yield [next(scored) if i in chosen else 0.0 for i in range(len(request.action))]


def _request(tokens: Tokens) -> ScoreRequest:
    return ScoreRequest.of(*tokens.keyed(), tokens.allowed, tokens.temperature)
