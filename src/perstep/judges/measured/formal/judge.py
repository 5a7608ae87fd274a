"""The judge that checks a step's equations and inequalities."""

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, NamedTuple

from perstep.core.console import progress
from perstep.core.episode import Episode, Feedback, Step
from perstep.judges.finding import DOUBT, FAULT, NOTE, Found, finding, quote
from perstep.judges.measured.formal import arithmetic
from perstep.judges.measured.formal.claims import Claim, claims
from perstep.judges.measured.formal.terms import variables

if TYPE_CHECKING:
    from perstep.judges.measured.formal.solver import Facts

_CODE = re.compile(r"```([\w-]*)[^\n`]*\n(.*?)```", re.DOTALL)
_SMT = ("smt", "smt2", "smtlib", "smtlib2", "smt-lib")
_SUPPOSES = re.compile(
    r"\b(if|suppose|assum\w+|cases?|or|try\w*|test\w*|check\w*|when|either|whether|solutions|roots"
    r"|substitut\w+|values|contradict\w*|impossible|not|cannot|false)\b|\bfor\W+\w\W*[=<>\\]",
    re.IGNORECASE,
)
_DENIES = re.compile(
    r"\b(if|whether|check\w*|not|no|cannot|false|impossible|contradict\w*)\b|n't", re.IGNORECASE
)


class _Checked(NamedTuple):
    holds: bool | None
    span: tuple[int, int]
    score: float  # if it does not
    why: str


def formal(episodes: list[Episode]) -> Iterator[Found]:
    """Check the arithmetic, the algebra and the SMT-LIB blocks of each step.

    False arithmetic is a fault. Algebra that contradicts earlier steps is a doubt, since a name
    may have a new meaning. True statements score 0: they do not make a step right. A step with
    nothing to check gets no verdict.
    """
    from perstep.judges.measured.formal.solver import Facts, new_context  # which needs Z3

    context = new_context()
    with progress("Checking", len(episodes)) as advance:
        for episode in episodes:
            facts = Facts(context)
            for step in episode.steps:
                if checked := [c for c in _check(step.text, facts) if c.holds is not None]:
                    yield step, _verdict(step, checked)
            advance()


def _check(text: str, facts: "Facts") -> Iterator[_Checked]:
    for block in _CODE.finditer(text):
        if block[1].lower() in _SMT:
            why = "These assertions cannot all hold, with those before them."
            yield _Checked(facts.check_script(block[2]), block.span(2), FAULT, why)
    prose = _CODE.sub(lambda block: "\n" * len(block[0]), text)
    if supposes := bool(_SUPPOSES.search(prose)):
        facts.forget()
    denies = bool(_DENIES.search(prose))
    for claim in claims(prose):
        if not (variables(claim.left.term) or variables(claim.right.term)):
            holds = arithmetic.holds(claim)
            if not holds and denies and not (claim.relation == "=" and _is_worked(claim)):
                continue  # it may be stated in order to be refuted
            yield _Checked(holds, claim.span, FAULT, _correction(claim))
        elif not supposes and _is_exact(claim):
            why = "This contradicts what was stated before."
            yield _Checked(facts.check(claim), claim.span, DOUBT, why)


def _is_worked(claim: Claim) -> bool:
    return not claim.left.is_number and arithmetic.value(claim.right) != 0


def _is_exact(claim: Claim) -> bool:
    sides = claim.left, claim.right
    is_rounded = any(side.is_number and "." in side.numbers[0] for side in sides)
    is_plain = not any(isinstance(side.term, float) or side.has("%", "i") for side in sides)
    return claim.relation != "≈" and is_plain and not is_rounded


def _correction(claim: Claim) -> str:
    left, right = (_shown(arithmetic.value(side)) for side in (claim.left, claim.right))
    return f"This is false: its left side comes to {left}, and its right side to {right}."


def _shown(number: Fraction) -> str:
    whole = number.denominator == 1 or abs(number) > 10**15
    return quote(str(round(number)) if whole else f"{float(number):.10g}")


def _verdict(step: Step, checked: list[_Checked]) -> Feedback:
    if not (false := [c for c in checked if not c.holds]):
        return Feedback(source="", score=NOTE, meta={"checked": len(checked)})
    _, span, score, why = min(false, key=lambda c: c.score)
    cause = "false statement" if score == FAULT else "contradiction"
    return finding(score, cause, why, quote(step.text[slice(*span)]), span=span)
