"""Estimators that make step rewards by a rule of their own, and pass them through GAE."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from perstep import steps
from perstep.credit.batch import Batch, Floats
from perstep.credit.operations import Fraction, discount, total
from perstep.credit.result import Credit
from perstep.credit.signals import column, complete, read_signal
from perstep.credit.states import StateKey
from perstep.credit.value import turn_advantages, turn_credit, with_values
from perstep.episode import Step, canonical, text_of


def steptool(
    batch: Batch,
    *,
    bonus: float = 0.5,
    gamma: Fraction = 0.99,
    lam: Fraction = 1.0,
    whiten: bool = True,
    value: str = "value",
    signal: str | None = None,
    missing: float | None = 0.0,
) -> Credit:
    """r_t gains the step's judged contribution, and `bonus` if it made calls and all succeeded.

    StepTool. Their code multiplies each score by the number of scores after it; this does not.
    """
    batch, _, _, reward = read_signal(batch, signal, missing, usual=("contribution",))
    worked = column(batch, lambda step: bool(steps.calls(step)) and _executed(step))
    return turn_advantages(batch, reward + bonus * worked, value, gamma, lam, whiten)


def spa(
    batch: Batch,
    *,
    bonus: float = 0.5,
    gamma: Fraction = 0.99,
    lam: Fraction = 0.95,
    whiten: bool = True,
    value: str = "value",
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """r_t = the step's predicted progress, plus `bonus` if it could be executed or is the last.

    SPA-RL. Progress should sum to the return. Whatever it misses is paid at the last step, so a
    poor estimator cannot change which episodes are best.
    """
    batch, progress, _, _ = read_signal(batch, signal, missing, usual=("progress",))
    missed = batch.last * total(batch.reward - progress, batch.episode)
    reward = progress + missed + bonus * np.maximum(column(batch, _executed), batch.last)
    return turn_advantages(batch, reward, value, gamma, lam, whiten)


def stepsearch(
    batch: Batch,
    *,
    step_weight: float = 0.6,
    gamma: Fraction = 1.0,
    lam: Fraction = 1.0,
    whiten: bool = True,
    value: str = "value",
) -> Credit:
    """r_t gains step_weight (mean_j max(c_tj - M_j, 0) - the share of passages seen before).

    StepSearch. c_tj is the best TF-IDF cosine of the step's passages with the j-th of
    `reference["passages"]`, and M_j the best of earlier steps.
    """
    pairs = zip(batch.paths, batch.episodes, strict=True)
    paid = [list(_search_rewards(path, _gold(episode.reference))) for path, episode in pairs]
    found = np.array([paid[i][t] for i, t in zip(batch.episode, batch.turn, strict=True)])
    batch, found = complete(batch, found, "a list reference['passages']")
    return turn_advantages(batch, batch.reward + step_weight * found, value, gamma, lam, whiten)


def gigppo(
    batch: Batch,
    *,
    peer_weight: Fraction = 0.5,
    gamma: Fraction = 0.95,
    lam: Fraction = 0.95,
    whiten: bool = True,
    value: str = "value",
    state_key: StateKey = None,
    signal: str | None = None,
    missing: float | None = None,
) -> Credit:
    """GAE on V + peer_weight (the mean return of other episodes from this state - V).

    Our reading of GiGPPO, whose critic is given those returns as an input.
    """
    batch, _, _, reward = read_signal(batch, signal, missing)
    batch, reward, values = with_values(batch, reward, value)
    state = batch.keyed(state_key).state
    own = batch.pool(zip(batch.episode.tolist(), state.tolist(), strict=True))
    returns, ones = discount(reward, gamma, batch), np.ones(len(batch))
    earned, visits = (total(x, state) - total(x, own) for x in (returns, ones))
    values = values + peer_weight * (earned - visits * values) / np.maximum(visits, 1)
    return turn_credit(batch, reward, values, gamma, lam, whiten)


def _executed(step: Step) -> bool:
    return step.meta.get("valid") is not False and not steps.errors(step)


def _gold(reference: Any) -> list[str]:
    return _texts(reference.get("passages")) if isinstance(reference, dict) else []


def _texts(listed: Any) -> list[str]:
    return list(map(canonical, listed)) if isinstance(listed, list) else []


def _search_rewards(path: Sequence[Step], gold: list[str]) -> Iterator[float]:
    best, seen = np.zeros(len(gold)), set[str]()
    for step in path:
        found = _retrieved(step)
        if not gold or not found:
            yield 0.0 if gold else np.nan
            continue
        gains = np.maximum(_cosines(gold, found).max(1) - best, 0)
        yield gains.mean() - sum(passage in seen for passage in found) / len(found)
        best, seen = best + gains, seen.union(found)


def _retrieved(step: Step) -> list[str]:
    """Return `meta["passages"]`, or else the paragraphs of the tool results that are no errors."""
    if "passages" in step.meta:
        return _texts(step.meta["passages"])
    seen = steps.observation_messages(step)
    results = (text_of(m) for m in seen if m.get("role") == "tool" and not steps.is_error(m))
    return [p.strip() for text in results for p in text.split("\n\n") if p.strip()]


def _cosines(gold: list[str], found: list[str]) -> Floats:
    """Weigh a word by its count, times 1 + log((1 + texts) / (1 + texts that have it))."""
    bags = [Counter(re.findall(r"\w+", text.casefold())) for text in (*gold, *found)]
    words = sorted(set().union(*bags))
    counts = np.array([[bag[word] for word in words] for bag in bags], dtype=np.float64)
    weights = counts * (1 + np.log((1 + len(bags)) / (1 + (counts > 0).sum(0))))
    units: Floats = weights / np.maximum(np.linalg.norm(weights, axis=1, keepdims=True), 1)
    return units[: len(gold)] @ units[len(gold) :].T
