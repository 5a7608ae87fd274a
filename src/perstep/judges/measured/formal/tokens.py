"""Prose and LaTeX as one stream of tokens, in which the mathematics can be found."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, cast

Kind = Literal["number", "name", "symbol", "relation", "word", "stop", "other"]


class Token(NamedTuple):
    """`other` is mathematics that we cannot read. It spoils the expression that it stands in."""

    kind: Kind
    text: str
    start: int
    end: int


_SPELLINGS = {
    "*": "\\times \\cdot \\ast \u00d7 \u00b7 \u22c5",
    "-": "\u2212 \u2013",
    "÷": r"\div",
    "%": r"\%",
    "^": "**",
    "(": "[",
    ")": "]",
    "{": r"\boxed{",
    "frac": r"\frac \dfrac \tfrac",
    "binom": r"\binom \dbinom",
    "sqrt": r"\sqrt",
    "=": "==",
    "<=": r"\le \leq ≤",
    ">=": r"\ge \geq ≥",
    "!=": r"\ne \neq ≠",
    "≈": r"\approx",
}
_SPELT = {other: plain for plain, others in _SPELLINGS.items() for other in others.split()}
_UNITS = set("cm ft gb hr hrs kg km lb lbs mb mg min mins ml mm mph oz".split())
_RELATIONS = {"=", "<", ">", "<=", ">=", "!=", "≈"}

_IGNORED = re.compile(
    r"""<<[^<>]*>>  # GSM8K's notes for a calculator
    |\\(?:left|right|displaystyle)(?![a-zA-Z])|\\[,;!\ $]|&
    |[$£€](?=-?\.?\d)
    |(?<!\d)\*\*|\*\*(?!\s?[\d(])  # bold, as opposed to a power""",
    re.VERBOSE,
)
_PROSE = re.compile(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}")
_TOKEN = re.compile(
    r"""(?P<number>\d{1,3}(?:(?:,|\{,\})\d{3})+(?!\d)(?:\.\d+)?|\d*\.\d+|\d+)
    |(?P<stop>\\[()\[\]\\]|\\(?:q?quad|implies|Rightarrow|therefore|tag\{\w*\}|(?:begin|end)\{align\w*\*?\})
        |\.(?!\.)|:(?!\d)|[\n$,;?"`]|=>|->|!(?<![\d)]!))
    |(?P<word>[^\W\d_]{2,}(?:['\u2019-][^\W\d_]+)*|[aI](?=\ [a-z]{2}))
    |(?P<name>[a-zA-Z](?:_(?:\w|\{\w+\}))?)
    |(?P<symbol>\\boxed\{|\\[a-zA-Z]+|\\%|\*\*|[<>=]=|(?<![\d)])!=|\.{2,}|\S)""",
    re.VERBOSE,
)


def tokens(text: str) -> Iterator[Token]:
    """Yield the tokens of a text, each with its place in it."""
    plain = _IGNORED.sub(lambda found: " " * len(found[0]), text)
    plain = _PROSE.sub(lambda found: _as_word(found[1]).center(len(found[0])), plain)
    for found in _TOKEN.finditer(plain):
        kind, spelt = cast(Kind, found.lastgroup), found[0]
        if kind == "number":
            spelt = re.sub(r"[{,}]", "", spelt)
        elif kind == "word" and _is_factor(spelt, plain[found.start() - 1 : found.start()]):
            kind = "other"
        elif kind == "symbol":
            spelt = _SPELT.get(spelt, spelt)
            is_known = spelt in _SPELLINGS or spelt in "+/!{}"
            kind = "relation" if spelt in _RELATIONS else "symbol" if is_known else "other"
        yield Token(kind, spelt, *found.span())


def _as_word(prose: str) -> str:
    """Join what LaTeX sets as text into one word, so that `Day 1` or `m` is no mathematics."""
    return "".join(re.findall("[a-zA-Z]+", prose)).ljust(2, "s")


def _is_factor(word: str, before: str) -> bool:
    """Tell the `ab` of `3ab` from the `km` of `3km`."""
    return (before.isdigit() or before in (")", "}")) and word.lower() not in _UNITS
