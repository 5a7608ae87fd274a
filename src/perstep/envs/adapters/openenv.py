"""An OpenEnv environment: a running server, or a class."""

import json
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json, to_jsonable_python

from perstep.core.episode import Tool, canonical, text_of
from perstep.core.errors import InputError, needs_extras
from perstep.core.protocols import Action
from perstep.core.steps import Call, calls, strip_reasoning
from perstep.envs import hooks
from perstep.envs.base import Start, schema

if TYPE_CHECKING:
    from perstep.envs.adapters.openenv_sessions import Reply, Session


class OpenEnv:
    """An action with one field is written as text, and any other as a tool call."""

    def __init__(
        self,
        url: str | None = None,
        environment: hooks.Hook | None = None,
        system: str | None = None,
        forfeit: float = -1.0,
    ) -> None:
        if bool(url) == bool(environment):
            raise InputError("give one of env.url, a running server, and env.environment, a class")
        self._url, self._system = (url or "").rstrip("/"), system
        self._make = hooks.loaded(environment, "class") if environment else None
        self._is_paid = False
        self._forfeit, self._wasted = forfeit, 0
        self._lowest = forfeit

    def preflight(self, tasks: Sequence[Any]) -> None:
        if odd := [task for task in tasks if not isinstance(task, dict)]:
            raise InputError(f"env.data: a task is the arguments of reset, not {odd[0]!r:.60}")
        with closing(self):
            self._open(seed=0)

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        self._open(seed)
        shape = self._session.schema
        fields = {k: v for k, v in shape.get("properties", {}).items() if k != "metadata"}
        self._is_mcp = fields.get("type", {}).get("const") == "call_tool"
        self._field = _only_field(fields, shape)
        reply = self._session.reset({"seed": seed} | (options.get("task") or {}))
        info = self._info(reply) | {"system": self._system}
        if self._is_mcp:
            info["tools"] = self._mcp_tools()
        elif self._field is None:
            info["tools"] = [
                schema("act", shape.get("description", ""), shape | {"properties": fields})
            ]
        elif hint := self._field[1].get("description"):
            info["system"] = f"{self._system or ''}\nReply with only this: {hint}".strip()
        return _text(reply.observation) or "Begin.", info

    def step(self, action: Action) -> tuple[Any, float | None, bool, bool, dict[str, Any]]:
        asked = calls({"tool_calls": action.tool_calls})
        if self._is_mcp and not asked:  # the agent is done with the tools
            return None, 0.0 if self._is_paid else None, True, False, {}
        shown, rewards, done, info = [], [], False, dict[str, Any](valid=True)
        for fields in (
            map(self._from_call, asked) if asked else [self._from_text(strip_reasoning(action))]
        ):
            if done:
                shown.append("Not done: the episode is over.")
            elif fault := self._fault(fields):
                shown.append(f"Error: {fault}")
                rewards.append(0.0)
                info["valid"] = False
                self._wasted += 1
            else:
                reply = self._session.step(fields)
                shown.append(_text(reply.observation) or "Done.")
                rewards += [] if reply.reward is None else [float(reply.reward)]
                self._is_paid |= reply.reward is not None
                done, info = reply.done, info | self._info(reply)
        self._lowest = min([self._lowest, *rewards])
        return shown, sum(rewards) if rewards or self._is_paid else None, done, False, info

    def wrap_up(self) -> dict[str, Any]:
        """Give the episode up. Each invalid action costs the worst reward, or a forfeit."""
        return {"outcome": self._forfeit + self._wasted * self._lowest, "success": False}

    def close(self) -> None:
        if hasattr(self, "_session"):
            self._session.close()

    def _open(self, seed: int) -> None:
        with needs_extras():
            import openenv  # noqa: F401  # before what it brings along, so that it is named

            from perstep.envs.adapters.openenv_sessions import Local, Remote
        self._session: Session = Local(self._make, seed) if self._make else Remote(self._url)

    def _mcp_tools(self) -> list[Tool]:
        listing = self._session.step({"type": "list_tools"}).observation
        if not listing.get("tools"):
            raise RuntimeError(f"the environment lists no tools: {listing!r:.200}")
        return [schema(t["name"], t["description"], t["input_schema"]) for t in listing["tools"]]

    def _from_call(self, call: Call) -> Any:
        if self._is_mcp:
            return {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
        return call.arguments if call.name == "act" else None

    def _from_text(self, text: str) -> Any:
        value: Any = text
        if self._field is None or self._field[1].get("type") != "string":
            with suppress(ValueError):
                value = from_json(text, allow_inf_nan=False)
        elif "enum" in self._field[1]:
            value = text.strip()
        return {self._field[0]: value} if self._field else value

    def _fault(self, fields: Any) -> str | None:
        if isinstance(fields, dict):
            return self._session.fault(fields)
        return "reply in plain text." if self._field else "call the tool act with its arguments."

    def _info(self, reply: "Reply") -> dict[str, Any]:
        info: dict[str, Any] = {}
        if self._field:
            allowed = reply.observation.get("legal_actions") or self._field[1].get("enum")
            info["choices"] = list(map(canonical, allowed)) if allowed else None
        if metadata := reply.observation.get("metadata"):
            info["metadata"] = metadata
            if isinstance(metadata.get("success"), bool):
                info["success"] = metadata["success"]
        return info


def _only_field(fields: dict[str, Any], shape: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """Return the name and schema of an action's field, if it has just one, which is no object."""
    if len(fields) != 1:
        return None
    [(name, field)] = fields.items()
    field = shape.get("$defs", {}).get(field.get("$ref", "").rpartition("/")[2], {}) | field
    return (
        (name, field) if field.get("type") in ("string", "integer", "number", "boolean") else None
    )


def _text(observation: dict[str, Any]) -> str:
    """Return an observation's only field, or all as JSON. Its metadata is not for the agent."""
    plain = to_jsonable_python(observation, fallback=repr, bytes_mode="base64")
    fields = {k: v for k, v in plain.items() if k != "metadata" and v is not None}
    if "tool_name" in fields and fields.keys() <= {"tool_name", "result", "error"}:
        if error := fields.get("error"):
            return f"Error: {error['message']}"
        result = fields.get("result", "")
        return (
            text_of(result)
            if isinstance(result, dict) and "content" in result
            else canonical(result)
        )
    if len(fields) == 1 and isinstance(only := next(iter(fields.values())), str):
        return only
    return json.dumps(fields, ensure_ascii=False) if fields else ""
