"""A parser of arithmetic. Numbers are worked out exactly, and what has variables stays a tree."""

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from perstep.judges.measured.formal.tokens import Token

MAX_TOKENS = 200  # in one expression, which also bounds its depth
MAX_BITS = 4096
MAX_DEGREE = 4

OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
}


class Operation(NamedTuple):
    operator: str
    left: "Term"
    right: "Term"


Term: TypeAlias = Fraction | float | str | Operation
"""An exact number, an irrational one, a variable's name, or an operation on terms."""


class _UnreadableError(Exception):
    pass


def parse(tokens: Sequence[Token], percent: Fraction = Fraction(1, 100)) -> Term | None:
    """Return the expression that all of these tokens make, or None if they make none."""
    if len(tokens) > MAX_TOKENS or any(token.kind == "other" for token in tokens):
        return None
    parser = _Parser(tokens, percent)
    try:
        term = parser.sum()
    except (_UnreadableError, ArithmeticError, ValueError, RecursionError):
        return None
    return None if parser.rest else term


def variables(term: Term) -> set[str]:
    """Return the names in a term."""
    if isinstance(term, Operation):
        return variables(term.left) | variables(term.right)
    return {term} if isinstance(term, str) else set()


class _Parser:
    """Recursive descent. `a ÷ b/c` divides by the fraction, and so does `a / b/c` if so spaced."""

    def __init__(self, tokens: Sequence[Token], percent: Fraction) -> None:
        self.rest, self._percent = list(reversed(tokens)), percent

    def sum(self) -> Term:
        term = self._product()
        while sign := self._take("+", "-"):
            term = _apply(sign, term, self._product())
        return term

    def _product(self) -> Term:
        term = self._ratio()
        while sign := self._take("*", "/", "÷"):
            term = _apply("*" if sign == "*" else "/", term, self._ratio())
        return term

    def _ratio(self) -> Term:
        term = self._signed()
        if len(self.rest) > 1 and self.rest[-1].text == "/":
            slash, below = self.rest[-1], self.rest[-2]
            if below.start == slash.end:
                self.rest.pop()
                if below.kind == "number" and self.rest[-2:-1] and self.rest[-2].kind == "name":
                    raise _UnreadableError  # 5/3x may be either
                return _apply("/", term, self._signed())
        return term

    def _signed(self) -> Term:
        if self._take("-"):
            return _apply("-", Fraction(0), self._signed())
        term = self._power()
        while self.rest and (self.rest[-1].kind == "name" or self.rest[-1].text in ("(", "sqrt")):
            if isinstance(term, str) and self.rest[-1].text == "(":
                raise _UnreadableError  # a function or a product
            term = _apply("*", term, self._power())
        return term

    def _power(self) -> Term:
        term = self._atom()
        if self._take("!"):
            term = Fraction(math.factorial(_count(term)))
        if self._take("%"):
            term = _apply("*", term, self._percent)
        if self._take("^"):
            sign = Fraction(-1 if self._take("-") else 1)
            term = _raised(term, _apply("*", sign, self._power()))
        return term

    def _atom(self) -> Term:
        if not self.rest:
            raise _UnreadableError
        kind, text, *_ = self.rest.pop()
        if kind in ("number", "name"):
            return _bounded(Fraction(text)) if kind == "number" else text
        if text in ("(", "{"):
            term = self.sum()
            if self._take(")" if text == "(" else "}"):
                return term
        elif text == "frac":
            return _apply("/", self._atom(), self._atom())
        elif text == "binom":
            return Fraction(math.comb(_count(self._atom()), _count(self._atom())))
        elif text == "sqrt" and self.rest and self.rest[-1].text == "{":
            return _raised(self._atom(), Fraction(1, 2))
        raise _UnreadableError

    def _take(self, *texts: str) -> str | None:
        return self.rest.pop().text if self.rest and self.rest[-1].text in texts else None


def _apply(sign: str, left: Term, right: Term) -> Term:
    if not (variables(left) or variables(right)):
        return _bounded(OPERATORS[sign](left, right))
    if isinstance(left, float) or isinstance(right, float) or (sign == "/" and right == 0):
        raise _UnreadableError
    return Operation(sign, left, right)


def _raised(base: Term, exponent: Term) -> Term:
    if not isinstance(exponent, Fraction):
        raise _UnreadableError
    if isinstance(base, Fraction | float):
        if abs(exponent) * _bits(base) > MAX_BITS or (base < 0 and exponent.denominator > 1):
            raise _UnreadableError
        return _bounded(base**exponent)
    if exponent not in range(1, MAX_DEGREE + 1) or _size(base) * exponent > MAX_TOKENS:
        raise _UnreadableError
    return base if exponent == 1 else Operation("*", base, _raised(base, exponent - 1))


def _count(term: Term) -> int:
    if not isinstance(term, Fraction) or term not in range(400):
        raise _UnreadableError
    return int(term)


def _bounded(number: Fraction | float) -> Fraction | float:
    if _bits(number) > MAX_BITS:
        raise _UnreadableError
    return number


def _bits(number: Fraction | float) -> int:
    return max(part.bit_length() for part in number.as_integer_ratio())


def _size(term: Term) -> int:
    return _size(term.left) + _size(term.right) if isinstance(term, Operation) else 1
