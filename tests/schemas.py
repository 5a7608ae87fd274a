"""Tools and an answer whose schemas are bounded, so that even a random model comes to an end."""

import json

import jsonschema


def closed(required, **properties):
    schema = {"type": "object", "properties": properties, "required": required}
    return schema | {"additionalProperties": False}


def tool(name, parameters, **more):
    function = {"name": name, "description": "Any.", "parameters": parameters}
    return {"type": "function", "function": function | more}


SHORT = {"type": "string", "maxLength": 4}
POINT = closed(["x"], x={"type": "integer", "minimum": 0, "maximum": 9}, on={"enum": ["a", "b"]})
ORDER = {"$defs": {"Point": POINT}} | closed(
    ["part", "urgent"],
    part=SHORT,
    code={"type": "string", "pattern": r"^[a-c]/\d$"},
    count={"anyOf": [{"type": "integer", "minimum": 1, "maximum": 50}, {"type": "null"}]},
    places={"type": "array", "items": {"$ref": "#/$defs/Point"}, "maxItems": 2},
    tags={"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2},
    urgent={"type": "boolean"},
)
SCHEMAS = {"order_part": ORDER, "order": closed([])}
TOOLS = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
ANSWER = closed(["name", "note"], name={"enum": ["x", "y"]}, note=SHORT)
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": ANSWER, "strict": True}}


def valid_calls(message):
    """Return the names of a message's calls, each of which must fit its tool."""
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    for function in functions:
        jsonschema.validate(json.loads(function["arguments"]), SCHEMAS[function["name"]])
    return [function["name"] for function in functions]


def valid_answer(text):
    jsonschema.validate(answer := json.loads(text), ANSWER)
    return answer
