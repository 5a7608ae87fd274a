"""Importing a training script for its functions and data, without starting its training."""

import ast
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

from perstep.core.errors import InputError

_TRAINS = re.compile(
    r"(\w+\.)*(\w*(GRPO|RLOO|PPO|DPO|KTO|SFT)\w*Trainer\w*|Trainer|\w*[tT]rainer\.train)"
    r"|perstep\.train"
)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_TRAINERS_OWN = ("model", "args", "peft_config", "processing_class")


def without_training(script: ast.Module) -> tuple[ast.Module, int | None]:
    """Return the statements that are safe to run, and the line at which the script would train.

    From that line on, only definitions are kept. Before it, the trainer's model, tokenizer and
    arguments are left out unless something else reads them: they may need a GPU, or an older TRL.
    """
    functions = _functions(script)
    for place, statement in enumerate(script.body):
        if trainer := next(_trainings(statement, dict(functions)), None):
            later = [s for s in script.body[place:] if isinstance(s, _DEFINITIONS)]
            kept = _less_trainers_own([*script.body[:place], *later], trainer)
            return ast.Module(kept, []), statement.lineno
    return script, None


def require_no_training(function: object) -> None:
    """Refuse a script's function, such as its `main`, if calling it would start a training."""
    if not inspect.isfunction(function) or not (path := Path(inspect.getfile(function))).is_file():
        return
    call = ast.Expr(ast.Call(ast.Name(function.__qualname__), [], []))
    if any(_trainings(call, _functions(ast.parse(path.read_bytes())))):
        raise InputError(
            f"{function.__name__} in {path.name} would start a training. To use what it builds, "
            "call perstep.train there in place of the trainer: see `perstep docs moving`."
        )


def _functions(script: ast.Module) -> dict[str, ast.FunctionDef]:
    return {s.name: s for s in script.body if isinstance(s, ast.FunctionDef)}


def _trainings(statement: ast.stmt, functions: dict[str, ast.FunctionDef]) -> Iterator[ast.Call]:
    """Yield the calls that make or start a trainer, following each of `functions` once."""
    for call in (node for node in _run_by(statement) if isinstance(node, ast.Call)):
        if _TRAINS.fullmatch(name := ast.unparse(call.func)):
            yield call
        elif name in functions:
            for inner in functions.pop(name).body:
                yield from _trainings(inner, functions)


def _less_trainers_own(statements: list[ast.stmt], trainer: ast.Call) -> list[ast.stmt]:
    given = [*trainer.args[:1], *(k.value for k in trainer.keywords if k.arg in _TRAINERS_OWN)]
    own = {value.id for value in given if isinstance(value, ast.Name)}
    for definition in (s for s in statements if isinstance(s, _DEFINITIONS)):
        own -= _bound_and_read(definition)[1]
    kept = []
    for statement in reversed(statements):
        bound, read = _bound_and_read(statement)
        if bound - own or not own & (bound | read):
            kept.append(statement)
            own -= read
    return kept[::-1]


def _bound_and_read(statement: ast.stmt) -> tuple[set[str], set[str]]:
    """Return the global names that a statement binds or changes, and those that it may read."""
    nodes = list(ast.walk(statement))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    read = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    if not isinstance(statement, _DEFINITIONS):
        return bound | {name for node in nodes for name in _changed(node)}, read
    return {statement.name}, read - bound - {n.arg for n in nodes if isinstance(n, ast.arg)}


def _changed(node: ast.AST) -> list[str]:
    """Return the name that a node changes in place, as `rows.append(x)` and `rows[0] = x` do."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(owner))):
            pass
        case ast.Attribute(owner, ctx=ast.Store()) | ast.Subscript(owner, ctx=ast.Store()):
            pass
        case _:
            return []
    return re.findall(r"^\w+", ast.unparse(owner))


def _run_by(statement: ast.stmt) -> Iterator[ast.AST]:
    """Yield the nodes that an import runs: none of a definition, or of a `__main__` guard."""
    waiting: list[ast.AST] = [statement]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.If) and "__name__ == '__main__'" in ast.unparse(node.test):
            waiting += node.orelse
        elif not isinstance(node, (*_DEFINITIONS, ast.Lambda)):
            yield node
            waiting += reversed(list(ast.iter_child_nodes(node)))
