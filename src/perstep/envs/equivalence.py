"""Whether two formulas are equal: math-verify's verdict, less the wrong answers that it accepts.

This can hang, so it runs only in the workers of `answers`, with math-verify's own alarms off.
"""

import logging
import re
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its alarms are off

TOLERANCE = 1e-5  # relative, for a decimal against an exact value
_SIGNS = {"\\pm": "+-", "\\mp": "-+"}
_PLAIN = {
    r"±": r"\\pm ",
    r"\*\*": "^",
    r"(?<!\\)\bsqrt\(([^()]*)\)": r"\\sqrt{\1}",
    r"(?<![\\A-Za-z])(pi|sin|cos|tan|log|ln|exp)\b": r"\\\1",
    r"(?<=\d)e([-+]?\d+)$": r"\\cdot 10^{\1}",
    r",?\s*(?:\\text\{\s*(?:and|or)\s*\}|\b(?:and|or)\b)": ",",
}


def equivalent(given: str, gold: str) -> bool:
    r"""Compare two answers in LaTeX or plain notation. `a \pm b` is the set of both values."""
    ours, theirs = _parsed(given), _parsed(gold)
    if not verify(theirs, ours, timeout_seconds=None):
        return False
    return not _apart(ours[0], theirs[0])


def _parsed(text: str) -> list[Any]:
    """Read the whole text as one formula, so that no part of it can stand for the rest."""
    for pattern, latex in _PLAIN.items():
        text = re.sub(pattern, latex, text)
    text = " ".join(_both_signs(text).split())
    found: list[Any] = parse(
        f"\\boxed{{{text}}}",
        [LatexExtractionConfig(boxed_match_priority=0)],
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found


def _both_signs(text: str) -> str:
    sign = re.compile(r"\\(?:pm|mp)(?![A-Za-z])")
    if not sign.search(text):
        return text
    items = re.sub(r"^\\\{(.*)\\\}$", r"\1", text)
    upper = sign.sub(lambda found: _SIGNS[found[0]][0], items)
    lower = sign.sub(lambda found: _SIGNS[found[0]][1], items)
    return f"{upper}, {lower}"


def _apart(a: Any, b: Any) -> bool:
    """Say whether matching numbers differ in proportion, which no absolute tolerance sees."""
    xs, ys = _numbers(a), _numbers(b)
    if len(xs) != len(ys):
        return False
    exact = not any(value.has(sympy.Float) for value in (*xs, *ys))
    tolerance = sympy.Float("1e-40" if exact else TOLERANCE)

    def has_match(x: Any, others: list[Any]) -> bool:
        gaps = (abs(sympy.N(x - y, 50)) for y in others)
        return any(not gap.is_comparable or gap <= tolerance * abs(sympy.N(x)) for gap in gaps)

    return not all(has_match(x, ys) for x in xs) or not all(has_match(y, xs) for y in ys)


def _numbers(value: Any) -> list[Any]:
    """Return the finite numbers that an answer lists, with its variables at arbitrary values."""
    if isinstance(value, sympy.MatrixBase):
        return [number for item in value for number in _numbers(item)]
    if isinstance(value, sympy.Eq):
        return _numbers(value.rhs) if value.lhs.is_Symbol and value.rhs.is_number else []
    if isinstance(value, sympy.Set | sympy.Tuple):
        return [number for item in value.args for number in _numbers(item)]
    if not isinstance(value, sympy.Expr) or value.is_Symbol or value.has(sympy.UnevaluatedExpr):
        return []  # words, and per cents: math-verify lets 9% be 9
    value = value.subs({name: sympy.Rational(11, 7) for name in value.free_symbols}).doit()
    return [value] if value.is_number and value.is_finite else []
