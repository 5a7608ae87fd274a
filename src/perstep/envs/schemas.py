"""Holding tool calls, and what tools return, to their JSON schemas."""

from collections.abc import Sequence
from typing import Any

from perstep.core.episode import Tool
from perstep.core.errors import InputError, needs_extras, unknown
from perstep.core.steps import Call


def call_fault(call: Call, tools: Sequence[Tool]) -> str | None:
    """Say what is wrong with a call, if anything. An argument that its tool lacks is wrong."""
    functions = {f.get("name", ""): f for f in (tool.get("function", tool) for tool in tools)}
    if call.name not in functions:
        return str(unknown("tool", call.name, functions))
    if not isinstance(call.arguments, dict):
        return f"the arguments of {call.name} must be a JSON object"
    parameters = functions[call.name].get("parameters") or {}
    closed = {"unevaluatedProperties": False} if "properties" in parameters else {}
    found = fault(call.arguments, closed | parameters)
    return found and f"{call.name}: {found}"


def fault(value: Any, schema: dict[str, Any]) -> str | None:
    """Say where and how a value breaks a schema, if it does. No `$ref` is ever fetched."""
    with needs_extras():
        from jsonschema import Draft202012Validator, exceptions, validators
        from referencing import Registry
        from referencing.exceptions import Unresolvable

    kind = validators.validator_for(schema, Draft202012Validator)
    try:
        kind.check_schema(schema)
        error = exceptions.best_match(kind(schema, registry=Registry()).iter_errors(value))
    except exceptions.SchemaError as broken:
        raise InputError(f"a tool's schema is not valid: {broken.message:.200}") from broken
    except (Unresolvable, RecursionError) as broken:
        raise InputError("a tool's schema has a $ref that does not end within it") from broken
    return ": ".join([*map(str, error.absolute_path), error.message]) if error else None
