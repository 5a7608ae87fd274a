"""Inspect's evaluation logs. A sample's epochs are the trials of one task."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from perstep.core.episode import canonical
from perstep.formats.conversation.endings import CUT, says_cut
from perstep.formats.conversation.messages import Said, chat, tool_schemas
from perstep.formats.conversation.transcripts import transcript
from perstep.formats.records import Drafts, Object, Record, each
from perstep.formats.values import listed, mapping, number, rest, usage

_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0}
_READ = ("id", "input", "target", "messages", "output", "scores", "events", "attachments", "error")


def matches(record: Object) -> bool:
    return isinstance(record.get("eval"), dict) and "task" in record["eval"]


def episodes(records: Iterable[Record]) -> Drafts:
    for record in records:
        with record.checked():
            if not (samples := listed(record.value.get("samples"), "samples")):
                raise ValueError("this Inspect log holds no samples")
            parts = (record.part(one, f"samples[{index}]") for index, one in enumerate(samples))
            yield from each(partial(_episode, record.value["eval"]), parts)


def _episode(run: Object, sample: Object) -> Object:
    """The first scorer gives the outcome, and every scorer is feedback."""
    resolved = partial(_resolved, attachments=sample.get("attachments") or {})
    messages = resolved(listed(sample.get("messages"), "messages"))
    said = chat([_renamed(message) for message in messages])
    for one in said:
        one.copied = one.meta.get("source") == "input"
    tools = _read_events(listed(sample.get("events"), "events"), [one for one in said if one.acts])
    meta = rest(sample, *_READ, "events_data", "timelines") | rest({"model": run.get("model")})
    if not all("usage" in one.meta for one in said if one.acts):
        meta |= _total(sample.get("model_usage") or {})
    scores = mapping(sample.get("scores"), "scores")
    feedback = [one for name, score in scores.items() for one in _feedback(name, score)]
    task = f"{run['task']}/{sample['id']}"
    episode = transcript(said, meta) | {
        "id": f"{task}/{sample.get('epoch', 1)}",
        "task": task,
        "tools": tool_schemas(resolved(tools)),
        "reference": sample.get("target") or None,
        "outcome": feedback[0]["score"] if feedback else None,
        "feedback": feedback,
    }
    if error := sample.get("error"):
        return episode | {"status": "failed", "reason": error.get("message")}
    if limit := sample.get("limit"):
        return episode | {"status": "truncated", "reason": f"the {limit.get('type')} limit"}
    if says_cut((sample.get("output") or {}).get("choices")):
        return episode | {"status": "truncated", "reason": CUT}
    return episode


def _read_events(events: list[Object], steps: list[Said]) -> Any:
    """Give the steps their token counts and intermediate scores, and return the tools."""
    by_id = {step.meta["id"]: step for step in steps if "id" in step.meta}
    in_order, latest, tools = iter(steps), None, None
    for event in events:
        if event.get("event") == "model" and (
            choices := (event.get("output") or {}).get("choices")
        ):
            step = by_id.get(choices[0]["message"].get("id")) if by_id else next(in_order, None)
            if step:  # and not a grader's call
                latest, tools = step, tools or event.get("tools")
                step.meta |= usage(event["output"].get("usage"))
        elif event.get("event") == "score" and event.get("intermediate") and latest:
            given = _feedback(event.get("scorer") or "score", event["score"])
            latest.step.setdefault("feedback", []).extend(given)
    return tools


def _feedback(name: str, score: Object) -> Iterator[Object]:
    value, text = score.get("value"), score.get("explanation")
    parts = (
        {f"{name}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {name: value}
    )
    for source, part in parts.items():
        try:
            graded = number(_GRADES.get(canonical(part), part), source)
        except ValueError:
            graded = None
        meta = rest(score, "value", "explanation") | ({"value": part} if graded is None else {})
        yield {"source": source, "score": graded, "text": text, "meta": meta}


def _total(by_model: Object) -> Object:
    total: Counter[str] = Counter()
    for counts in by_model.values():
        total.update(usage(counts).get("usage", {}))
    return usage(total)


def _renamed(message: Object) -> Object:
    if message.get("role") != "tool":
        return rest(message, "tool_call_id")
    error = message.get("error") or message.get("tool_error")
    text = error.get("message") if isinstance(error, dict) else error
    names = {"name": message.get("function"), "content": message.get("content") or text}
    return rest(message, "function") | names | {"is_error": bool(error)}


def _resolved(value: Any, attachments: Object) -> Any:
    if isinstance(value, str) and value.startswith(("attachment://", "tc://")):
        return attachments.get(value.partition("://")[2], value)
    if isinstance(value, dict):
        return {name: _resolved(item, attachments) for name, item in value.items()}
    return [_resolved(item, attachments) for item in value] if isinstance(value, list) else value
