"""Finding the equations and inequalities in a text. What could be misread is passed over."""

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import groupby, pairwise
from typing import NamedTuple

from perstep.judges.measured.formal.terms import Term, parse
from perstep.judges.measured.formal.tokens import Token, tokens

MAX_UNIT_WORDS = 3

_OPERATORS = ("+", "-", "*", "/", "÷", "^")
_ALTERS = re.compile(  # words that change what the number beside them means
    r"(remainder|mod|modulo|base|hundred|thousand|[mb]illion|dozen|percent|cents?|half|twice|times"
    r"|plus|minus|by|over|squared|cubed|root|sqrt|sin|cos|tan|log|ln|gcd|lcm|choose|pi|[ap]m)\b",
    re.IGNORECASE,
)
_NO_UNIT = re.compile(r"(and|or|is|are|was|so|then|to|from|for|at|as|if|that|which|gives?|get)$")


class Side(NamedTuple):
    """An expression, with the unit that was written after each of its numbers, if any."""

    term: Term
    tokens: list[Token]
    units: list[str]

    @property
    def numbers(self) -> list[str]:
        return [token.text for token in self.tokens if token.kind == "number"]

    @property
    def is_number(self) -> bool:
        """Whether it is one number as written, with nothing to work out."""
        return isinstance(self.term, Fraction) and len(self.numbers) == 1 and not self.has("!")

    def has(self, *symbols: str) -> bool:
        return any(token.text in symbols for token in self.tokens)


class Claim(NamedTuple):
    """Two sides and the relation between them. `goes_on` says that the chain has more links."""

    left: Side
    relation: str
    right: Side
    goes_on: bool

    @property
    def span(self) -> tuple[int, int]:
        return self.left.tokens[0].start, self.right.tokens[-1].end


def claims(text: str) -> Iterator[Claim]:
    """Yield each link of each chain such as `a = b < c`, where both sides can be read."""
    for is_stop, run in groupby(tokens(text), lambda token: token.kind == "stop"):
        if is_stop:
            continue
        clause = _with_products(list(run))
        if any(token.text in (r"\pmod", r"\mod", r"\bmod", "mod", "modulo") for token in clause):
            continue
        cuts = [i for i, token in enumerate(clause) if token.kind == "relation"]
        parts = [clause[a + 1 : b] for a, b in pairwise([-1, *cuts, len(clause)])]
        for place, cut in enumerate(cuts):
            left, right = _last_side(parts[place]), _first_side(parts[place + 1])
            if left and right:
                yield Claim(left, clause[cut].text, right, goes_on=cut != cuts[-1])


def _with_products(clause: list[Token]) -> list[Token]:
    """Read `3 x 4` and `20% of 50` as products, and `km/h` as one word."""
    result: list[Token] = []
    for token, after in zip(clause, [*clause[1:], None], strict=True):
        before = result[-1] if result else None
        between = before and after and (after.kind == "number" or after.text in ("(", "frac"))
        if before and between and before.kind != "relation" and before.text not in _OPERATORS:
            is_share = before.text == "%" or (len(result) > 1 and result[-2].text == "/")
            if token.text in ("x", "X") or (token.text == "of" and is_share):
                token = token._replace(kind="symbol", text="*")
        if token.kind == "word" and before and before.text == "/" and before.end == token.start:
            result.pop()
        result.append(token)
    return result


def _expressions(part: Sequence[Token]) -> list[tuple[list[Token], list[str]]]:
    """Cut at prose, and return each piece with its units. The words around are pieces too."""
    runs = [list(run) for _, run in groupby(part, lambda token: token.kind == "word")]
    pieces: list[tuple[list[Token], list[str]]] = []
    joins = False
    for run, after in zip(runs, [*runs[1:], None], strict=True):
        if run[0].kind == "word" and pieces and _is_unit(run, pieces[-1][0][-1], after):
            pieces[-1][1].append(run[0].text.lower().removesuffix("s"))
            joins = True
        elif joins:
            pieces[-1][0].extend(run)
            joins = False
        else:
            pieces.append((run, []))
    return pieces


def _is_unit(words: list[Token], before: Token, after: list[Token] | None) -> bool:
    return (
        before.kind == "number"
        and len(words) <= MAX_UNIT_WORDS
        and (after is None or after[0].text in (*_OPERATORS, ")", "}"))
        and not any(_ALTERS.search(word.text) or _NO_UNIT.match(word.text) for word in words)
    )


def _last_side(part: Sequence[Token]) -> Side | None:
    """Return the expression that ends at a relation."""
    if not part:
        return None
    *earlier, (found, units) = _expressions(part)
    if earlier:
        word = earlier[-1][0][-1]
        is_dash = found[0].text == "-" and found[1:2] and found[1].start > found[0].end
        if is_dash or word.end == found[0].start or word.text == "of" or _ALTERS.match(word.text):
            return None
    side = _side(found, units)
    return None if earlier and side and side.is_number else side  # as in "day 2 = 40"


def _first_side(part: Sequence[Token]) -> Side | None:
    """Return the expression that begins at a relation."""
    if not part:
        return None
    (found, units), *later = _expressions(part)
    following = [token for piece, _ in later for token in piece]
    if any(_ALTERS.search(token.text) for token in following[:2]):
        return None
    if any(token.text in _OPERATORS for token in following):  # it may go on, through prose
        return None
    if len(found) > 1 and found[-1].text == "(":  # a remark follows
        found = found[:-1]
    return _side(found, units)


def _side(found: list[Token], units: list[str]) -> Side | None:
    has_aside = any(
        a.kind == "number" and b.text == "(" and a.end < b.start for a, b in pairwise(found)
    )
    term = None if has_aside else parse(found)
    return None if term is None else Side(term, found, units)
