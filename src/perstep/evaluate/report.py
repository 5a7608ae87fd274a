"""Everything that one log says about an agent."""

from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from perstep.core.episode import Episode, canonical
from perstep.core.errors import InputError
from perstep.core.selecting import may_be_feedback, slicer
from perstep.core.settings import Count
from perstep.evaluate.arena import Arena, arena, compared
from perstep.evaluate.autocorrelation import TurnTest, turn_test
from perstep.evaluate.calibration import Calibration, calibration
from perstep.evaluate.facts import Facts, gather
from perstep.evaluate.intervals import Floats, Interval, mean, rate, task_mean, task_weights
from perstep.evaluate.slices import Slice, slices
from perstep.evaluate.success import SPENT
from perstep.evaluate.trials import pass_at_k, pass_hat_k, usual_ks
from perstep.evaluate.turns import ByTurn, by_turn, scores_of
from perstep.formats.reading import ReadSettings

_Counts = Annotated[tuple[Count, ...], BeforeValidator(lambda v: [v] if np.isscalar(v) else v)]
_Amount = Annotated[float, Field(ge=0)]


def _names(given: Any) -> list[str]:
    return [canonical(name) for name in (given if isinstance(given, list | tuple) else [given])]


def _rising(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] >= ends[1]:
        raise ValueError("give the lower end first, as in [-1, 1]")
    return ends


class EvalSettings(ReadSettings):
    """The settings of `perstep eval`."""

    k: _Counts = ()
    signal: str | None = None
    passing: float = 1.0
    by: str | None = None
    comparisons: str | None = None
    solved: str | None = None
    confidence: str | None = None
    confidence_range: Annotated[tuple[float, float], AfterValidator(_rising)] = (0, 1)
    metric: str | None = None
    truth: str | None = None
    bins: int = Field(5, ge=1, le=100)
    tolerance: _Amount = 0.0
    return_tolerance: _Amount | None = None
    min_success: float | None = Field(None, ge=0, le=1)
    min_return: float | None = None
    max_crashes: int | None = Field(None, ge=0)
    must_pass: Annotated[tuple[str, ...], BeforeValidator(_names)] = ()
    max_cost: _Amount | None = None
    prices: tuple[_Amount, _Amount] | None = None
    seed: int = Field(0, ge=0)

    @property
    def reads_feedback(self) -> bool:
        """Whether feedback matters, so that the copies of an episode must be merged."""
        if self.by and may_be_feedback(self.by):
            return True
        return any((self.signal, self.comparisons, self.solved, self.confidence, self.metric))


class Spread(BaseModel):
    """A number that each episode has, over the episodes where it is known."""

    mean: float
    median: float
    max: float
    total: float
    episodes: int


class RewardMean(BaseModel):
    """One of several rewards, before its weight, over the episodes to which it applied."""

    mean: float
    interval: Interval
    episodes: int


class Recovery(BaseModel):
    """What follows an error: the next attempt, and the end of the episode."""

    episodes: int
    success: float | None
    success_interval: Interval
    success_without_errors: float | None
    retries: int
    retries_without_error: int


class Spent(BaseModel):
    """The mean of what searches spent on an episode, and how often their budget ran out."""

    tokens: float
    judge_tokens: float
    calls: float
    seconds: float
    ran_out: int

    def __str__(self) -> str:
        judge = f" ({self.judge_tokens:,.0f} the judge's)" * bool(self.judge_tokens)
        ran_out = f"; the budget ended {self.ran_out:,} searches" * bool(self.ran_out)
        return f"{self.tokens:,.0f} tokens{judge} and {self.calls:,.0f} calls an episode{ran_out}"


class Report(BaseModel):
    """What `perstep eval --json` prints. The docs define each key."""

    episodes: int
    tasks: int
    scored: int
    unscored: int
    failed: int
    truncated: int
    branches: int
    success: float | None
    success_interval: Interval
    graded: bool
    mean_return: float | None
    mean_return_interval: Interval | None
    rewards: dict[str, RewardMean]
    outcome: Spread | None
    trials: tuple[int, int]
    tasks_always: int
    tasks_sometimes: int
    tasks_never: int
    pass_at_k: dict[int, float]
    pass_at_k_interval: dict[int, Interval]
    pass_hat_k: dict[int, float]
    pass_hat_k_interval: dict[int, Interval]
    tasks_with_k: dict[int, int]
    success_by_turn: dict[int, float]
    mrr: float | None
    mrr_interval: Interval
    recall: float | None
    mrr_after_first: float | None
    recall_after_first: float | None
    steps: int
    turns: Spread | None
    turns_of_successes: Spread | None
    turns_of_failures: Spread | None
    input_tokens: Spread | None
    output_tokens: Spread | None
    cost: Spread | None
    without_cost: int
    search: Spent | None
    tool_calls: int
    tool_errors: int
    calls_by_tool: dict[str, int]
    errors_by_tool: dict[str, int]
    recovery: Recovery | None
    calibration: Calibration | None
    turn_test: TurnTest | None
    by_turn: ByTurn | None
    slices: list[Slice] | None
    without_slice: int
    arena: Arena | None

    @property
    def by_return(self) -> bool:
        """Whether the return leads, since success is not defined."""
        return self.success is None and self.mean_return is not None

    @property
    def is_empty(self) -> bool:
        """Whether nothing was scored: by an outcome, a signal or a comparison."""
        return not any((self.scored, self.calibration, self.turn_test, self.by_turn, self.arena))


def facts_of(episodes: Iterable[Episode], settings: EvalSettings) -> Facts:
    """Keep what these settings need of the episodes."""
    names = list(filter(None, (settings.confidence, settings.metric)))
    if settings.truth and not (names or settings.comparisons):
        raise InputError(
            "truth is compared with a confidence, a metric or comparisons: set one of those too"
        )
    if settings.truth and names:
        names.append(settings.truth)
    slices_of = slicer(settings.by) if settings.by else None

    def note(facts: Facts, episode: Episode) -> None:
        if settings.signal:
            facts.scores.append(scores_of(episode, settings.signal))
        if slices_of:
            facts.slices.append(slices_of(episode))
        if settings.comparisons:
            facts.compared.append(compared(episode, (settings.comparisons, settings.truth)))

    return gather(episodes, names, settings.solved, settings.prices, note)


def report(facts: Facts, settings: EvalSettings) -> Report:
    """Measure a log. Episodes that broke or have no outcome enter no rate of success."""
    has_verdict, name = ~np.isnan(facts["success"]), settings.confidence
    success = rate(facts["success"][has_verdict], facts["task"][has_verdict])
    scored = ~np.isnan(facts["return"]) if facts.by_return else has_verdict
    return Report(
        episodes=len(scored),
        tasks=len(facts.tasks),
        scored=scored.sum(),
        unscored=(~scored).sum() - facts.statuses["failed"],
        failed=facts.statuses["failed"],
        truncated=facts.statuses["truncated"],
        branches=np.count_nonzero(facts["shared"]),
        success=success.value,
        success_interval=success.interval,
        rewards={name: _reward_mean(np.asarray(own)) for name, own in facts.parts.items()},
        outcome=_spread(facts["outcome"]),
        **_returns(facts),
        **_by_trial(facts, settings.k),
        **_by_turn(facts),
        **_effort(facts),
        search=spent_by(facts),
        recovery=_recovery(facts),
        calibration=calibration(
            facts, name, settings.truth, settings.bins, settings.seed, settings.confidence_range
        )
        if name
        else None,
        turn_test=_turn_test(facts, settings) if settings.metric else None,
        by_turn=_signal_by_turn(facts, settings) if settings.signal else None,
        slices=_slices(facts, settings) if settings.by else None,
        without_slice=sum(not names for names in facts.slices),
        arena=arena(facts.compared, facts.slices, facts["task"], source, settings.truth)
        if (source := settings.comparisons)
        else None,
    )


def spent_by(facts: Facts) -> Spent | None:
    """Return what the log's searches spent, if it has any."""
    known = ~np.isnan([facts[f"search_{name}"] for name in SPENT]).any(axis=0)
    if not known.any():
        return None
    means = {name: facts[f"search_{name}"][known].mean() for name in SPENT}
    return Spent(**means | {"ran_out": int(facts["search_ran_out"][known].sum())})


def _returns(facts: Facts) -> dict[str, Any]:
    """Return the mean return, and its interval where it says more than success does."""
    spread, interval = _spread(facts["return"]), None
    known = facts.rows[~np.isnan(facts["return"])]
    if spread and spread.episodes > 1 and facts.is_graded:
        interval = mean(known["return"], known["task"]).interval
    return {
        "graded": facts.is_graded,
        "mean_return": task_mean(known["return"], known["task"]),
        "mean_return_interval": interval,
    }


def _reward_mean(pairs: Floats) -> RewardMean:
    found = mean(pairs[1::2], pairs[::2].astype(int))
    return RewardMean(mean=found.value, interval=found.interval, episodes=len(pairs) // 2)


def _by_trial(facts: Facts, ks: Iterable[int]) -> dict[str, Any]:
    """Return pass@k and pass^k, each over the tasks that have k scored trials."""
    trials, wins = facts.tally()
    trials, wins = trials[trials > 0], wins[trials > 0]
    ks, most = sorted(set(ks)) or usual_ks(trials), trials.max(initial=0)
    if ks and facts.by_return:
        raise InputError("setting k is for pass@k, and this log's rewards define no success")
    if ks and ks[-1] > most:
        raise InputError(f"setting k is {ks[-1]}, but no task has more than {most} scored trials")
    able = {k: np.flatnonzero(trials >= k) for k in ks}
    found: dict[str, Any] = {
        "trials": (trials.min(initial=most), most),
        "tasks_always": np.sum(wins == trials),
        "tasks_sometimes": np.sum((wins > 0) & (wins < trials)),
        "tasks_never": np.sum(wins == 0),
        "tasks_with_k": {k: len(tasks) for k, tasks in able.items()},
    }
    for name, chance in (("pass_at_k", pass_at_k), ("pass_hat_k", pass_hat_k)):
        rates = {k: rate(chance(trials[t], wins[t], k), t, trials[t]) for k, t in able.items()}
        found[name] = {k: estimate.value for k, estimate in rates.items()}
        found[f"{name}_interval"] = {k: estimate.interval for k, estimate in rates.items()}
    return found


def _by_turn(facts: Facts) -> dict[str, Any]:
    """Return the share solved by each turn, and ConvCodeWorld's MRR: the mean of 1/turn, or 0."""
    known = ~np.isnan(facts["solved"])
    turn, task = facts["solved"][known], facts["task"][known]
    ever, again = np.isfinite(turn), turn > 1
    longest = facts["turns"][known].max(initial=0)
    solved = np.bincount(turn[ever].astype(int), task_weights(task)[ever], longest + 1)
    share = np.minimum(solved[1:].cumsum() / len(np.unique(task)), 1)
    mrr = rate(1 / turn, task)
    return {
        "success_by_turn": dict(enumerate(share.tolist(), 1)),
        "mrr": mrr.value,
        "mrr_interval": mrr.interval,
        "recall": task_mean(ever, task),
        "mrr_after_first": task_mean(1 / turn[again], task[again]),
        "recall_after_first": task_mean(ever[again], task[again]),
    }


def _effort(facts: Facts) -> dict[str, Any]:
    return {
        "steps": facts["steps"].sum(),
        "turns": _spread(facts["turns"]),
        "turns_of_successes": _spread(facts["turns"][facts["success"] == 1]),
        "turns_of_failures": _spread(facts["turns"][facts["success"] == 0]),
        "input_tokens": _spread(facts["input_tokens"]),
        "output_tokens": _spread(facts["output_tokens"]),
        "cost": _spread(np.asarray(facts.costs)),
        "without_cost": np.isnan(facts.costs).sum(),
        "tool_calls": facts["calls"].sum(),
        "tool_errors": facts["errors"].sum(),
        "calls_by_tool": dict(facts.calls_by_tool.most_common()),
        "errors_by_tool": dict(facts.errors_by_tool.most_common()),
    }


def _recovery(facts: Facts) -> Recovery | None:
    erred, scored = facts["errors"] > 0, ~np.isnan(facts["success"])
    if not erred.any():
        return None
    success = rate(facts["success"][erred & scored], facts["task"][erred & scored])
    clean = ~erred & scored
    return Recovery(
        episodes=erred.sum(),
        success=success.value,
        success_interval=success.interval,
        success_without_errors=task_mean(facts["success"][clean], facts["task"][clean]),
        retries=facts["retries"].sum(),
        retries_without_error=facts["recoveries"].sum(),
    )


def _turn_test(facts: Facts, settings: EvalSettings) -> TurnTest:
    label, episode = np.heaviside(facts.step_values(settings.truth), 0), facts.step_episodes()
    metric = facts.step_values(settings.metric)
    return turn_test(metric, label, episode, facts["task"][episode], settings.seed)


def _signal_by_turn(facts: Facts, settings: EvalSettings) -> ByTurn:
    if not any(own.by_turn for own in facts.scores):
        raise InputError(
            f"no step or episode has the signal {settings.signal!r}: name `reward`, a source of "
            "feedback, or a number in `meta`"
        )
    return by_turn(facts.scores, facts["task"], settings.passing)


def _slices(facts: Facts, settings: EvalSettings) -> list[Slice]:
    if not any(facts.slices):
        raise InputError(
            f"no episode has a value for by={settings.by}: name one of the keys that "
            "`perstep describe LOG` lists, or a function as file.py:name"
        )
    signal = np.array([own.mean for own in facts.scores] or [np.nan] * len(facts.slices))
    return slices(facts.slices, facts["task"], facts["success"], facts["return"], signal)


def _spread(values: Floats) -> Spread | None:
    if not (known := values[~np.isnan(values)]).size:
        return None
    if (largest := np.abs(known).max()) > np.finfo(float).max / len(known):
        raise InputError(f"an outcome of size {largest:.3g} is too large to add up")
    return Spread(
        mean=known.mean(),
        median=np.median(known),
        max=known.max(),
        total=known.sum(),
        episodes=len(known),
    )
