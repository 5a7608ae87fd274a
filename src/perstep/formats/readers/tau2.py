"""tau2-bench's results: one object with `tasks` and `simulations`."""

from collections.abc import Iterable
from functools import partial

from perstep.formats.conversation.messages import Said, chat, tool_schemas
from perstep.formats.conversation.timing import time_messages, time_of
from perstep.formats.conversation.transcripts import transcript
from perstep.formats.readers.chat import system
from perstep.formats.records import Drafts, Object, Record, each
from perstep.formats.spending import spending
from perstep.formats.values import key, listed, mapping, number, rest, truth

_GREETING = "Hi! How can I help you today?"  # the harness writes it, not the agent
LIMITS = ("max_steps", "too_many_errors", "timeout", "context_window_exceeded")
BROKEN = ("infrastructure_error", "unexpected_error", "user_error")


def matches(record: Object) -> bool:
    return "simulations" in record or {"termination_reason", "reward_info"} <= record.keys()


def episodes(records: Iterable[Record]) -> Drafts:
    for record in records:
        with record.checked():
            if "simulations" not in record.value:
                yield record, _episode({}, {}, record.value)
                continue
            tasks = {key(task["id"]): task for task in listed(record.value.get("tasks"), "tasks")}
            runs = enumerate(listed(record.value["simulations"], "simulations"))
            parts = (record.part(run, f"simulations[{index}]") for index, run in runs)
            yield from each(partial(_episode, record.value.get("info") or {}, tasks), parts)


def _episode(info: Object, tasks: Object, run: Object) -> Object:
    task, world = tasks.get(key(run["task_id"]), {}), info.get("environment_info") or {}
    meta = rest(run, "id", "task_id", "messages", "seed", "policy")
    meta |= rest({name: task.get(name) for name in ("user_scenario", "ticket")})
    model, started = (info.get("agent_info") or {}).get("llm"), time_of(run.get("start_time"))
    meta |= spending(model=model, started=started, seconds=run.get("duration"))
    said = conversation(run["messages"])
    time_messages(((one, one.meta.get("timestamp")) for one in said), started)
    said = system(run.get("policy") or world.get("policy")) + said
    episode = transcript(said, meta) | {
        "id": run.get("id"),
        "task": key(run["task_id"]),
        "origins": {"task": "task_id", "outcome": "reward_info.reward"},
        "env": world.get("domain_name"),
        "seed": run.get("seed"),
        "tools": tool_schemas(_tools(world)),
        "reference": reference(_checked(run) or task.get("evaluation_criteria")),
    }
    if (ending := run.get("termination_reason")) in BROKEN:
        return episode | {"status": "failed", "reason": ending}
    if ending in LIMITS:
        episode |= {"status": "truncated", "reason": ending}
    reward = mapping(run.get("reward_info"), "reward_info").get("reward")
    return episode | {"outcome": number(reward, "reward_info.reward")}


def conversation(messages: object) -> list[Said]:
    """The user's own tool calls and their results are observations, with `requestor` "user"."""
    flat = [m for one in listed(messages, "messages") for m in one.get("tool_messages") or [one]]
    said = chat([_renamed(message) for message in flat])
    if said and said[0].acts and said[0].message["content"] == _GREETING:
        said[0].step["train"] = False
    return said


def _renamed(message: Object) -> Object:
    is_users = message.get("requestor") == "user" or (
        message.get("role") == "user" and message.get("tool_calls")
    )
    kept = rest(message, "raw_data", "requestor") | ({"requestor": "user"} if is_users else {})
    if message.get("role") != "tool":
        return kept
    failed = truth(message.get("error"), "error")
    return rest(kept, "id", "error") | {"tool_call_id": message.get("id"), "is_error": failed}


def _tools(world: Object) -> list[Object]:
    signatures = mapping(world.get("tool_defs"), "tool_defs").values()
    return [
        {"name": one["name"], "description": one.get("doc"), "parameters": one.get("params")}
        for one in signatures
    ]


def _checked(run: Object) -> Object | None:
    """Return what this run was really checked against: some files number their tasks otherwise."""
    info = mapping(run.get("reward_info"), "reward_info")
    has_none = "No actions to evaluate" in str(info.get("info"))  # the checks are then null
    if info.get("action_checks") is None and not has_none:
        return None
    actions, outputs = (listed(info.get(k), k) for k in ("action_checks", "communicate_checks"))
    return {
        "actions": [check["action"] for check in actions],
        "communicate_info": [check["info"] for check in outputs],
    }


def reference(criteria: Object | None) -> Object | None:
    if not criteria:
        return None
    actions = [
        {"name": action["name"], "arguments": action.get("arguments") or {}}
        | {
            name: action[name]
            for name in ("requestor", "compare_args")
            if action.get(name) is not None
        }
        for action in listed(criteria.get("actions"), "evaluation_criteria.actions")
    ]
    return {"actions": actions, "outputs": criteria.get("communicate_info") or []}
