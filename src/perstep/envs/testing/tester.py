"""Runs tests against a solution that lives in another process, and prints a verdict on each.

The solution's process is forked before the tests are read, and it has no way to the verdicts. So
it can neither look up an expected value nor pass by exiting, printing or patching a library.
"""

import ast
import builtins
import ctypes
import importlib
import json
import linecache
import os
import random
import re
import reprlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NoReturn

from .remote import SOLUTION, Gone, Peer, explained, is_library  # the sandbox has no perstep

_PR_SET_DUMPABLE = 4
_ENDED = "The program ended before the test did."
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxlist = _brief.maxtuple = _brief.maxset = _brief.maxdict = 30


def main(mode: str, *flags: str) -> None:
    del sys.path[0]  # the work folder, where the solution could plant a module
    random.seed(0)
    source = Path(SOLUTION).read_text(encoding="utf-8")
    if mode == "program":
        note("ready")
        run_program(source, "trace" in flags)
    else:
        run_tests(fork_solution(source, "trace" in flags), json.load(sys.stdin))


def note(line: str) -> None:
    os.write(int(os.environ["NOTES_FD"]), f"{line}\n".encode())


def execute(source: str, module: ModuleType, trace: bool) -> None:
    linecache.cache[SOLUTION] = (len(source), None, source.splitlines(keepends=True), SOLUTION)
    sys.modules[module.__name__] = module
    code = compile(source, SOLUTION, "exec")
    if trace:
        note_lines(code)
    exec(code, vars(module))


def note_lines(code: CodeType) -> None:
    """Note the lines that can run, and from now on each that does, when it first does."""
    seen: set[int] = set()

    def lines(code: CodeType) -> Iterator[int]:
        yield from (line for _, _, line in code.co_lines() if line)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from lines(inner)

    def tracer(frame: Any, event: str, _: Any) -> Any:
        if frame.f_code.co_filename != SOLUTION:
            return None
        if event == "line" and frame.f_lineno not in seen:
            seen.add(frame.f_lineno)
            note(f"ran {frame.f_lineno}")
        return tracer

    note("\n".join(f"line {line}" for line in set(lines(code))))
    importlib.import_module("threading").settrace(tracer)
    sys.settrace(tracer)


def run_program(source: str, trace: bool) -> None:
    sys.argv = [SOLUTION]
    try:
        execute(source, ModuleType("__main__"), trace)
    except Exception as error:
        sys.exit(explained(error))


def fork_solution(source: str, trace: bool) -> Peer:
    if sys.platform == "linux" and ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
        raise OSError("cannot close the tester's memory")
    (requests, ask), (answers, answer) = os.pipe(), os.pipe()
    if os.fork() == 0:
        os.close(ask)
        os.close(answers)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # in place of the tests
        os.dup2(2, 1)  # in place of the verdicts
        serve(Peer(os.fdopen(requests), os.fdopen(answer, "w"), wary=False), source, trace)
    os.close(requests)
    os.close(answer)
    return Peer(os.fdopen(answers), os.fdopen(ask, "w"), wary=True)


def serve(tester: Peer, source: str, trace: bool) -> NoReturn:
    module = ModuleType("solution")

    def load(given: str) -> None:
        exec(given, vars(module))
        execute(source, module, trace)

    def offer(names: list[str]) -> dict[str, Any]:
        found = {name: value for name, value in vars(module).items() if name in names}
        return {name: [] if is_library(name, value) else [value] for name, value in found.items()}

    sys.stdout = sys.stderr  # which writes each line at once
    tester.operations |= {"load": load, "offer": offer}
    try:
        tester.listen()
    finally:
        os._exit(0)


def run_tests(solution: Peer, job: dict[str, Any]) -> None:
    """Print null for each test that passes, and for each other a text that says why not."""
    verdicts, sys.stdout = sys.stdout, sys.stderr
    names: dict[str, Any] = {"__name__": "tests"}
    exec(job["given"], names)
    for name in job["own"]:
        names.pop(name, None)

    def tell(verdict: str | None) -> None:
        print(json.dumps(verdict), file=verdicts, flush=True)

    tell("ready")
    broken = failure(solution, partial(prepare, solution, job, names))
    for test in job["tests"]:
        tell(broken or failure(solution, partial(check, test, names)))


def prepare(solution: Peer, job: dict[str, Any], names: dict[str, Any]) -> None:
    """Take from the solution the names that the tests need and the task does not define."""
    solution.ask("load", job["given"])
    known = {*names, *vars(builtins)} - {*job["own"]}
    tree = ast.parse(source := "\n".join([job["setup"], *job["tests"]]))
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    used |= set(re.findall(r"\bsolution\.(\w+)", source))
    used |= {node.name for node in ast.walk(tree) if isinstance(node, ast.alias)}
    wanted = sorted(used - known)
    offered = solution.ask("offer", wanted)
    for name in filter(offered.__contains__, wanted):
        if name in sys.stdlib_module_names and not offered[name]:
            names[name] = importlib.import_module(name)  # our own copy, which is not patched
        else:
            names[name] = offered[name][0]
    module = sys.modules["solution"] = ModuleType("solution")  # for tests that import it
    vars(module).update({name: names[name] for name in used if name in names})
    exec(job["setup"], names)


def check(test: str, names: dict[str, Any]) -> None:
    match (tree := ast.parse(test)).body:
        case [ast.Assert(ast.Compare(left, [ast.Eq()], [right]))]:
            sides = (compile(ast.Expression(side), "test", "eval") for side in (left, right))
            got, expected = (eval(side, names) for side in sides)
            if not got == expected:
                raise AssertionError(f"the left side is {_brief.repr(got)}")
        case _:
            defined = defined_tests(tree)  # if there are any, we run them in place of a main block
            names["__name__"] = "tests" if defined else "__main__"
            tree.body = [s for s in tree.body if not ast.unparse(s).startswith("unittest.main(")]
            exec(compile(tree, "test", "exec"), names)
            for name in defined:
                run_defined(names[name])


def defined_tests(tree: ast.Module) -> list[str]:
    """Return the functions and classes that pytest or unittest would collect, fixtures aside."""

    def is_test(node: ast.FunctionDef | ast.ClassDef) -> bool:
        if isinstance(node, ast.FunctionDef):
            return node.name.startswith("test") and not node.args.args
        has_tests = any(getattr(inner, "name", "").startswith("test") for inner in node.body)
        return has_tests and "Test" in " ".join([node.name, *map(ast.unparse, node.bases)])

    nodes = (node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return [node.name for node in nodes if is_test(node)]


def run_defined(test: Any) -> None:
    """Call a test function, or each test of a class. The first that fails raises."""
    if isinstance(test, FunctionType):
        test()
        return
    for name in (n for n in dir(test) if n.startswith("test") and callable(getattr(test, n))):
        if hasattr(test, "debug"):  # unittest's, with its setUp and tearDown
            test.setUpClass()
            test(name).debug()
        else:
            getattr(test(), name)()


def failure(solution: Peer, trial: Callable[[], None]) -> str | None:
    try:
        with suppress(Gone):
            trial()
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and not hasattr(error, "told"):
            print(json.dumps({"fault": str(error)}), file=sys.__stdout__, flush=True)
        return explained(error)
    return _ENDED if solution.gone else None


if __name__ == "__main__":
    main(*sys.argv[1:])
