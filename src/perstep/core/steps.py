"""Reading a step: its tool calls, its errors, its signals, and what it saw."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

from perstep.core import media, text_calls
from perstep.core.episode import HUMAN, Episode, Message, Step, canonical, text_of

Names: TypeAlias = str | Sequence[str]
"""The type of a setting that lists names: as a list, or with commas between."""

LABELS = (HUMAN, "label")
"""The sources of people's ratings: those made in the viewer, and those that came with a log."""

REASONING = "reasoning_content"  # the key of a reply's thought, which is no part of the action
VERBATIM = "verbatim"  # in a lone message: the model goes on from its text, with no chat template
GRAMMAR = "grammar"  # in a step's meta: it was sampled under one, and is no choice
STOP = "stop_string"  # in a step's meta: the one that ended its reply
UNREADABLE_CALL = "unreadable_call"  # in a step's meta: its reply has a call that is malformed

_ERROR = re.compile(
    r"""\s*(error\b|exception\b|traceback \(|\{\s*["']error["']\s*:\s*["'{])""", re.IGNORECASE
)


class Call(NamedTuple):
    """A tool call. Arguments are parsed; any that are not valid JSON stay text."""

    name: str
    arguments: Any
    id: str | None = None


def calls(of: Step | Message) -> list[Call]:
    """Return the tool calls of a step or a message, each with `name`, `arguments` and `id`.

    A step also has those that it wrote as text, if the reader of its log marked it so.
    """
    if isinstance(of, Step) and has_text_calls(of):
        written = enumerate(text_calls.calls_in(of))
        return [Call(one.name, one.arguments, text_calls.call_id(i)) for i, one in written]
    made = (action_message(of) if isinstance(of, Step) else of).get("tool_calls") or ()
    functions = [(call.get("function", call), call.get("id")) for call in made]
    return [Call(str(f.get("name")), _parsed(f.get("arguments")), id_) for f, id_ in functions]


def has_text_calls(step: Step) -> bool:
    """Say whether a step's calls are written in its text, and so are not in `tool_calls`."""
    return text_calls.MARK in step.meta and not action_message(step).get("tool_calls")


def with_arguments(step: Step, place: int, arguments: Any) -> Message:
    """Return a step's action with other arguments in one of its calls."""
    action = action_message(step)
    if has_text_calls(step):
        return action | {"content": text_calls.with_arguments(step, place, arguments)}
    made, given = (
        list(action["tool_calls"]),
        {"arguments": json.dumps(arguments, ensure_ascii=False)},
    )
    call = made[place]
    made[place] = call | ({"function": call["function"] | given} if "function" in call else given)
    return action | {"tool_calls": made}


def results_of(step: Step) -> list[Message]:
    """Return what the agent saw after a step, with each result of a call in the tool's role."""
    if has_text_calls(step):
        return text_calls.with_results(step)
    if isinstance(step.observation, str):  # it has no role, and may well be a tool's
        return [_said("tool", step.observation)]
    return seen_messages(step)


def text_arguments(step: Step) -> list[str]:
    """Return those arguments of a step's calls that are text, such as a query or a program."""
    given = (call.arguments for call in calls(step))
    values = (v for own in given for v in (own.values() if isinstance(own, dict) else [own]))
    return [value for value in values if isinstance(value, str) and value]


def is_error(message: Message) -> bool:
    """Say whether a message reports a failure: by `is_error`, or by how a tool's text opens."""
    if message.get("is_error") is not None:
        return bool(message["is_error"])
    return message.get("role") == "tool" and opens_as_error(text_of(message))


def opens_as_error(text: str) -> bool:
    """Say whether a text begins with a word such as "Error" or "Traceback"."""
    return bool(_ERROR.match(text))


def tool_errors(step: Step) -> list[Message]:
    """Return the messages of a step's observation that report a failure."""
    return list(filter(is_error, results_of(step)))


def is_faulted(step: Step) -> bool:
    """Say whether a step met a tool error, or some source scored its action below 0."""
    scores = (f.score or 0 for f in step.feedback if f.kind != "value" and f.target == "action")
    return bool(tool_errors(step)) or min(scores, default=0) < 0


def signal(of: Step | Episode, name: str) -> float | None:
    """Return the number of that name, or None if there is none.

    That is a field such as `reward`, or else the mean score that the source `name` gave the action,
    or else a number in `meta`.
    """
    if name in ("reward", "advantage", "outcome"):
        field: float | None = getattr(of, name, None)
        return field
    given = [f.score for f in of.feedback if f.source == name and f.target == "action"]
    if scores := [score for score in given if score is not None]:
        return math.fsum(scores) / len(scores)
    value = of.meta.get(name)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def rating(of: Step | Episode, sources: Names = LABELS) -> float | None:
    """Return the signal from the first of the sources that gives one."""
    return first_score(of, ((source, signal(of, source)) for source in listed(sources)))


def first_score(of: Step | Episode, scores: Iterable[tuple[str, float | None]]) -> float | None:
    """Return the first of the sources' scores that is known.

    An action that a person edited and did not score has -1. Where people were tied, no later source
    may call it good.
    """
    is_tied = False
    for source, score in scores:
        if score is not None:
            return None if is_tied and score >= 0 else score
        if source == HUMAN:
            own = [entry for entry in of.feedback if entry.source == source]
            if any(entry.edit is not None and entry.target == "action" for entry in own):
                return -1.0
            is_tied = any("tie" in entry.meta for entry in own)
    return None


def verdict_on(step: Step, source: str, silence: float | None = 0.0) -> float | None:
    """Return a source's mean score of the action or of the observation, whichever is lower.

    Silence is no objection, but feedback without a score leaves the step open.
    """
    said = [entry for entry in step.feedback if entry.source == source]
    scores: dict[str, list[float]] = {}
    for entry in said:
        if entry.score is not None:
            scores.setdefault(entry.target, []).append(entry.score)
    return min(map(fmean, scores.values()), default=None) if said else silence


def is_missing(of: Step | Episode, source: str) -> bool:
    """Say whether a source was to score this and could not. Nothing may stand in for that."""
    return any(entry.source == source and "missing" in entry.meta for entry in of.feedback)


def listed(names: Names) -> list[str]:
    """Return the names one by one."""
    if isinstance(names, str):
        return [name for part in names.split(",") if (name := part.strip())]
    return list(names)


def answer_span(reply: str) -> slice:
    """Return the part of a reply that follows its thinking. A thought that never ends hides all."""
    rest = reply.rpartition("</think>")[2]
    start = len(reply) - len(rest)
    return slice(start, start + len(rest.partition("<think>")[0]))


def strip_reasoning(reply: str) -> str:
    """Return a reply without its thinking."""
    return reply[answer_span(reply)]


def reasoning_of(message: Message) -> str:
    """Return a message's reasoning, under whichever key its provider gave it."""
    thoughts = (message.get(key) for key in (REASONING, "reasoning", "thinking"))
    return next((thought for thought in thoughts if thought and isinstance(thought, str)), "")


def reasoning_apart(message: Message) -> Message:
    """Return a reply whose content opens with `<think>` with that thought as its reasoning."""
    content = message.get("content")
    if not isinstance(content, str) or not content.lstrip().startswith("<think>"):
        return message
    thought, _, words = content.lstrip().removeprefix("<think>").partition("</think>")
    reasoning = "\n".join(filter(None, [reasoning_of(message), thought.strip()]))
    return message | {"content": words.lstrip()} | ({REASONING: reasoning} if reasoning else {})


def has_grammar(step: Step) -> bool:
    """Say whether a step was held to a format. An environment may use the same key for its own."""
    return step.meta.get(GRAMMAR) is True


def is_choice(step: Step) -> bool:
    """Say whether a step's tokens were drawn among an environment's `choices`."""
    allowed = step.tokens and step.tokens.allowed
    return bool(allowed and all(allowed)) and not has_grammar(step)


def is_cut(step: Step) -> bool:
    """Say whether a limit on tokens ended the action, so that its end is nothing to learn."""
    if step.tokens:
        return step.tokens.cut
    return step.meta.get("cut") is True or step.meta.get("finish_reason") == "length"


def action_message(step: Step) -> Message:
    """Return a step's action as a message."""
    return step.action if isinstance(step.action, dict) else _said("assistant", step.action or "")


def with_reasoning(edit: str | Message, step: Step) -> str | Message:
    """Return an edit of a step with the step's reasoning, unless it has reasoning of its own."""
    action = action_message(step)
    thought = action.get(REASONING) or action.get("reasoning")
    edited = edit if isinstance(edit, dict) else _said("assistant", edit)
    has_own = edited.keys() & {REASONING, "reasoning"} or "</think>" in text_of(edited)
    return edited | {REASONING: thought} if thought and not has_own else edit


def observation_messages(step: Step) -> list[Message]:
    """Return a step's observation as messages."""
    seen = step.observation
    return [_said("user", seen)] if isinstance(seen, str) else seen or []


def messages_of(steps: Iterable[Step]) -> list[Message]:
    """Return each step's action and then its observation, in order."""
    return [m for step in steps for m in (action_message(step), *observation_messages(step))]


def seen_messages(step: Step) -> list[Message]:
    """Return what the agent saw of an observation: not a user's own tool calls or their results."""
    return [message for message in observation_messages(step) if message.get("requestor") != "user"]


def contexts(episode: Episode) -> Iterator[list[Message]]:
    """Yield the messages that each step was chosen after: its `context`, or the history so far."""
    history = list(episode.messages)
    for step in episode.steps:
        yield list(history if step.context is None else step.context)
        history += [action_message(step), *seen_messages(step)]


def images_of(episodes: Iterable[Episode]) -> dict[str, str]:
    """Return the URL of each image that the episodes hold, by its mention."""
    messages = []
    for episode in episodes:
        messages += episode.messages or next((s.context or [] for s in episode.steps), [])
        for step in episode.steps:
            messages += [action_message(step), *observation_messages(step)]
    return {media.mention(url): url for url in media.images_in(*messages)}


def with_advice(messages: Sequence[Message], advice: str | None) -> list[Message]:
    """Return the messages with advice at their end, as the user's. Roles still alternate."""
    if not advice:
        return list(messages)
    if not messages or (last := messages[-1]).get("role") != "user":
        return [*messages, _said("user", advice)]
    if isinstance(parts := last.get("content"), list):
        return [*messages[:-1], last | {"content": [*parts, {"type": "text", "text": advice}]}]
    return [*messages[:-1], last | {"content": f"{text_of(last)}\n\n{advice}"}]


def _said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def _parsed(arguments: Any) -> Any:
    if arguments is None or isinstance(arguments, str):
        try:
            return json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            pass
    return arguments


def action_key(message: Message) -> str:
    """Return what a message says, less its call ids and the layout of its arguments."""
    made = [call[:2] for call in calls(message)]
    content = message.get("content")
    return canonical([message.get("role", "assistant"), text_of({"content": content}), made])


def actions_of(episode: Episode, start: int = 0, stop: int | None = None) -> tuple[str, ...]:
    """Return what an episode did between two places, as texts that equal actions share."""
    return tuple(action_key(action_message(step)) for step in episode.steps[start:stop])


def own_places(episode: Episode) -> range:
    """Return the places of the steps that are not copies of a parent's."""
    return range(episode.shared, len(episode.steps))


def was_executed(step: Step) -> bool:
    """Say whether a step was valid, and met no error."""
    return step.meta.get("valid") is not False and not tool_errors(step)


def token_count(step: Step) -> int | None:
    """Return the length of a step's action in tokens, if its `tokens` or its `meta` gives one."""
    count = len(step.tokens.action) if step.tokens else step.meta.get("tokens")
    return count if isinstance(count, int) and count > 0 else None
