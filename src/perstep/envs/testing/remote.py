"""Using the objects of another process, which is not trusted.

Plain values are copied as JSON, so an object that claims to equal everything arrives as what it
holds. Any other object stays where it is, behind a `Handle`. A handle has no arithmetic and
equals no plain value, since either would hand it the value that a test expects.
"""

import builtins
import importlib
import json
import operator
import sys
import traceback
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import partial
from types import ModuleType
from typing import IO, Any

SOLUTION = "solution.py"

_ATOMS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: (hex, partial(int, base=16)),  # decimal digits are limited
    bytes: (bytes.hex, bytes.fromhex),
    bytearray: (bytearray.hex, bytearray.fromhex),
    range: (lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    slice: (lambda s: [s.start, s.stop, s.step], lambda parts: slice(*parts)),
    timedelta: (lambda t: [t.days, t.seconds, t.microseconds], lambda parts: timedelta(*parts)),
    **{kind: (str, kind) for kind in (complex, Decimal, Fraction)},
    **{kind: (kind.isoformat, kind.fromisoformat) for kind in (datetime, date, time)},
}
_CONTAINERS = (Counter, OrderedDict, dict, list, tuple, set, frozenset, deque)
_KINDS = {kind.__name__: kind for kind in (*_ATOMS, *_CONTAINERS)}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (bool, getattr, iter, len, next, repr, setattr, str)},
    **{f.__name__: f for f in (operator.getitem, operator.setitem)},
    "instancecheck": lambda kind, value: isinstance(value, kind),
}
_INTERNAL = ("_", "ag_", "cr_", "gi_", "tb_")  # attributes that lead to a frame or a namespace


class Gone(BaseException):
    """The other process ended, or wrote nonsense."""


class Handle:
    """An object of the other process."""

    _peer: "Peer"
    _number: int

    def __init__(self, peer: "Peer", number: int) -> None:
        vars(self).update(_peer=peer, _number=number)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        result, changed = self._peer.ask("call", self, arguments, keywords)
        for index, after in changed:  # as by a sort in place
            before = arguments[index]
            before.clear()
            (before.extend if isinstance(before, list) else before.update)(after)
        return result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._peer.ask("eq", self, other) is True

    def __hash__(self) -> int:
        return 0


def _forwarded(operation: str) -> Callable[..., Any]:
    return lambda handle, *arguments: handle._peer.ask(operation, handle, *arguments)


for _name in _OPERATIONS:
    setattr(Handle, f"__{_name}__", _forwarded(_name))


class Peer:
    """One end of the line. While it waits for an answer, it serves the other end's requests."""

    def __init__(self, incoming: IO[str], outgoing: IO[str], wary: bool) -> None:
        self._incoming, self._outgoing, self._wary = incoming, outgoing, wary
        self._lent: dict[int, Any] = {}
        self._handles: dict[int, Handle] = {}
        self.operations = dict(_OPERATIONS)
        self.operations |= {"call": self._call, "eq": operator.eq}
        self.gone = False

    def ask(self, operation: str, *arguments: Any) -> Any:
        self._send(operation, arguments)
        return self.listen()

    def listen(self) -> Any:
        while True:
            kind, values = self._receive()
            if kind == "return":
                return values[0]
            if kind == "raise":
                raise _rebuilt(*values)
            try:
                if (
                    self._wary
                    and kind in ("getattr", "setattr")
                    and values[1].startswith(_INTERNAL)
                ):
                    raise AttributeError(values[1])
                self._send("return", [self.operations[kind](*values)])
            except Exception as error:
                base = next(k for k in type(error).__mro__ if k.__module__ == "builtins")
                self._send("raise", [base.__name__, str(error), explained(error)])

    def _call(self, function: Any, arguments: Any, keywords: Any) -> Any:
        mutable = [(i, a) for i, a in enumerate(arguments) if isinstance(a, list | dict | set)]
        before = [self._encoded(argument) for _, argument in mutable]
        result = function(*arguments, **keywords)
        pairs = zip(mutable, before, strict=True)
        return result, [item for item, was in pairs if self._encoded(item[1]) != was]

    def _send(self, kind: str, values: Any) -> None:
        line = json.dumps([kind, [self._encoded(value) for value in values]])
        try:
            print(line, file=self._outgoing, flush=True)
        except OSError:
            self.gone = True
            raise Gone from None

    def _receive(self) -> tuple[str, list[Any]]:
        try:
            kind, values = json.loads(self._incoming.readline())
            return kind, [self._decoded(value) for value in values]
        except Exception:
            self.gone = True
            raise Gone from None

    def _encoded(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | float | str):
            return value
        if isinstance(value, Handle):
            return ["yours", value._number]
        if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            plain = self._encoded(value.tolist())
            return ["array", plain] if value.ndim else plain
        for kind in type(value).__mro__:
            if kind in _ATOMS:
                return [kind.__name__, _ATOMS[kind][0](value)]
            if kind in _CONTAINERS:
                items = value.items() if isinstance(value, dict) else value
                return [kind.__name__, [self._encoded(item) for item in items]]
        self._lent[id(value)] = value
        return ["mine", id(value)]

    def _decoded(self, value: Any) -> Any:
        if not isinstance(value, list):
            return value
        tag, content = value
        if tag == "yours":
            return self._lent[content]
        if tag == "mine":
            return self._handles.setdefault(content, Handle(self, content))
        if tag == "array":
            return importlib.import_module("numpy").array(self._decoded(content))
        if (kind := _KINDS[tag]) in _ATOMS:
            return _ATOMS[kind][1](content)
        items = map(self._decoded, content)
        return kind(dict(items) if issubclass(kind, dict) else items)


def is_library(name: str, value: Any) -> bool:
    """Say whether a value is the standard library's module of that name."""
    return isinstance(value, ModuleType) and value.__name__ == name in sys.stdlib_module_names


def explained(error: BaseException) -> str:
    """Return an exception with the last lines of the solution that led to it."""
    if told := getattr(error, "told", None):
        return str(told)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == SOLUTION]
    lines = [*traceback.format_list(frames[-3:]), *traceback.format_exception_only(error)]
    return "".join(lines).rstrip()


def _rebuilt(name: str, message: str, told: str) -> Exception:
    """Return an exception that a test can catch by its built-in class."""
    kind = getattr(builtins, name, None)
    known = isinstance(kind, type) and issubclass(kind, Exception) and "Unicode" not in name
    error: Exception = (kind if kind and known else ValueError)(message)
    vars(error)["told"] = told
    return error
