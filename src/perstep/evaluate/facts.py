"""A log boiled down to a row of numbers for each episode, as it streams past."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from perstep.core.episode import Episode, Message, Step, text_of, valid_text
from perstep.core.errors import InputError, unknown
from perstep.core.steps import Call, calls, signal, tool_errors
from perstep.evaluate.arena import Compared
from perstep.evaluate.change import Trials
from perstep.evaluate.cost import cost, tokens
from perstep.evaluate.intervals import Floats, Ints
from perstep.evaluate.success import (
    SPENT,
    is_dense,
    is_stated,
    opening_digests,
    parts_of,
    results,
    return_leads,
    searched,
    task_of,
    verdict,
)
from perstep.evaluate.turns import Scores, turn_numbers

DIGEST_NAME = re.compile(r"(held-out/)?task-[0-9a-f]{12}")  # of a task that has no id

# What is unknown is NaN. `solved` is a turn, from 1, and infinite if there is none.
_NUMBERS = "success outcome return solved input_tokens output_tokens".split()
_NUMBERS += [f"search_{name}" for name in SPENT]
_COUNTS = "task shared steps turns calls errors retries recoveries dense stated".split()
_COUNTS += ["opening", "request"]
_ROW = np.dtype([(name, float) for name in _NUMBERS] + [(name, np.intp) for name in _COUNTS])


@dataclass
class Facts:
    """The columns of a log. Steps that a branch copied from its parent are in none of them."""

    rows: NDArray[np.void] = field(default_factory=lambda: np.empty(0, _ROW))
    tasks: dict[str | int, int] = field(default_factory=dict)
    requests: dict[str, str] = field(default_factory=dict)
    """How each task opens whose name is a digest, and so tells a reader nothing."""
    statuses: Counter[str] = field(default_factory=Counter)
    calls_by_tool: Counter[str] = field(default_factory=Counter)
    errors_by_tool: Counter[str] = field(default_factory=Counter)
    signals: dict[str, "array[float]"] = field(default_factory=dict)
    costs: "array[float]" = field(default_factory=lambda: array("d"))
    """Of each episode that has steps of its own or a cost, with those that a search dropped."""
    parts: dict[str, "array[float]"] = field(default_factory=dict)
    """For each reward, the number of a task and a score, in turn."""
    scores: list[Scores] = field(default_factory=list)
    slices: list[list[str]] = field(default_factory=list)
    compared: list[Compared] = field(default_factory=list)
    """These three have an item for each row, if the settings ask for them."""

    def __getitem__(self, column: str) -> NDArray[Any]:
        return self.rows[column]

    @property
    def by_return(self) -> bool:
        """Whether the return leads, since success is not defined."""
        return return_leads(bool(self["dense"].any()), bool(self["stated"].any()))

    @property
    def is_graded(self) -> bool:
        """Whether some return is other than the 0 or 1 of its episode's success."""
        return bool(np.any(~np.isnan(self["return"]) & (self["return"] != self["success"])))

    def tally(self) -> tuple[Ints, Ints]:
        """Return each task's number of scored trials, and of successes."""
        chosen = ~np.isnan(self["success"]), self["success"] == 1
        trials, wins = (np.bincount(self["task"][c], minlength=len(self.tasks)) for c in chosen)
        return trials, wins

    def trials(self, values: Floats) -> Trials:
        """Sum up a value of each episode by task."""
        return Trials.of(values, self["task"], len(self.tasks))

    def greatest(self, values: Ints) -> Ints:
        """Return each task's greatest value, of values that are 0 or more."""
        found = np.zeros(len(self.tasks), np.intp)
        np.maximum.at(found, self["task"], values)
        return found

    def step_episodes(self) -> Ints:
        """Return the row of each step's episode."""
        return np.repeat(np.arange(len(self.rows)), self["steps"])

    def step_numbers(self) -> tuple[Ints, Ints]:
        """Return each step's place in its episode, from 1, and that episode's length."""
        episode, length = self.step_episodes(), self["shared"] + self["steps"]
        steps_left = np.cumsum(self["steps"])[episode] - np.arange(len(episode)) - 1
        return length[episode] - steps_left, length[episode]

    def step_values(self, name: str | None) -> Floats:
        """Return a signal at each step, or with no name the success of the step's episode."""
        if name is None:
            return self["success"][self.step_episodes()]
        return np.asarray(self.signals[name], float)


def gather(
    episodes: Iterable[Episode],
    signals: Iterable[str] = (),
    solved: str | None = None,
    prices: tuple[float, float] | None = None,
    note: Callable[[Facts, Episode], None] | None = None,
) -> Facts:
    """Read the episodes once, keeping the named signals of each step and hardly any text.

    `note` is called with each row's episode, and may keep more of it.
    """
    facts = Facts(signals={name: array("d") for name in signals})
    missing, offered = {*facts.signals, solved} - {None}, {"reward"}

    def priced() -> Iterator[Episode]:
        for episode in episodes:
            if (spent := cost(episode, prices)) is not None or episode.own_steps:
                facts.costs.append(math.nan if spent is None else spent)
            yield episode

    def rows() -> Iterator[tuple[float, ...]]:
        for place, episode in enumerate(results(priced())):
            if missing:
                offered.update(_signals_in(episode))
                missing.difference_update(offered)
            if note:
                note(facts, episode)
            row = _row(episode, place, facts, solved)
            for name, score in parts_of(episode).items():
                facts.parts.setdefault(name, array("d")).extend((row["task"], score))
            yield tuple(math.nan if row[name] is None else row[name] for name in _NUMBERS + _COUNTS)

    facts.rows = np.fromiter(rows(), _ROW)
    if missing and len(facts.rows):
        raise unknown("signal", min(map(str, missing)), offered, "No step of the log has it.")
    _settle_success(facts, solved)
    return facts


def _settle_success(facts: Facts, solved: str | None) -> None:
    """Make success unknown throughout if the return leads, and else a dense episode a failure."""
    if facts.by_return:
        rows, success, turn = np.ones(len(facts.rows), bool), math.nan, math.nan
    else:
        rows, success, turn = facts["dense"] > 0, 0.0, math.inf
    facts["success"][rows] = success
    if solved is None:
        facts["solved"][rows] = turn


def _row(episode: Episode, place: int, facts: Facts, solved: str | None) -> dict[str, Any]:
    steps = episode.own_steps
    facts.statuses[episode.status] += 1
    for name, column in facts.signals.items():
        values = (None if episode.status == "failed" else signal(s, name) for s in steps)
        column.extend(math.nan if value is None else value for value in values)
    note, (read, written) = searched(episode), tokens(episode)
    opening, request = opening_digests(episode)
    if DIGEST_NAME.fullmatch(task := task_of(episode, place)) and task not in facts.requests:
        facts.requests[task] = " ".join(valid_text(text_of(episode.messages[-1:])).split())[:80]
    spent = {
        f"search_{n}": note[n] if isinstance(note.get(n), int | float) else None for n in SPENT
    }
    return (
        _tool_use(steps, facts)
        | spent
        | {
            "task": facts.tasks.setdefault(task, len(facts.tasks)),
            "success": verdict(episode),
            "outcome": None if episode.status == "failed" else episode.outcome,
            "return": _return(episode),
            "dense": is_dense(episode),
            "stated": is_stated(episode),
            "solved": _solved(episode, solved),
            "shared": episode.shared,
            "steps": len(steps),
            "turns": max(turn_numbers(steps), default=0),
            "input_tokens": read,
            "output_tokens": written,
            "opening": opening,
            "request": request,
        }
    )


def _return(episode: Episode) -> float | None:
    try:
        return episode.score
    except OverflowError as error:
        raise InputError("an episode's rewards are too large to add up") from error


def _solved(episode: Episode, name: str | None) -> float | None:
    """Return the first turn whose signal reaches 1, or else the last turn of a success."""
    success, steps = verdict(episode), episode.steps
    if episode.status == "failed" or (name is None and success is None):
        return None
    if name is None and not success:
        return math.inf
    turns = turn_numbers(steps)
    values = [signal(step, name or "reward") for step in steps]
    reached = (turn for turn, value in zip(turns, values, strict=True) if (value or 0) >= 1)
    if name is None:
        return next(reached, max(turns, default=1))
    return next(reached, math.inf) if any(value is not None for value in values) else None


def _tool_use(steps: list[Step], facts: Facts) -> dict[str, Any]:
    """Count calls and errors. A retry is the next use of a tool whose last use gave an error."""
    counts = dict.fromkeys(("calls", "errors", "retries", "recoveries"), 0)
    broken: set[str | None] = set()  # None is the environment, where actions are plain text
    for step in steps:
        made = calls(step)
        failed = [_tool_of(message, made) for message in tool_errors(step)]
        for call in made:
            facts.calls_by_tool[call.name] += 1
        for name in filter(None, failed):
            facts.errors_by_tool[name] += 1
        counts["calls"] += len(made)
        counts["errors"] += len(failed)
        if step.observation and (broken or failed):
            retried = broken.intersection([call.name for call in made] if made else {None})
            counts["retries"] += len(retried)
            counts["recoveries"] += len(retried.difference(failed))
            broken = (broken - retried).union(failed)
    return counts


def _tool_of(result: Message, made: list[Call]) -> str | None:
    """Return the tool that gave a result: by the call's id, its own `name`, or as the only one."""
    names = [call.name for call in made if call.id and call.id == result.get("tool_call_id")]
    if name := names[0] if names else result.get("name"):
        return str(name)
    return made[0].name if len(made) == 1 else None


def _signals_in(episode: Episode) -> set[str]:
    return {
        name
        for step in episode.own_steps
        for name in ("advantage", *step.meta, *(entry.source for entry in step.feedback))
        if signal(step, name) is not None
    }
