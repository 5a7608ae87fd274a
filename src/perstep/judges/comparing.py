"""How an episode's state-changing calls depart from a list of expected ones."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from perstep.episode import Episode, Feedback, Message, Step
from perstep.judges.attempts import Attempt, attempts, spelt
from perstep.judges.finding import FAULT, NOTE, USERS_TURN, finding, quote
from perstep.judges.matching import Expected, assignment
from perstep.steps import action_message

Found: TypeAlias = tuple[Episode | Step, Feedback]


def departures(
    episode: Episode, expected: Sequence[Expected], is_write: Callable[[str], bool], model: str
) -> Iterator[Found]:
    """Yield each wrong, extra, failed and omitted write. `model` names what is compared with."""
    tried = [attempt for attempt in attempts(episode) if is_write(attempt.name)]
    made = [attempt for attempt in tried if attempt.error is None]
    expected = [wanted for wanted in expected if is_write(wanted.name)]
    pairs = assignment(expected, made)
    right = [made[i] for i, j in pairs.items() if not expected[j].differences(made[i])]
    for i, attempt in enumerate(made):
        step = episode.steps[attempt.step]
        if i not in pairs:
            yield step, _by_whom(attempt, _extra(attempt, right, model))
        elif attempt not in right:
            yield step, _by_whom(attempt, _wrong(step, attempt, expected[pairs[i]], model))
    missing = [wanted for j, wanted in enumerate(expected) if j not in pairs.values()]
    refused = [attempt for attempt in tried if attempt.error is not None]
    tries = {j: refused[i] for i, j in assignment(missing, refused).items()}
    for j, wanted in enumerate(missing):
        if tried_at := tries.get(j):
            step = episode.steps[tried_at.step]
            yield step, _by_whom(tried_at, _refused(step, tried_at, wanted))
        elif episode.status != "open":
            yield episode, _omitted(wanted, model)


def _wrong(step: Step, attempt: Attempt, wanted: Expected, model: str) -> Feedback:
    differences = wanted.differences(attempt)
    places = list(dict.fromkeys(str(d.path[0]) if d.path else d.where for d in differences))
    where = differences[0].where if len(differences) == 1 else ", ".join(places)
    return finding(
        FAULT,
        "wrong argument",
        f"{attempt.name} differs from {model} in {where}.",
        "; ".join(map(str, differences)),
        edit=_corrected(step, attempt, wanted),
        meta={"tool": attempt.name},
    )


def _extra(attempt: Attempt, right: Sequence[Attempt], model: str) -> Feedback:
    score, cause, why = FAULT, "extra action", f"changed state, and {model} has no such call"
    for other in (a for a in right if a.name == attempt.name):
        if other.arguments == attempt.arguments:
            score, cause, why = NOTE, "repeated action", "was called again, which may be harmless"
        elif other.step > attempt.step and _same_object(attempt, other):
            score, cause = NOTE, "overwritten action"
            why = "was wrong, but a later call put it right, so it may be harmless"
    evidence = quote(spelt(attempt.name, attempt.arguments))
    return finding(score, cause, f"{attempt.name} {why}.", evidence, meta={"tool": attempt.name})


def _same_object(one: Attempt, other: Attempt) -> bool:
    """Say whether two calls agree in their first argument, which as a rule names their object."""
    if not (isinstance(one.arguments, dict) and isinstance(other.arguments, dict)):
        return False
    return list(one.arguments.items())[:1] == list(other.arguments.items())[:1]


def _refused(step: Step, attempt: Attempt, wanted: Expected) -> Feedback:
    differences = wanted.differences(attempt)
    return finding(
        FAULT,
        "failed action",
        f"{attempt.name} was needed, but the call failed and was not made good.",
        "; ".join([quote(attempt.error), *map(str, differences)]),
        edit=_corrected(step, attempt, wanted) if differences else None,
        meta={"tool": attempt.name},
    )


def _omitted(wanted: Expected, model: str) -> Feedback:
    who = "The user never called" if wanted.requestor == "user" else "The agent never called"
    return finding(
        FAULT,
        "omitted action",
        f"{who} {wanted.name}, as {model} does.",
        quote(spelt(wanted.name, wanted.arguments)),
        meta={"tool": wanted.name},
    )


def _corrected(step: Step, attempt: Attempt, wanted: Expected) -> Message:
    action = action_message(step)
    if attempt.by_user:
        return action
    arguments = json.dumps(wanted.corrected(attempt.arguments), ensure_ascii=False)
    listed = list(action["tool_calls"])
    listed[attempt.place] = listed[attempt.place] | {
        "function": {"name": wanted.name, "arguments": arguments}
    }
    return action | {"tool_calls": listed}


def _by_whom(attempt: Attempt, feedback: Feedback) -> Feedback:
    if not attempt.by_user:
        return feedback
    meta = feedback.meta | {"cause": USERS_TURN}
    text = f"The user's call of {feedback.text}"
    return feedback.model_copy(
        update={"target": "observation", "edit": None, "meta": meta, "text": text}
    )
