"""Loading a user's part, model or data by its name."""

import ast
import hashlib
import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, TypeAlias

from pydantic import AfterValidator

from perstep.core.errors import InputError, log, needs_extras, unknown
from perstep.core.protocols import Part
from perstep.core.scripts import without_training

_SECRET = re.compile(r"(?i)https?://([^/#]*@|.*[?&#,][\w-]*(key|token|secret|password)=)")
_given: dict[str, Part] = {}


def load(name: str, kind: str, builtin: Mapping[str, str] | None = None) -> Part:
    """Return the part called `file.py:name`, `package.module:name`, or one of `builtin`."""
    part: Part = find(name, kind, builtin)
    if not callable(part):
        raise InputError(f"the {kind} {name} is not a class or a function")
    return part


def find(
    name: str, kind: str, builtin: Mapping[str, str] | None = None, *, may_train: bool = False
) -> Any:
    """As `load`, for a value of any type. `may_train` is that of `import_file`."""
    if name in _given:
        return _given[name]
    builtin = builtin or {}
    source, _, attribute = builtin.get(name, name).rpartition(":")
    if not source:
        raise unknown(kind, name, builtin, "Name your own as file.py:name or package.module:name.")
    if attribute.endswith(">") or "<locals>" in attribute:
        raise InputError(
            f"the {kind} {attribute} was made in Python, and has no name to load it by. "
            "To resume its run, call perstep.train as before, with resume=True."
        )
    try:
        with needs_extras():
            if source.endswith(".py"):
                part: Any = import_file(Path(source), may_train=may_train)
            else:
                part = importlib.import_module(source)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot load the {kind} {name}: {describe(error)}") from error
    for word in attribute.split("."):
        if not hasattr(part, word):
            raise unknown(f"name in {source}:", word, (n for n in dir(part) if n[0] != "_"))
        part = getattr(part, word)
    return part


def name_of(part: str | Part) -> str:
    """Return a name under which `load` finds the part from any working folder."""
    if isinstance(part, str):
        source, colon, attribute = part.rpartition(":")
        return f"{Path(source).resolve()}{colon}{attribute}" if source.endswith(".py") else part
    named = part if hasattr(part, "__qualname__") else type(part)
    script = getattr(sys.modules.get(named.__module__), "__file__", None)
    source = script if script and named.__module__ == "__main__" else named.__module__
    return name_of(f"{source}:{named.__qualname__}")


def part_name(part: str | Path | Part) -> str:
    """Return a name for `load`. A function is found by it even if it has no file of its own."""
    if not callable(part):
        return str(part)
    if getattr(part, "__name__", "<")[0] == "<":
        raise InputError(f"{part!r:.60} has no name to go by: define it with `def`")
    _given[name := name_of(part)] = part
    return name


def located(name: str | Path) -> str:
    """Return a name under which a model, or a data set, is found from any working folder."""
    if _SECRET.match(str(name)):
        raise InputError("a URL is saved and shown, so it may hold no password or key")
    is_path = "://" not in str(name) and Path(name).exists()
    return str(Path(name).resolve() if is_path else name)


PartName: TypeAlias = Annotated[str, AfterValidator(name_of)]
"""The type of a setting that names a user's function, as `file.py:name`."""
Location: TypeAlias = Annotated[str | Path, AfterValidator(located)]
"""The type of a setting that names a model or data: a path, a hub name or a URL."""


def describe(error: BaseException) -> str:
    """Return an exception from a user's code as one line, with the place that raised it."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((sys.prefix, sys.base_prefix, "<", _PACKAGE))
    ]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


_PACKAGE = str(Path(__file__).parents[1])


def import_file(path: Path, *, may_train: bool = False) -> ModuleType:
    """Run a file once per content, with its folder importable as for `python file.py`.

    A file that `may_train` could be another trainer's script, and is run only as far as that.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    path = path.resolve()
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:8]}"
    script, line = without_training(_parsed(path)) if may_train else (None, None)
    name += "_cut" if line else ""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        script = script or _parsed(path)
        if line:
            log.warning(f"{path.name} starts a training at line {line}, which is not run.")
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        sys.modules[name] = importlib.util.module_from_spec(spec)
        if any(isinstance(node, ast.ImportFrom) and node.level for node in script.body):
            _join_package(sys.modules[name], path)
        try:
            exec(compile(script, str(path), "exec"), vars(sys.modules[name]))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _parsed(path: Path) -> ast.Module:
    return ast.parse(path.read_bytes(), str(path))


def _join_package(module: ModuleType, path: Path) -> None:
    """Let a file's relative imports find the package that it lies in."""
    folders = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    if folders:
        sys.path.append(str(folders[-1].parent))
        module.__package__ = ".".join(folder.name for folder in reversed(folders))
        module.__spec__ = None  # Python warns if it disagrees with `__package__`


@contextmanager
def naming_errors(part: str) -> Iterator[None]:
    """Tell an error in a user's own part as one line, with the place that raised it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or ".py:" not in part:
            raise
        raise InputError(f"{part} raised {describe(error)}") from error
