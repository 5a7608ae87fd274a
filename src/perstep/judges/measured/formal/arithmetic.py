"""Deciding claims between numbers, with allowance for how people round and abbreviate."""

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from perstep.judges.measured.formal.claims import Claim, Side
from perstep.judges.measured.formal.terms import parse

RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
ROUGHLY = Fraction(1, 50)  # how far apart the sides of ≈ may be, as a share
_IRRATIONAL = Fraction(1, 10**9)


def holds(claim: Claim) -> bool | None:
    """Say whether a claim with no variables is true. None if it may only be loosely put."""
    left, relation, right, _ = claim
    a, b = value(left), value(right)
    if relation not in ("=", "≈"):
        inexact = any(isinstance(side.term, float) for side in (left, right))
        return None if inexact and _near(a, b, _IRRATIONAL) else RELATIONS[relation](a, b)
    if left.is_number and right.is_number:  # a conversion, a rate or a label
        return None
    if _near(a, b, _IRRATIONAL if float in (type(left.term), type(right.term)) else Fraction(0)):
        return True
    if abs(a - b) < max(_last_place(left), _last_place(right)):
        return True
    return None if _is_loose(claim, a, b) else False


def value(side: Side) -> Fraction:
    """Return what a side with no variables comes to."""
    assert isinstance(side.term, Fraction | float)
    return Fraction(side.term)


def _near(a: Fraction, b: Fraction, share: Fraction) -> bool:
    return abs(a - b) <= share * max(abs(a), abs(b))


def _last_place(side: Side) -> Fraction:
    """Return the worth of the last digit of a decimal result, within which it may be rounded."""
    decimals = len(side.numbers[0].partition(".")[2]) if side.is_number else 0
    return Fraction(1, 10**decimals * (100 if side.has("%") else 1)) if decimals else Fraction(0)


def _is_loose(claim: Claim, a: Fraction, b: Fraction) -> bool:
    left, relation, right, goes_on = claim
    has_decimals = any("." in number for number in (*left.numbers, *right.numbers))
    as_whole = [parse(side.tokens, percent=Fraction(1)) for side in (left, right)]
    is_sum_of_units = any(len({*side.units}) > 1 and side.has("+", "-") for side in (left, right))
    return (
        (relation == "≈" and _near(a, b, ROUGHLY))
        or (has_decimals and not right.is_number and _near(a, b, Fraction(1, 1000)))
        or (right.is_number and b.denominator == 1 != a.denominator and abs(a - b) < 1)
        or as_whole[0] == as_whole[1]  # 1/4 * 100 = 25%
        or (left.has("%") and left.has("+", "-") and not right.has("%"))  # 50 + 10% = 55
        or (goes_on and right.tokens[0].kind == "number" and Fraction(right.numbers[0]) == a)
        or (left.is_number and bool(left.units))  # 2 hours = 2 * 60 minutes
        or (is_sum_of_units and not _near(a, b, Fraction(1, 2)))  # 1 hour + 30 minutes = 90
    )
