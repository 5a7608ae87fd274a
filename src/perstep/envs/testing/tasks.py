"""A coding task, as data sets spell it: its prompt, its tests and its solution."""

import ast
import json
import re
import warnings
from threading import Lock
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from perstep.envs.base import TaskRow
from perstep.envs.sandbox import Sandbox
from perstep.envs.testing.suite import Case, Suite
from perstep.envs.testing.tester import defined_tests

_DEFINITIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign)
_parsing = Lock()  # the warning filters are shared by all threads


def _tests(value: Any) -> Any:
    """Read a list of tests, one test, or columns of inputs and outputs. Any may be JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = json.loads(value)
    if isinstance(value, dict):
        if value.get("fn_name"):
            raise ValueError("cases with fn_name are not supported: write them as asserts")
        inputs, outputs = (value.get(f"{key}s", value.get(key)) for key in ("input", "output"))
        if isinstance(inputs, list) and isinstance(outputs, list):
            return [{"input": i, "output": o} for i, o in zip(inputs, outputs, strict=True)]
    return value if isinstance(value, list) else [value] if value else []


def _column(*names: str, **options: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), **options)


_Tests = Annotated[list[str | Case], BeforeValidator(_tests)]


class CodeTask(TaskRow):
    """A row in the shape of HumanEval, of MBPP, or of a contest problem."""

    prompt: str = _column("prompt", "text", "question", "query", "description", "problem")
    tests: _Tests = _column(
        "tests", "test_list", "test", "private_tests", "input_output", min_length=1
    )
    public_tests: _Tests | None = None
    entry_point: str | None = Field(None, pattern=r"^[^\W\d]\w*$")
    setup: str | list[str] | None = _column(
        "setup", "test_setup_code", "test_imports", default=None
    )
    solution: str | None = _column("solution", "canonical_solution", "code", "gold", default=None)

    @model_validator(mode="after")
    def _tests_can_fail(self) -> Self:
        snippets = [
            test for test in self.tests + (self.public_tests or []) if isinstance(test, str)
        ]
        for code in (self.setup_code, *snippets):
            if _parsed(code) is None:
                raise ValueError(f"this test is not valid Python: {code!r:.60}")
        for test in snippets:
            tree = _parsed(self._called(test)) or ast.Module([], [])
            for name in re.findall(r"^def (test\w*)\(\s*\w", test, re.MULTILINE):
                if len(re.findall(rf"\b{name}\b", test)) == 1:
                    raise ValueError(f"nothing calls {name}: pytest's fixtures are not supported")
            if all(map(_is_idle, tree.body)) and not defined_tests(tree):
                raise ValueError(f"this test runs nothing (is entry_point missing?): {test!r:.60}")
        return self

    @property
    def setup_code(self) -> str:
        return "\n".join(self.setup) if isinstance(self.setup, list) else self.setup or ""

    @property
    def starter(self) -> str:
        """The prompt made whole, if it is code that ends in the function to be completed."""
        if not re.search(rf"^def {self.entry_point}\(", self.prompt, re.MULTILINE):
            return ""
        candidates = (self.prompt, f"{self.prompt.rstrip()}\n    pass\n")
        return next(filter(_parsed, candidates), "")

    def split(self, public: int) -> tuple[list[str | Case], list[str | Case]]:
        """Return the public and the hidden tests. At least one is hidden."""
        tests = self._runnable(self.tests)
        if self.public_tests is not None:
            return self._runnable(self.public_tests), tests
        shown = min(public, len(tests) - 1)
        return tests[:shown], tests[shown:]

    def suite(self, sandbox: Sandbox) -> Suite:
        defined = re.findall(r"^(?:def|class) +(\w+)", self.solution or "", re.MULTILINE)
        own = [self.entry_point] if self.entry_point else defined
        return Suite(sandbox, self.starter, self.setup_code, own)

    def _runnable(self, tests: list[str | Case]) -> list[str | Case]:
        return [self._called(test) if isinstance(test, str) else test for test in tests]

    def _called(self, test: str) -> str:
        """HumanEval's tests define `check`, and leave it to us to call it."""
        is_uncalled = re.search(r"^def check\(", test, re.M) and "\ncheck(" not in test
        return f"{test}\ncheck({self.entry_point})\n" if self.entry_point and is_uncalled else test


def _is_idle(statement: ast.stmt) -> bool:
    """Say whether a statement is a definition or a docstring, and so tests nothing."""
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_text or isinstance(statement, _DEFINITIONS)


def _parsed(code: str) -> ast.Module | None:
    try:
        with _parsing, warnings.catch_warnings(action="ignore"):  # of escapes such as "\d"
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
