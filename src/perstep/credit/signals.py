"""Reading signals and values into columns. An episode that lacks one is counted and left out."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from perstep.core import steps
from perstep.core.arrays import Floats
from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError, log
from perstep.core.steps import token_count
from perstep.credit.batch import Batch
from perstep.credit.operations import carry


class Signal(NamedTuple):
    """A number for each step of the episodes that have it.

    Attributes:
        outcome: What the episode earned besides: its return, less the rewards if x is those.
        reward: All that a step earned: its reward, x if that is another, and last the outcome.
    """

    batch: Batch
    x: Floats
    outcome: Floats
    reward: Floats


def read_signal(
    batch: Batch,
    signal: str | None,
    missing: float | None = None,
    *,
    usual: tuple[str, ...] = (),
    on_last: bool = True,
) -> Signal:
    """Read `signal`, or else the first `usual` one that the log has, or else the step rewards.

    `missing` stands in at steps that have none, unless no step has any or a judge lost its verdict
    there. Without `on_last`, an episode's last step need not have one.
    """
    name = signal_name(batch, signal, usual)
    x = column(batch, lambda step: steps.signal(step, name))
    if missing is not None and not np.isnan(x).all():
        lost = column(batch, lambda step: steps.is_missing(step, name)) > 0
        x = np.where(np.isnan(x) & ~lost, missing, x)
    if not on_last:
        x = np.where(batch.last & np.isnan(x), 0.0, x)
    can_fill = missing is None and not np.isnan(x).all()
    where = " on some step ('missing' fills gaps)" if can_fill else ""
    batch, x = complete(batch, x, f"the signal {name!r}{where}")
    if name == "reward":
        return Signal(batch, x, batch.outcome, batch.reward)
    return Signal(batch, x, batch.score, batch.reward + x)


def has_turn_scores(batch: Batch) -> bool:
    """Say whether any step has a `turn_score`."""
    return any(steps.signal(step, "turn_score") is not None for step in batch.steps)


def read_turn_scores(batch: Batch, signal: str | None, missing: float | None) -> Signal:
    """Read how good each turn was, for tasks that score every turn on one scale.

    That is `turn_score` if the log has it, or else the reward. An environment that gives no outcome
    has its last reward moved there, so a last step with no reward of its own is worth the outcome.
    """
    signal = signal or ("turn_score" if has_turn_scores(batch) else None)
    read = read_signal(batch, name := signal_name(batch, signal), missing)
    moved = (read.x == 0) & (name == "reward")
    return read._replace(x=np.where(moved, read.reward, read.x))


def read_potential(
    batch: Batch,
    signal: str | None,
    *,
    usual: tuple[str, ...] = ("answer_logprob",),
    floor: float = -math.inf,
    on_last: bool = True,
) -> tuple[Signal, Floats]:
    """Read a potential such as an answer's log-likelihood: its rise at each step, and its start.

    It is given after each step, and before the first on the episode, and is kept softly above
    `floor`. If the log has none, the step rewards are its rises.
    """
    name = signal_name(batch, signal, usual)
    if name == "reward":
        read = read_signal(batch, name)
        return read, carry(read.x, np.where(batch.first, 0.0, 1.0)) - read.x

    def level(of: Step | Episode) -> float | None:
        given = steps.signal(of, name)
        opening = given is None and isinstance(of, Episode)
        given = steps.signal(of, "initial_logprob") if opening else given
        return None if given is None else float(np.logaddexp(given, floor))

    before = _before(batch, level)
    rise = np.where(batch.last & (not on_last), 0.0 * before, column(batch, level) - before)
    what = f"the potential {name!r} on some step, or its start on the episode"
    batch, both = complete(batch, np.stack([rise, before], axis=1), what)
    return Signal(batch, both[:, 0], batch.score, batch.reward + both[:, 0]), both[:, 1]


def values_before(batch: Batch, name: str) -> Floats:
    """Return the value before each step, or NaN.

    Feedback from the source `name` is the value after its step, or on an episode at the start.
    A number in a step's `meta` is the value before it.
    """

    def after(of: Step | Episode) -> float | None:
        given = [f.score for f in of.feedback if f.source == name and f.score is not None]
        return math.fsum(given) / len(given) if given else None

    judged = _before(batch, after)
    return np.where(np.isnan(judged), column(batch, lambda s: _number(s.meta.get(name))), judged)


def token_values(step: Step, name: str) -> list[float] | None:
    """Return the value before each token: `values` in the meta of a step's feedback, or its own."""
    holders = [*(f.meta for f in step.feedback if f.source == name), step.meta]
    values = next((meta["values"] for meta in holders if meta.get("values")), None)
    if not isinstance(values, list) or None in map(_number, values):
        return None
    if token_count(step) not in (None, len(values)):
        raise InputError(f"a step has {len(values)} values for {token_count(step)} action tokens")
    return values


def column(batch: Batch, read: Callable[[Step], float | None]) -> Floats:
    """Return a number for each step, with NaN for None."""
    return np.array([read(step) for step in batch.steps], dtype=np.float64)


def complete(batch: Batch, x: Floats, what: str) -> tuple[Batch, Floats]:
    """Return the episodes with no NaN in their rows of x, and those rows."""
    has = ~np.isnan(x if x.ndim == 1 else x.sum(axis=1))
    return batch.where(has, what), x[~np.isin(batch.episode, batch.episode[~has])]


def signal_name(batch: Batch, signal: str | None, usual: tuple[str, ...] = ()) -> str:
    """Return the name to read. Of `a,b`, or with no signal of `usual`, it is the first present."""
    if signal and "," not in signal:
        return signal
    return _first_present(batch, steps.listed(signal or usual))


def _first_present(batch: Batch, names: Sequence[str]) -> str:
    """A judge that lost all its verdicts was there all the same, and nothing takes its place."""

    def has(step: Step, name: str) -> bool:
        return steps.signal(step, name) is not None or steps.is_missing(step, name)

    present = (name for name in names if any(has(step, name) for step in batch.steps))
    if (name := next(present, None)) is None and names and len(batch):
        log.warning(
            "No step has the signal %r, which a judge or the environment must give. Step rewards "
            "stand in for it; if that is meant, set signal=reward.",
            names[0],
        )
    return name or "reward"


def _before(batch: Batch, read: Callable[[Step | Episode], float | None]) -> Floats:
    """Read the step before each, or its original if that is a bare copy, or first the episode."""

    def previous(i: int, turn: int) -> float | None:
        if turn == 0:
            return read(batch.episodes[i])
        given = read(batch.episodes[i].steps[turn - 1])
        return read(batch.paths[i][turn - 1]) if given is None else given

    rows = map(previous, batch.episode.tolist(), batch.turn.tolist())
    return np.array(list(rows), dtype=np.float64)


def _number(value: Any) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
