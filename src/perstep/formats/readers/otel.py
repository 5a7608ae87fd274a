"""Traces by OpenTelemetry's GenAI conventions or OpenInference's. A trace is one episode."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from perstep.core.errors import log
from perstep.formats.conversation.endings import CUT, says_cut
from perstep.formats.conversation.histories import Conversation, Histories
from perstep.formats.conversation.messages import Said
from perstep.formats.conversation.transcripts import transcript
from perstep.formats.readers import span_messages as content
from perstep.formats.readers.spans import Span, holds_spans, spans
from perstep.formats.records import Drafts, Object, Record

_NO_CONTENT = "no span holds a model's messages; turn on content capture in the instrumentation"


def matches(record: Object) -> bool:
    return holds_spans(record)


def episodes(records: Iterable[Record]) -> Drafts:
    """Traces that share a conversation's id are one episode too."""
    traces: dict[object, list[tuple[Record, Span]]] = defaultdict(list)
    for record in records:
        with record.checked():
            place = record._replace(value={})
            for span in spans(record.value):
                traces[span.trace or len(traces)].append((place, span))
    groups: dict[object, list[tuple[Record, Span]]] = defaultdict(list)
    for trace, found in traces.items():
        names = (
            s.attributes.get(n) for _, s in found for n in ("gen_ai.conversation.id", "session.id")
        )
        groups[next(map(str, filter(None, names)), trace)] += found
    empty = []
    for name, found in groups.items():
        with (first := found[0][0]).checked():
            unique = {span.id or index: span for index, (_, span) in enumerate(found)}
            if (episode := _episode(list(unique.values())))["steps"]:
                yield first, episode | {"id": name if isinstance(name, str) else None}
            else:
                empty.append(first)
    if empty and len(empty) == len(groups):
        empty[0].reject(_NO_CONTENT)
    elif empty:
        log.warning(
            f"{empty[0].file}: left out {len(empty):,} of the traces, in which {_NO_CONTENT}"
        )


def _episode(trace: list[Span]) -> Object:
    trace.sort(key=lambda span: span.start)
    by_id = {span.id: span for span in trace if span.id}
    talk = {id(s): (content.request(s), content.reply(s)) for s in trace if not content.is_tool(s)}
    calls = {id(span) for span in trace if any(talk.get(id(span), ()))}
    # A framework's span and its provider's both hold the call. The inner one is kept.
    calls -= {
        id(outer) for s in trace if id(s) in calls for outer in _above(s, by_id, past_tools=False)
    }
    steps = _Steps()
    episode: Object = {}
    for order, span in enumerate(trace):
        if content.is_tool(span):
            steps.add_result(content.result(span))
        elif id(span) in calls:
            names = (
                content.attribute(s, "gen_ai.agent.name", "agent.name")
                for s in (span, *_above(span, by_id, past_tools=True))
            )
            steps.add_call(order, *talk[id(span)], next(filter(None, names), None))
            episode["tools"] = episode.get("tools") or content.tools(span)
            episode |= {"status": "failed" if span.error else "done", "reason": span.error}
            if not span.error and says_cut(content.ending(span)):
                episode |= {"status": "truncated", "reason": CUT}
    episode |= transcript(steps.in_order())
    episode["feedback"] = [f for s in trace if id(s) not in calls for f in content.evaluations(s)]
    return episode


def _above(span: Span, by_id: dict[str, Span], *, past_tools: bool) -> Iterator[Span]:
    """Yield the spans that enclose one, the nearest first."""
    seen = set()
    while span.parent in by_id and span.parent not in seen:
        seen.add(span.parent)
        span = by_id[span.parent or ""]
        if content.is_tool(span) and not past_tools:
            return
        yield span


class _Steps:
    """A trace's messages. A tool's span supplies a result only where no later request has it."""

    def __init__(self) -> None:
        self._histories = Histories()
        self._agents: dict[Conversation, str | None] = {}
        self._latest: Conversation | None = None
        self._askers: dict[object, Said] = {}
        self._results: dict[int, list[Said]] = defaultdict(list)

    def add_call(self, order: int, asked: list[Said], reply: list[Said], agent: str | None) -> None:
        for said in asked + reply:
            said.at = order
        if self._latest and not asked:
            self._histories.extend(self._latest, reply, reply)
        else:
            self._latest = self._histories.add(asked, reply)
        self._agents.setdefault(self._latest, agent)
        for said in filter(lambda said: said.acts, reply):
            calls = said.message.get("tool_calls", ())
            names = [name for call in calls for name in (call["id"], call["function"]["name"])]
            self._askers |= dict.fromkeys([None, *names], said)

    def add_result(self, result: Said) -> None:
        names = (result.message.get("tool_call_id"), result.message.get("name"))
        known = [name for name in names if name and name in self._askers]
        if asker := self._askers.get(known[0] if known else None):
            result.at = asker.at
            self._results[id(asker)].append(result)

    def in_order(self) -> list[Said]:
        found, main = [], next(iter(self._agents.values()), None)
        for conversation, agent in self._agents.items():
            for said in self._with_results(conversation.said):
                said.thread, said.step["agent"] = conversation, None if agent == main else agent
                found.append(said)
        return sorted(found, key=lambda said: said.at)

    def _with_results(self, conversation: list[Said]) -> Iterator[Said]:
        failed: set[str] = set()
        for said, after in zip(conversation, [*conversation[1:], None], strict=False):
            if said.message.get("tool_call_id") in failed:
                said.message["is_error"] = True
            yield said
            if said.acts:
                results = [one.message for one in self._results[id(said)]]
                failed = {m.get("tool_call_id", "") for m in results if m.get("is_error")}
                if not after or after.message["role"] != "tool":
                    yield from self._results[id(said)]
