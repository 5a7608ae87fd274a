"""One turn of a logged conversation, scored against the turn that was really taken."""

import json
from collections.abc import Sequence
from difflib import SequenceMatcher
from statistics import fmean
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from perstep.core.episode import Message, Messages, Tool
from perstep.core.protocols import Action
from perstep.core.steps import Call, calls
from perstep.envs import checks, hooks, replies
from perstep.envs.base import Result, Start, TaskRow
from perstep.envs.questions import f1
from perstep.formats.datasets import MARK


def _as_messages(role: str) -> BeforeValidator:
    return BeforeValidator(lambda v: [{"role": role, "content": v}] if isinstance(v, str) else v)


class LoggedTurn(TaskRow):
    """A row of TRL's, as `perstep export --as sft --set row_per_turn=true` writes them."""

    prompt: Annotated[Messages, Field(min_length=1), _as_messages("user")]
    completion: Annotated[Messages, Field(min_length=1), _as_messages("assistant")]
    tools: Annotated[
        list[Tool] | None, BeforeValidator(lambda v: json.loads(v) if isinstance(v, str) else v)
    ] = None

    @model_validator(mode="after")
    def _is_one_turn(self) -> Self:
        if len(self.completion) > 1:
            raise ValueError("its completion has several turns: export with row_per_turn=true")
        if not (calls(self.completion[0]) or replies.words(self.completion[0])):
            raise ValueError("its completion has neither words nor a call")
        return self


class NextTurn:
    """The outcome is how near the reply comes to the logged one. Nothing is executed.

    Training on it is step-wise RL on an expert's states, as in R1-Router and SEA.

    Args:
        check: A function that scores the reply in place of `likeness`.
    """

    def __init__(self, check: hooks.Hook | None = None) -> None:
        self._check = hooks.loaded(check, "check") if check else None

    def preflight(self, tasks: list[Any]) -> None:
        LoggedTurn.all(tasks)
        for task in tasks if self._check else ():
            self._bound(task, {}, [])

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        self._row, task = options["task"], LoggedTurn.of(options["task"])
        self._logged = task.completion[0]
        reference: dict[str, Any] = {"answer": replies.words(self._logged)}
        if made := calls(self._logged):
            reference = {"actions": [{"name": c.name, "arguments": c.arguments} for c in made]}
        shown = [{k: v for k, v in message.items() if k != MARK} for message in task.prompt]
        return shown, {"tools": task.tools or None, "reference": reference, "outcome": 0.0}

    async def step(self, action: Action) -> Result:
        reply = {"content": str(action), "tool_calls": list(getattr(action, "tool_calls", ()))}
        if self._check:
            check = self._bound(self._row, reply, getattr(action, "transcript", ()))
            mark = checks.Mark.of(await hooks.call(check))
        else:
            is_readable = not replies.is_garbled(action)
            mark = checks.Mark(score=likeness(reply, self._logged) if is_readable else 0)
        return None, 0.0, True, False, {"outcome": mark.score, "feedback": mark.text}

    def _bound(self, row: Any, reply: Message, transcript: Sequence[Message]) -> Any:
        assert self._check
        made = [call._asdict() for call in calls(reply)]
        return checks.bound(self._check, row, transcript, reply=replies.words(reply), calls=made)


def likeness(reply: Message, logged: Message) -> float:
    """Return the word F1 of two replies in words, or else the mean likeness of their calls.

    Each logged call takes the most like of those that are left, and a call left over scores 0.
    """
    ours, theirs = calls(reply), calls(logged)
    if not (ours or theirs):
        return f1(replies.words(reply), replies.words(logged))
    total, most = 0.0, max(len(ours), len(theirs))
    for wanted in theirs:
        scores = [_call_likeness(call, wanted) for call in ours]
        if best := max(scores, default=0):
            total += best
            del ours[scores.index(best)]
    return total / most


def _call_likeness(call: Call, wanted: Call) -> float:
    """Return 0 for another tool, or else 1/2 + the arguments' mean likeness / 2, as R1-Router."""
    if call.name != wanted.name:
        return 0.0
    ours, theirs = (
        c.arguments if isinstance(c.arguments, dict) else {"": c.arguments} for c in (call, wanted)
    )
    each = [_value_likeness(ours.get(key, ...), theirs.get(key, ...)) for key in ours | theirs]
    return (1 + (fmean(each) if each else 1)) / 2


def _value_likeness(ours: Any, theirs: Any) -> float:
    """Texts are as alike as their words, with case and punctuation, which a tool may heed."""
    if ours == theirs:
        return 1.0
    if not (isinstance(ours, str) and isinstance(theirs, str)):
        return 0.0
    first, second = ours.split(), theirs.split()
    return SequenceMatcher(None, first, second, autojunk=False).ratio() if first or second else 0.0
