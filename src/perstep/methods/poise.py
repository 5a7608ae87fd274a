"""POISE: a baseline from a linear probe on the policy's own hidden states."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from perstep import Episode, Feedback
from perstep.core import Count, Floats, signal
from perstep.credit import Batch, Credit, Pool, denoise, mean, number, ridge, total

if TYPE_CHECKING:
    from perstep.engine import Engine

PROBE = "hidden_probe"
WIDTH = 64  # a hidden state is projected to this many numbers, which each checkpoint keeps


def hidden_probe(
    episodes: list[Episode],
    engine: "Engine",
    memory: dict[str, Any],
    *,
    probe_episodes: Count = 512,
) -> Iterator[tuple[Episode, Feedback]]:
    """Predict from each episode's hidden states what another try at its task returns.

    The probe is a ridge regression on the last `probe_episodes` of earlier updates. Until it has
    any, an episode's own return is the prediction.
    """
    scored = [e for e in episodes if e.score is not None and e.steps and _has_tokens(e)]
    if not scored:
        return
    features, scores = _features(scored, engine), np.array([e.score for e in scored], float)
    past = np.array(memory.get(PROBE, []))
    values = _predicted(past[:, :-1], past[:, -1], features) if len(past) else scores
    rows = np.column_stack([features, _of_others(scores, number(e.group for e in scored))])
    memory[PROBE] = [*past.tolist(), *rows.round(4).tolist()][-probe_episodes:]
    for episode, value in zip(scored, values.tolist(), strict=True):
        yield episode, Feedback(source=PROBE, kind="value", score=value)


def poise(batch: Batch) -> Credit:
    """A = R - the mean of the probe's predictions from the group's other episodes.

    Choi et al. 2026, POISE. An episode's own states never enter its baseline, so nothing is biased.
    """
    has = batch.spread(signal(e, PROBE) is not None for e in batch.episodes) > 0
    batch = batch.where(has, f"a value from the judge {PROBE}")
    values = np.array([signal(e, PROBE) for e in batch.episodes], float)
    baseline = _of_others(values, batch.group[batch.first])[batch.episode]
    advantages = denoise(batch.score - baseline, np.abs(baseline))
    return Credit(batch, np.where(batch.has_peer, advantages, 0.0), batch.has_peer)


def _of_others(x: Floats, group: Pool) -> Floats:
    """Return the mean of the rest of each group. An episode that is alone has only its own."""
    others = total(np.ones(len(x)), group) - 1
    return np.where(others > 0, (total(x, group) - x) / np.maximum(others, 1), mean(x, group))


def _has_tokens(episode: Episode) -> bool:
    return all(step.tokens and step.tokens.context for step in episode.steps)


def _features(episodes: list[Episode], engine: "Engine") -> Floats:
    """Return the states at the end of the prompt and of the last action, and mean surprisal."""
    ids, surprisal = [], []
    for episode in episodes:
        tokens = [step.tokens for step in episode.steps if step.tokens]
        context, action = tokens[-1].keyed()
        ids += [tokens[0].keyed()[0], context + action]
        surprisal.append(-np.mean([p for own in tokens for p in own.logprobs or [0.0]]))
    hidden = engine.scorer.hidden_states(ids).cpu().float().numpy()
    projection = np.random.default_rng(0).normal(size=(hidden.shape[1], WIDTH))
    unit = hidden / np.linalg.norm(hidden, axis=1, keepdims=True)
    return np.column_stack([(unit @ projection).reshape(len(episodes), -1), surprisal])


def _predicted(features: Floats, targets: Floats, new: Floats) -> Floats:
    centre, scale = features.mean(0), features.std(0) + 1e-3
    x, y = (features - centre) / scale, targets - targets.mean()
    weights = ridge(x.T @ x, x.T @ y, float(y @ y), len(y) - 1)
    predicted = targets.mean() + (new - centre) / scale @ weights
    return np.asarray(predicted.clip(targets.min(), targets.max()))
