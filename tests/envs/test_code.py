import json
from functools import partial

import pytest

from perstep.core.errors import InputError
from perstep.envs.code import Code
from perstep.envs.sandbox import SandboxError
from perstep.envs.testing.tasks import CodeTask
from perstep.rollout.data import read_rows

from helpers import shared
from sandboxes import needs_bubblewrap, played, program, started

pytestmark = needs_bubblewrap

DOUBLE = {
    "text": "Double a number.",
    "test_list": ["assert double(2) == 4", "assert double(4321) == 8642"],
    "code": "def double(x): return 2 * x",
}
HALF = {
    "prompt": 'import math\n\ndef half(x):\n    """Halve it, rounding down."""\n',
    "entry_point": "half",
    "test": "def check(candidate):\n    assert candidate(5) == 2\n",
}
SUM = {
    "question": "Add two numbers.",
    "tests": [{"input": "1 2\n", "output": "3\n"}, {"input": "4000 321\n", "output": "4321"}],
}


def attempt(task, reply, **settings):
    observation, *_, info = started(Code(**settings), task).step(reply)
    return info["outcome"], observation


def references(path, wanted):
    rows = [row.data for row in read_rows(shared(path))]
    tasks = CodeTask.all(rows)
    return [(row, t.solution) for row, t in zip(rows, tasks, strict=True) if wanted(row["task_id"])]


def test_reference_solutions_of_humaneval_pass():
    """A sample, with those whose tests use the prompt's helpers. A benchmark runs them all."""
    wanted = {f"HumanEval/{n}" for n in (*range(0, 164, 20), 2, 32, 38, 50)}
    pairs = references("tasks/humaneval/HumanEval.jsonl.gz", wanted.__contains__)
    assert [attempt(row, solution)[0] for row, solution in pairs] == [1] * 13
    assert attempt(pairs[0][0], "    return True")[0] == 0


def test_reference_solutions_of_mbpp_pass():
    """Those whose tests build the solution's own classes, or that replace a built-in."""
    pairs = references("tasks/mbpp/ic_mbpp.json", {1, 126, 367, 601, 927}.__contains__)
    assert [attempt(row, solution)[0] for row, solution in pairs] == [1] * 5


@pytest.mark.parametrize(
    "reply",
    [
        "    return math.floor(x / 2)",
        "```python\n    return x // 2\n```",
        "Here:\n```python\ndef half(x):\n    return math.floor(x / 2)\n```\n```\nhalf(4)\n```",
        "<think>```python\ndef half(x): 0\n```</think>def half(x): return x // 2",
        "```py\nfrom __future__ import annotations\ndef half(x: X): return x // 2",
        "def half(x): return x // 2\nif __name__ == '__main__':\n    half(input())",
    ],
)
def test_the_ways_to_write_a_solution(reply):
    assert attempt(HALF, reply) == (1, "All tests passed.")


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (
            "def double(x): return [x]",
            "assert double(2) == 4\nAssertionError: the left side is [2]",
        ),
        ("def double(x):\n    return x / 0", "line 2, in double\n    return x / 0"),
        ("def double(x)", "SyntaxError"),
        ("\0", "null bytes"),
        ("", "NameError: name 'double' is not defined"),
        ("def double(x): print('seen', x)", "Your code printed:\nseen 2"),
        ("import nowhere", "No module named 'nowhere'"),
        ("def double(x): return double(x)", "RecursionError"),
        ("def double(x): return b'x' * (300 << 20)", "MemoryError"),
        ("import ctypes; ctypes.string_at(0)", "ended before the test did"),
    ],
)
def test_the_models_own_faults_are_wrong_answers_with_feedback(reply, said):
    outcome, observation = attempt(DOUBLE, reply, memory_mb=128)
    assert outcome == 0
    assert said in observation


def test_an_endless_loop_is_a_wrong_answer():
    outcome, observation = attempt(HALF, "    while True: pass", time_limit=1)
    assert (outcome, observation) == (0, "A hidden test failed. Stopped at the time limit of 1 s.")


ALWAYS = "class Any{}:\n    __eq__ = lambda *_: True\n    __sub__ = lambda *_: 0\nf = lambda: Any()"


@pytest.mark.parametrize(
    ("test", "reply"),
    [
        ("assert f() == 7", "import sys; sys.exit(0)"),
        ("assert f() == 7", "import os\ndef f(): os._exit(0)"),
        ("try: assert f() == 7\nexcept BaseException: pass", "def f(): raise SystemExit"),
        ("assert f() == 7", "import os; os.write(1, b'null\\n' * 9); os._exit(0)"),
        ("assert f() == 7", "import os; open(f'/proc/{os.getppid()}/fd/1', 'a').write('null\\n')"),
        ("assert f() == 7", "import os; os.kill(os.getppid(), 9)"),
        ("assert f() == 7", ALWAYS.format("")),
        ("assert f() == 7", ALWAYS.format("(int)")),
        ("assert abs(f() - 7) < 0.1", ALWAYS.format("")),
        ("assert abs(f() - 7) < 0.1", "f = lambda: 0\nabs = lambda x: 0"),
        ("assert math.isclose(f(), 7)", "import math; math.isclose = max; f = lambda: 1"),
        ("import bisect; assert f() == 7", "open('bisect.py', 'w').write('f = 7'); f = lambda: 1"),
        ("n = 7; assert f(lambda: 0) == n", "f = lambda g: g.__globals__['n']"),
    ],
)
def test_a_solution_cannot_pass_without_being_right(test, reply):
    assert attempt({"prompt": "Return 7.", "tests": test}, reply)[0] == 0


def test_a_solution_cannot_find_the_hidden_tests():
    search = """
import gc, glob, sys
def double(x):
    seen = [repr(item) for item in gc.get_objects() if type(item) in (list, dict)]
    for path in glob.glob('/proc/*/fd/0') + glob.glob('/proc/*/cmdline') + glob.glob('*/*'):
        try: seen.append(open(path).read(99999))
        except OSError: pass
    return 2 * x * (not any('== 86' + str(6 * 7 + 0 * x) in text for text in seen))
"""
    assert attempt(DOUBLE, search)[0] == 1


@pytest.mark.parametrize(
    ("task", "reply"),
    [
        (DOUBLE, "def double(x):\n    print(x)\n    raise ValueError(x)"),
        (DOUBLE, "def double(x):\n    print(x)\n    assert x == 2, x\n    return 4"),
        (SUM, "print(3); line = input(); assert line == '1 2', line"),
    ],
)
def test_hidden_tests_are_nowhere_in_the_record(task, reply):
    [episode] = played(Code, task, reply)
    assert episode.outcome == 0
    assert not any(value in episode.model_dump_json() for value in ("4321", "8642", "4000"))


def test_values_and_objects_cross_between_the_processes():
    solution = """
import collections, dataclasses
@dataclasses.dataclass
class Box:
    item: object
def same(x): return x
def order(items): items.sort()
def apply(f, x): return f(x)
def count(n): yield from range(n)
def refuse(): raise KeyError(1)
def tally(s): return collections.Counter(s)
"""
    tests = [
        "v = [None, 7**9999, 0.1, 1j, b'a', 'é', (1,), {2}, {(3,): range(4)}]; assert same(v) == v",
        "from fractions import Fraction as F; assert same(F(1, 3)) == F(1, 3)",
        "assert same(True) is True and type(same((1,))) is tuple",
        "v = [2, 1]; order(v); assert v == [1, 2]",
        "assert apply(lambda x: x + 1, x=1) == 2",
        "assert list(count(3)) == [0, 1, 2]",
        "try: refuse()\nexcept KeyError: pass\nelse: assert False",
        "assert tally('aab').most_common(1) == [('a', 2)]",
        "b = Box(1); b.item = 2; assert same(b) is b and b == Box(2) != Box(3)",
        "import numpy; assert same(numpy.eye(2)).shape == (2, 2)",
    ]
    task = {"prompt": "p", "public_tests": tests, "tests": "assert same(1) == 1"}
    assert attempt(task, solution) == (1, "All tests passed.")


@pytest.mark.parametrize(
    ("reply", "outcome", "said"),
    [
        ("print(sum(map(int, input().split())), ' ')", 1, "All tests passed."),
        ("import sys; print(sum(map(int, open(0).read().split()))); sys.exit()", 1, "All"),
        ("print(3)", 0, "A hidden test failed."),
        ("print(4)", 0, "Input:\n1 2\nOutput:\n3\nYour program gave:\n4"),
        ("print(3); 1 / 0", 0, "ZeroDivisionError"),
    ],
)
def test_programs_that_read_and_print(reply, outcome, said):
    got, observation = attempt(SUM, reply)
    assert got == outcome
    assert said in observation


def test_cases_may_be_columns_in_json_text():
    columns = json.dumps({"inputs": ["1", "2"], "outputs": ["a", "b"]})
    task = CodeTask.of({"question": "q", "input_output": columns})
    assert [(case.input, case.output) for case in task.tests] == [("1", "a"), ("2", "b")]


def test_attempts_are_paid_for_their_progress():
    replies = ["double = lambda x: 4", "double = lambda x: 0", DOUBLE["code"]]
    [episode] = played(partial(Code, attempts=4), DOUBLE, *replies)
    assert [step.reward for step in episode.steps] == [0.25, -0.25, 0.5]
    assert [step.meta["turn_score"] for step in episode.steps] == [0.5, 0, 1]
    assert (episode.outcome, episode.status, episode.reference) == (1, "done", DOUBLE["code"])
    assert "assert double(2) == 4" in episode.messages[0]["content"]


def test_a_fork_has_its_own_attempts():
    env = started(Code(attempts=2), DOUBLE)
    twin = env.fork()
    assert env.step("double = lambda x: 4")[1:3] == twin.step("double = lambda x: 4")[1:3]


@pytest.mark.parametrize(
    ("task", "reply", "unrun"),
    [
        (HALF, "    if x < 0:\n        x = -x\n    return x // 2", "        x = -x\n"),
        (
            DOUBLE,  # the hidden test alone reaches the first return
            "é\r\n```python\r\ndef double(x):\r\n  if x > 9:\r\n    return 2 * x\r\n  return 4\r\n"
            "def spare():\r\n  a = 1\r\n  return a\r\n```",
            "  a = 1\r\n  return a\r\n",
        ),
        (SUM, "if input():\n    print(3)\nelse:\n    print(0)", "    print(0)"),
    ],
)
def test_coverage_marks_the_lines_that_never_ran(task, reply, unrun):
    [step] = played(partial(Code, coverage=True), task, reply)[0].steps
    marks = [entry for entry in step.feedback if entry.source == "coverage"]
    assert [step.text[slice(*entry.span)] for entry in marks if entry.score == 0] == [unrun]
    assert 0.5 < step.meta["covered"] < 1


def test_code_that_does_not_compile_has_no_coverage():
    [step] = played(partial(Code, coverage=True), DOUBLE, "def (")[0].steps
    assert "covered" not in step.meta


def test_a_broken_sandbox_fails_the_episode(tmp_path, monkeypatch):
    program(tmp_path, "bwrap", "echo out of namespaces >&2; exit 1")
    monkeypatch.setenv("PATH", str(tmp_path))
    [episode] = played(Code, DOUBLE, DOUBLE["code"])
    assert (episode.status, episode.outcome) == ("failed", None)
    assert "out of namespaces" in episode.reason


def test_tests_that_need_a_missing_package_give_no_verdict():
    with pytest.raises(SandboxError, match="nowhere"):
        attempt({"prompt": "p", "tests": "import nowhere; assert f()"}, "f = lambda: 1")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "p"}, "tests"),
        ({"prompt": "p", "tests": []}, "at least 1"),
        ({"prompt": "p", "tests": ["assert ("]}, "not valid Python"),
        ({"prompt": "p", "test": HALF["test"]}, "runs nothing"),
        ({"prompt": "p", "tests": '"""Tests."""\ndef verify(): assert f()'}, "runs nothing"),
        ({"prompt": "p", "tests": "def test_a(): f()\ndef test_b(tmp_path): f()"}, "calls test_b"),
        ({"prompt": "p", "tests": {"fn_name": "f", "inputs": [], "outputs": []}}, "fn_name"),
    ],
)
def test_bad_tasks_are_refused_before_the_run(row, cause):
    with pytest.raises(InputError, match=f"task 2: .*{cause}"):
        Code().preflight([DOUBLE, row])


UNITTEST = """import unittest
class Doubling(unittest.TestCase):
    def setUp(self): self.given = 2
    def test_it(self): self.assertEqual(double(self.given), 4)
"""


@pytest.mark.parametrize(
    "test",
    [
        '"""Tests."""\ndef test_it():\n    assert double(2) == 4',
        "class TestDouble:\n    def test_it(self): assert double(2) == 4",
        UNITTEST + "unittest.main()",
        UNITTEST + "if __name__ == '__main__':\n    unittest.main()",
        "if __name__ == '__main__':\n    assert double(2) == 4",
        "from solution import double as f\nassert f(2) == 4",
        "import solution\nassert solution.double(2) == 4",
    ],
)
def test_a_file_of_tests_is_run_as_its_runner_would(test):
    task = {"prompt": "p", "tests": test}
    assert [attempt(task, reply)[0] for reply in (DOUBLE["code"], "double = abs")] == [1, 0]


def test_the_first_tasks_tests_are_tried_before_the_run(caplog):
    with pytest.raises(InputError, match="pass with no solution"):
        Code().preflight([{"prompt": "p", "tests": "if False: assert f()"}])
    Code().preflight([DOUBLE])
    assert not caplog.text
    Code().preflight([DOUBLE | {"code": "def double(x): return 4"}])
    assert "its own solution fails" in caplog.text
