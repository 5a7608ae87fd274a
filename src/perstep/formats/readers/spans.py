"""Spans, from each wrapper in which traces are exported."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from perstep.formats.records import Object
from perstep.formats.values import listed, nested

_WRAPPERS = (
    "resourceSpans resource_spans batches scopeSpans scope_spans instrumentationLibrarySpans "
    "data spans"
).split()
_PREFIXES = ("gen_ai.", "openinference.")


class Span(NamedTuple):
    trace: str | None
    id: str | None
    parent: str | None
    start: float
    attributes: Object
    error: str | None


def holds_spans(record: Any) -> bool:
    """Recognise OTLP, Tempo, Jaeger, the Python SDK's spans, or one span's bare attributes."""
    if not isinstance(record, dict):
        return False
    if record.keys() & {"spanId", "spanID"} or ("attributes" in record and "context" in record):
        return True
    inner = [record[name] for name in _WRAPPERS if isinstance(record.get(name), list)]
    return any(holds_spans(found[0]) for found in inner if found) or (
        ("span_id" in record and "attributes" in record) or _is_bare(record)
    )


def spans(record: Object) -> Iterator[Span]:
    if wrappers := [name for name in _WRAPPERS if isinstance(record.get(name), list)]:
        for inner in record[wrappers[0]]:
            yield from spans(inner)
    elif _is_bare(record):
        yield Span(None, None, None, 0, record, None)
    elif holds_spans(record):
        yield _span(record)


def under(attributes: Object, prefix: str) -> Any:
    """Return what flat keys spell: `a.0.b` under `a` is `[{"b": ...}]`."""
    if prefix in attributes:
        return nested(attributes[prefix])
    tree: Object = {}
    for name, value in attributes.items():
        if name.startswith(f"{prefix}."):
            *branches, leaf = name.removeprefix(f"{prefix}.").split(".")
            node = tree
            for branch in branches:
                node = node.setdefault(branch, {})
            node[leaf] = value
    return _with_lists(tree) or None


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if node and all(name.isdigit() for name in node):
        return [_with_lists(node[name]) for name in sorted(node, key=int)]
    return {name: _with_lists(inner) for name, inner in node.items()}


def _is_bare(record: Object) -> bool:
    return any(name.startswith(_PREFIXES) for name in record)


def _span(raw: Object) -> Span:
    ids = raw | (raw.get("context") or {})
    attributes = _attributes(raw.get("attributes") or raw.get("tags"))
    for event in raw.get("events") or raw.get("logs") or ():
        attributes = _attributes(event.get("attributes") or event.get("fields")) | attributes
    above: Object = raw.get("parent") or next(iter(raw.get("references") or ()), {})
    parent = _first(raw, "parentSpanId", "parent_span_id", "parent_id")
    status = raw["status"] if isinstance(raw.get("status"), dict) else raw
    code = _first(status, "code", "status_code") or _first(attributes, "otel.status_code") or ""
    failed = code == "2" or "error" in code.lower() or "error.type" in attributes
    cause = _first(status | attributes, "message", "description", "exception.message", "error.type")
    return Span(
        _first(ids, "traceId", "traceID", "trace_id"),
        _first(ids, "spanId", "spanID", "span_id"),
        parent or _first(above, "span_id", "spanID"),
        _time(_first(raw, "startTimeUnixNano", "start_time_unix_nano", "startTime", "start_time")),
        attributes,
        (cause or "error") if failed else None,
    )


def _first(of: Object, *names: str) -> str | None:
    return next((str(of[name]) for name in names if of.get(name)), None)


def _time(start: str | None) -> float:
    try:
        return float(start or 0)
    except ValueError:
        return datetime.fromisoformat(start or "").timestamp()


def _attributes(given: Any) -> Object:
    """Return flat attributes from OTLP's and Jaeger's lists, or from an object of any depth."""
    if not isinstance(given := nested(given), dict):
        return {one["key"]: _value(one.get("value")) for one in listed(given, "attributes")}
    flat: Object = {}
    for name, value in given.items():
        inner = _attributes(value) if isinstance(value, dict) and "." not in name else {}
        flat |= {f"{name}.{k}": v for k, v in inner.items()} or {name: value}
    return flat


def _value(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    kind = next(iter(value), "")
    inner: Any = value.get(kind)
    if kind.startswith("array"):
        return [_value(item) for item in inner.get("values", ())]
    if kind.startswith("kvlist"):
        return {one["key"]: _value(one.get("value")) for one in inner.get("values", ())}
    return inner
