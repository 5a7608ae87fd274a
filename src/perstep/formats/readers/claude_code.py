"""Claude Code's session files and its `stream-json` output. A session is one episode."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from itertools import groupby
from operator import itemgetter

from perstep.core.episode import text_of
from perstep.formats.conversation.messages import Said, message
from perstep.formats.conversation.responses import extend
from perstep.formats.conversation.transcripts import transcript
from perstep.formats.records import Drafts, Object, Record
from perstep.formats.values import rest, truth

_BOOKKEEPING = ("summary", "file-history-snapshot")
_OF_SESSION = ("cwd", "gitBranch", "version", "userType", "slug", "entrypoint")
_READ = ("type", "message", "sessionId", "session_id", "isSidechain", "agentId", "parentUuid")
_REPEATED = ("toolUseResult", "tool_use_result")


def matches(record: Object) -> bool:
    if not isinstance(kind := record.get("type"), str):
        return False
    is_message = kind in ("user", "assistant") and isinstance(record.get("message"), dict)
    is_its = "sessionId" in record or record.keys() >= {"session_id", "subtype"}
    return is_message or is_its or (kind in _BOOKKEEPING and "content" not in record)


def episodes(records: Iterable[Record]) -> Drafts:
    for name, named in groupby(_named(records), itemgetter(0)):
        lines = [line for _, line in named]
        if len({line.file for line in lines}) > 1:  # subagents have files of their own
            lines.sort(key=lambda line: str(line.value.get("timestamp") or ""))
        session = _Session()
        for line in lines:
            with line.checked():
                session.add(line.value)
        if session.said:
            first = next((line for line in lines if not line.value.get("isSidechain")), lines[0])
            meta = session.meta | rest({"other_lines": dict(session.others)})
            facts = session.ending | {"id": name if isinstance(name, str) else None}
            yield first, transcript(session.said, meta) | facts


def _named(records: Iterable[Record]) -> Iterator[tuple[object, Record]]:
    """Yield each line's session. One that names none goes with its neighbours, or its file."""
    for file, in_file in groupby(records, lambda record: record.file):
        name: object = file
        waiting = []
        for record in in_file:
            if not isinstance(record.value, dict):
                record.reject(f"expected an object, got {record.value!r:.60}")
                continue
            waiting.append(record)
            if found := record.value.get("sessionId") or record.value.get("session_id"):
                name = str(found)
                yield from ((name, line) for line in waiting)
                waiting = []
        yield from ((name, line) for line in waiting)


class _Session:
    def __init__(self) -> None:
        self.said: list[Said] = []
        self.meta: Object = {}
        self.ending: Object = {}
        self.others: Counter[str] = Counter()
        self._agents: dict[str, str | None] = {}
        self._compactions: Counter[Hashable] = Counter()
        self._pieces: dict[Hashable, Said] = {}

    def add(self, line: Object) -> None:
        if line.get("uuid") in self._agents:  # a resumed session may repeat lines
            self.others["repeated"] += 1
            return
        agent = self._agent(line)
        self.meta |= {name: line[name] for name in _OF_SESSION if name in line}
        if line.get("type") not in ("user", "assistant"):
            self._note(line, agent)
        elif line.get("isApiErrorMessage") or line["message"].get("model") == "<synthetic>":
            self.others["synthetic"] += 1
            if line.get("isApiErrorMessage") and agent is None:
                self.ending = {"status": "failed", "reason": text_of(line["message"])}
        else:
            about = rest(line, *_READ, *_OF_SESSION, *_REPEATED)
            for said in message({"role": line["type"]} | rest(line["message"], "type")):
                said.meta |= about
                said.thread, said.step["agent"] = (agent, self._compactions[agent]), agent
                self._add(said)

    def _add(self, said: Said) -> None:
        """Each block of an assistant message has a line of its own, with the same `message.id`."""
        name = said.thread, said.meta.get("id")
        if said.acts and said.meta.get("id") and self._pieces.setdefault(name, said) is not said:
            extend(self._pieces[name], said)
        else:
            self.said.append(said)
        if said.acts and said.step["agent"] is None:
            self.ending = {}

    def _agent(self, line: Object) -> str | None:
        """Older files name no agent: a sidechain is then known by its first line."""
        agent: str | None = line.get("parent_tool_use_id")
        if truth(line.get("isSidechain"), "isSidechain"):
            inherited = self._agents.get(line.get("parentUuid") or "")
            agent = line.get("agentId") or inherited or line.get("uuid") or "sidechain"
        if line.get("uuid"):
            self._agents[line["uuid"]] = agent
        return agent

    def _note(self, line: Object, agent: str | None) -> None:
        self.others[str(line["type"])] += 1
        self._compactions[agent] += line.get("subtype") == "compact_boundary"
        if line["type"] == "summary":
            self.meta["summary"] = line.get("summary")
        elif line["type"] == "result":
            self.meta["result"] = rest(line, *_READ)
            if str(ending := line.get("subtype")).startswith("error"):
                status = "truncated" if "max" in str(ending) else "failed"
                self.ending = {"status": status, "reason": ending}
