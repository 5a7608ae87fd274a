"""Checking code that is still being written."""

import contextlib
import dataclasses
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import perstep
from perstep.core.steps import is_missing
from perstep.judges.syntax import LONGEST, dead_end, sealed

from helpers import ROOT
from scripted_judge import marks, told

REAL = [Path(m.__file__) for m in (contextlib, dataclasses)] + sorted(ROOT.glob("src/**/*.py"))
AWKWARD = '''\
@first
@second(
    1)
class A:
\t"""Text with a colon:

\tand a gap."""
\tasync def f(self):
\t\ttry: await g()
\t\texcept* OSError: pass
\t\ttry:
\t\t\tmatch = x[1:
\t\t\t\t2]
\t\t\tmatch match:  # why:
\t\t\t\tcase [a, *_]:
\t\t\t\t\ttry:
\t\t\t\t\t\treturn a \\
\t\t\t\t\t\t\t+ 1
\t\t\t\t\tfinally: ...
\t\t\t\tcase _: pass
\t\tfinally:
\t\t\tdel x
def outer():
    def inner():
        nonlocal late
    late = f"{1!r:>{2}}"
'''


@given(path=st.sampled_from(REAL), share=st.floats(0, 1))
@settings(max_examples=150, deadline=None)
def test_no_prefix_of_a_real_file_is_rejected(path, share):
    source = path.read_text(encoding="utf-8")[:12_000]
    assert dead_end(source[: int(share * len(source))], partial=True) is None


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_every_prefix_of_an_awkward_program_seals_into_a_program(newline):
    source = AWKWARD.replace("\n", newline)
    assert dead_end(source, partial=False) is None
    for end in range(len(source)):
        assert dead_end(source[:end], partial=True) is None
        if end < source.index("nonlocal"):
            compile("".join(sealed(source[:end])), "sealed", "exec")


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("def f(x)\n", 1),
        ("try:\n    for x in y:\n        return x\n        z = [\n", 3),
        ("def f():\n    try:\n        break\n    ", 3),
        ("def f():\n    await g()\n    if x:\n", 2),
        ("if x:\n        a = 1\n    b = 2\n", 3),
        ("try:\n    a = 1\nb = 2\n", 3),
        ("    x = = 1\n", 1),
    ],
)
def test_a_dead_end_is_found_before_the_program_ends(code, line):
    assert dead_end(code, partial=True).lineno == line


def test_what_is_open_passes_only_while_the_code_goes_on():
    for code in ("def f():\n", "x = (1,\n", "s = '''a\n", "def f():\n  nonlocal x\n"):
        assert dead_end(code, partial=True) is None
        assert dead_end(code, partial=False)


def test_indented_code_may_be_a_body_or_a_program():
    assert dead_end("# so\n    return 1\n", partial=False) is None
    assert dead_end("  from os import *\n", partial=False) is None


def test_what_the_compiler_cannot_take_is_an_error_and_no_crash():
    for code in ("x = '\0'\n", "x = '\ud800'\n", "-" * 100_000 + "1\n"):
        assert dead_end(code, partial=True)


def test_the_judge_faults_the_first_dead_piece_of_each_turn_and_runs_nothing(tmp_path):
    opening = f"```python\nopen({str(tmp_path / 'ran')!r}, 'w')\nif x:\n\n"
    pieces = [opening, "  return 1\n\n", "  y = 2\n```"]
    steps = [{"action": text, "continues": bool(n)} for n, text in enumerate(pieces)]
    steps += [{"action": f"{opening}  pass\n```"}, {"action": opening}]
    going, ended = (perstep.Episode(steps=steps, status=status) for status in ("open", "done"))
    going, ended = perstep.judge([going, ended], "syntax")
    assert marks(going) == ["-", -1, "-", "-", "-"]
    assert marks(ended) == ["-", -1, "-", "-", -1]
    assert going.steps[1].feedback[0].text == (
        "Line 4 of the code does not compile: 'return' outside function."
    )
    assert not list(tmp_path.iterdir())


def test_other_languages_pass_and_huge_code_gets_no_verdict():
    [episode] = perstep.judge([told("```c\nint x;\n```", f"```py\n{'#' * LONGEST}\n```")], "syntax")
    assert not episode.steps[0].feedback
    assert is_missing(episode.steps[1], "syntax")
