import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perstep
from perstep.core.steps import signal
from perstep.judges.measured.formal.judge import formal

from helpers import shared


def verdicts(*texts):
    episode = perstep.Episode(steps=[{"action": text} for text in texts], status="open")
    given = {id(step): feedback for step, feedback in formal([episode])}
    return [given.get(id(step)) for step in episode.steps]


def scores(*texts):
    return [feedback and feedback.score for feedback in verdicts(*texts)]


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("She sold 48/2 = <<48/2=24>>? clips.", "24", "26"),
        ("5 blouses x $5.00/blouse = $?.", "25.00", "30.00"),
        ("She covers 4 days x 14km/day = ?km.", "56", "54"),
        ("It is 20% of $1,230.50 = $?", "246.10", "246.30"),
        ("So 8 ÷ 3 = ?, rounded.", "2.67", "2.87"),
        ("So 6 ÷ 1/2 = ? halves", "12", "3"),
        (r"\[ \frac{60 \text{ minutes}}{3 \text{ m/orange}} = ? \text{ oranges} \]", "20", "30"),
        (r"$\binom{5}{2} \cdot 3! = \boxed{?}$", "60", "30"),
        (r"\( -2^2 + \left(\sqrt{2}\right)^2 \le ? \)", "0", "-3"),
        (r"$\sqrt{2} \approx ?$", "1.41", "1.73"),
        ("D = (-6 + 4 - -9) = (-2 + 9) = ?.", "7", "11"),
        ("**Total:** 0.1 + 0.2 = **?**", "0.3", "0.5"),
        ("2**100 - 1 > ?", "10^30", "10^31"),
    ],
)
def test_arithmetic_as_people_write_it(text, right, wrong):
    assert scores(text.replace("?", right)) == [0]
    assert scores(text.replace("?", wrong)) == [-1]


@pytest.mark.parametrize(
    "text",
    [
        "There is nothing to check.",
        "1 hour = 60 minutes, and day 2 = 40.",
        "1 hour + 30 minutes = 90 minutes",
        "17 ÷ 5 = 3 remainder 2",
        "2 * 3 million = 6,000,000",
        "Total - 5 = 10",
        "Half of 10 + 2 = 7",
        r"2 \frac{1}{2} * 2 = 5, and 2 1/2 * 2 = 5",
        r"$3 + 4 = 2 \pmod 5$",
        "2:30 + 1:45 = 4:15",
        "f(2) = 3 and 3ab = 6",
        "Is 3 > 5? No.",
        "```python\nassert 1 + 1 == 3\n```",
        "1/0 = 5 and 9^9^9^9 = 1 and 99999! = 1",
        "(" * 5000 + "1+1" + ")" * 5000 + " = 3",
        "9" * 5000 + " + 1 = 3",
        "__import__('os').getpid() = 1",
    ],
    ids=lambda text: text[:30],
)
def test_what_could_be_misread_gets_no_verdict(text):
    assert scores(text) == [None]


def _joined(parts):
    (a, x), (sign, apply), (b, y) = parts
    return f"({a} {sign} {b})", apply(x, y)


SIGNS = st.sampled_from([("+", operator.add), ("-", operator.sub), ("*", operator.mul)])
SUMS = st.recursive(
    st.integers(-99, 99).map(lambda n: (str(n), n)),
    lambda inner: st.tuples(inner, SIGNS, inner).map(_joined),
    max_leaves=8,
)


@given(st.tuples(SUMS, SIGNS, SUMS).map(_joined))
def test_it_agrees_with_python(case):
    text, number = case
    assert scores(f"So {text} = {number}.", f"So {text} = {number + 1}.") == [0, -1]


@given(
    st.lists(st.sampled_from(r"1 0 2.5 x y = < + - / ^ ( ) { } % ! of \frac \sqrt cats".split()))
)
def test_any_text_can_be_judged(words):
    assert {*scores(" ".join(words), "".join(words))} <= {None, 0, -0.25, -1}


def test_a_fault_has_its_place_and_the_right_value():
    text = "First 2 + 2 = 4. Then 6 * 720 * 120 * 6 = 3104400 ways."
    [fault] = verdicts(text)
    assert text[slice(*fault.span)] == "6 * 720 * 120 * 6 = 3104400"
    assert "3110400" in fault.text


def test_algebra_is_checked_against_earlier_steps_and_a_slip_is_blamed_once():
    assert scores("2x + 3 = 11", "2x = 8", "x = 5", "y = x + 1") == [None, 0, -0.25, None]
    assert scores("x > 3 and y > x", "So y > 2", "So y < 1") == [None, 0, -0.25]
    assert scores("x = 3", "5/3x = 5") == [None, None]
    assert scores("If x = 1, it fails.", "If x = 2, it works.") == [None, None]


def smt(script):
    return f"```smt2\n{script}\n```"


def test_smt_blocks_add_up():
    declared = smt("(declare-const n Int) (assert (> n 2)) ; a comment\n(check-sat)")
    steps = declared, smt("(assert (< n 3))"), smt("(assert (< n 4))"), smt("(assert (< m 4))")
    assert scores(*steps) == [0, -1, 0, None]


def test_an_smt_block_touches_no_file(tmp_path):
    (tmp_path / "false.smt2").write_text("(assert false)")
    writes = f'(set-option :regular-output-channel "{tmp_path}/out") (echo "a") (assert true)'
    assert scores(smt(f'(include "{tmp_path}/false.smt2")'), smt(writes)) == [None, None]
    assert not (tmp_path / "out").exists()


def test_what_z3_cannot_decide_gets_no_verdict():
    names = "".join(f"(declare-const {name} Int)" for name in "xyz")
    assert scores(smt(f"{names} (assert (= 33 (+ (* x x x) (* y y y) (* z z z))))")) == [None]


def test_it_finds_the_mistakes_that_people_labelled():
    episodes = perstep.read(shared("step-labels/big-bench-mistake/multistep_arithmetic.jsonl"))[:60]
    flagged = {id(step) for step, feedback in formal(episodes) if feedback.score < 0}
    labels = {id(step): signal(step, "label") for e in episodes for step in e.steps}
    wrong, right = ({key for key in labels if labels[key] == label} for label in (-1, 1))
    assert len(flagged & wrong) > 0.9 * len(wrong)
    assert len(flagged & right) < 0.1 * len(right)
