"""The Agent Trajectory Interchange Format, 1.x, as Harbor writes it."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from perstep.core.errors import log
from perstep.core.files import parse_json, read_bytes
from perstep.formats.conversation.messages import Said, call, message, observed, tool_schemas
from perstep.formats.conversation.transcripts import transcript
from perstep.formats.records import Drafts, Object, Record
from perstep.formats.values import listed, mapping, number, rest, truth, usage, whole

_NEXT = "continued_trajectory_ref"
_IDS = ("prompt_token_ids", "completion_token_ids", "logprobs")


def matches(record: Object) -> bool:
    return str(record.get("schema_version")).startswith("ATIF")


def episodes(records: Iterable[Record]) -> Drafts:
    """A trajectory and those in its folder that continue it are one episode."""
    for _, in_folder in groupby(records, lambda record: record.file.parent):
        pieces = []
        for record in in_folder:
            with record.checked():
                if record.value.get(_NEXT) or ".cont-" in record.file.name:
                    pieces.append(record)
                else:
                    yield record, _episode([record])
        for chain in _chains(pieces):
            with chain[0].checked():
                yield chain[0], _episode(chain)


def _chains(pieces: list[Record]) -> Iterator[list[Record]]:
    left = sorted(pieces, key=lambda piece: ".cont-" in piece.file.name)
    while left:
        chain = [left.pop(0)]
        while name := Path(str(chain[-1].value.get(_NEXT) or "")).name:
            if not (later := [piece for piece in left if name in piece.file.name]):
                log.warning(f"{chain[-1].file}: it continues in {name!r}; give their folder")
                break
            chain.append(later[0])
            left.remove(later[0])
        yield chain


def _episode(chain: list[Record]) -> Object:
    first, last = chain[0].value, chain[-1].value
    agent = mapping(first.get("agent"), "agent")
    said = [one for part, piece in enumerate(chain) for one in _said(piece.value, (part,))]
    meta = rest(first | last, "steps", "subagent_trajectories", _NEXT)
    meta["agent"] = rest(agent, "tool_definitions")
    if not any("usage" in one.meta for one in said):
        totals = mapping(last.get("final_metrics"), "final_metrics")
        meta |= usage({name.removeprefix("total_"): count for name, count in totals.items()})
    episode = transcript(said, meta) | {
        "id": first.get("trajectory_id") or first.get("session_id"),
        "tools": tool_schemas(agent.get("tool_definitions")),
    }
    if last.get(_NEXT):
        episode |= {"status": "open", "reason": f"it continues in {last[_NEXT]}"}
    return episode | _trial(chain[0].file)


def _said(trajectory: Object, thread: tuple[object, ...], agent: str | None = None) -> list[Said]:
    """A subagent's steps follow the step that refers to it."""
    embedded = listed(trajectory.get("subagent_trajectories"), "subagent_trajectories")
    helpers = {one.get("trajectory_id") or index: one for index, one in enumerate(embedded)}
    said: list[Said] = []

    def include(name: object) -> None:
        if helper := helpers.pop(name, None):
            said.extend(_said(helper, (*thread, name), helper["agent"]["name"]))

    for step in listed(trajectory["steps"], "steps"):
        results = listed(mapping(step.get("observation"), "observation").get("results"), "results")
        for one in _step(step, results):
            one.thread, one.step["agent"] = thread, agent
            said.append(one)
        for result in results:
            for reference in result.get("subagent_trajectory_ref") or ():
                include(reference.get("trajectory_id"))
    for name in list(helpers):
        include(name)
    return said


def _step(step: Object, results: list[Object]) -> Iterator[Said]:
    metrics = mapping(step.get("metrics"), "metrics")
    known = rest(step, "source", "message", "tool_calls", "observation", "metrics")
    said = next(message(known | {"role": step["source"], "content": step.get("message")}))
    said.meta |= rest({"metrics": rest(metrics, *_IDS)}) | usage(metrics)
    if calls := listed(step.get("tool_calls"), "tool_calls"):
        made = [call(c["function_name"], c.get("arguments"), c.get("tool_call_id")) for c in calls]
        said.message["tool_calls"] = made
    is_scripted = whole(step.get("llm_call_count"), "llm_call_count") == 0
    if is_scripted or truth(step.get("is_copied_context"), "is_copied_context"):
        said.step["train"] = False
    context, action, logprobs = map(metrics.get, _IDS)
    if context and action and len(logprobs or action) == len(action):
        said.step["tokens"] = {"context": context, "action": action, "logprobs": logprobs or None}
    else:
        said.meta |= rest({name: metrics.get(name) for name in _IDS})
    yield said
    for result in results:
        if result.get("content") is None and not result.get("source_call_id"):
            said.meta.setdefault("results", []).append(result)
        else:
            seen = observed(result.get("content"), said, result.get("source_call_id"))
            seen.meta = rest(result, "content", "source_call_id")
            yield seen


def _trial(file: Path) -> Object:
    """Harbor keeps the task's name and the reward beside `agent/trajectory.json`."""
    if file.absolute().parts[-2:] != ("agent", "trajectory.json"):
        return {}
    folder = file.absolute().parents[1]
    reward, result = folder / "verifier" / "reward.txt", folder / "result.json"
    trial = mapping(parse_json(read_bytes(result)), str(result)) if result.is_file() else {}
    facts = rest({"id": trial.get("trial_name"), "task": trial.get("task_name")})
    if reward.is_file():
        return facts | {"outcome": number(read_bytes(reward).decode(), str(reward))}
    rewards = (trial.get("verifier_result") or {}).get("rewards") or {}
    if (score := rewards.get("reward")) is not None:
        return facts | {"outcome": number(score, str(result))}
    if error := trial.get("exception_info"):
        return facts | {"status": "failed", "reason": error.get("exception_type")}
    return facts
