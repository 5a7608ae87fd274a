"""Finding the final answer of a reply, and saying whether it is the right one."""

import re
from fractions import Fraction
from functools import cache
from importlib.util import find_spec

from perstep.core.errors import needs_extras
from perstep.envs import replies
from perstep.envs.workers import Workers

SECONDS = 10.0
MAX_LENGTH = 1000

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?=\{)")
_BRACE = re.compile(r"\\.|[{}]")
_MARK = re.compile(
    r"^####(?= *[-$\\.]*\d+(?!\d|\. +[A-Za-z]))|^A:|<answer>"
    r"|\b(?i:answers?)\**(?: is\b:?| are\b:?|:)",
    re.MULTILINE,
)
_FORMULA = re.compile(
    r"(?<!\\)(?:\$\$(.{1,1000}?)\$\$|\\[(\[](.{1,1000}?)\\[)\]]"
    r"|\$(?!\s)((?:\\.|[^\\$\n]){1,1000})(?<!\s)\$(?!\d))",
    re.DOTALL,
)
_WORD = re.compile(
    r"\\(?:text\w*|mbox|mathrm|begin|end|operatorname) *\{[^{}]*\}|\\[A-Za-z]+"
    r"|\b(?:and|or|pi|sqrt|sin|cos|tan|log|ln|exp)\b"
    r"|(?P<prose>(?<![\w^+*/=-])(?:[^\W\d_]{2,}|[aAI](?= [a-z]{2}))(?:['\u2019]\w+)?(?![\w^+*/=(])"
    r"|[.?:](?= ))"
)
_EDGES = re.compile(r"^(?:[\s,:;*=]|\b(?:and|or)\b)+|(?:[\s,.:;*(]|\b(?:and|or)\b)+$")
_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?", re.ASCII)


def same_answer(reply: str, gold: str) -> bool:
    """Say whether a reply's final answer equals `gold`, which is an answer or a worked solution.

    It blocks, and any thread may call it.

    Raises:
        CheckerError: If the comparison broke or timed out. That is no verdict.
    """
    given, right = final_answer(reply), gold_answer(gold)
    if not given or not right:
        return False
    if _bare(right) in (_bare(given), _bare(reply)):
        return True
    numbers = [text.removeprefix("\\").removeprefix("$") for text in (given, right)]
    if all(_NUMBER.fullmatch(text) and len(text) < MAX_LENGTH for text in numbers):
        return len({Fraction(text.replace(",", "")) for text in numbers}) == 1
    return len(given) <= MAX_LENGTH and bool(checker()(given, right))


@cache
def checker() -> Workers:
    """Return the processes that compare formulas, or say how to install what they need."""
    with needs_extras():
        if find_spec("math_verify") is None:
            raise ModuleNotFoundError(name="math_verify")
    return Workers("perstep.envs.equivalence:equivalent", SECONDS)


def final_answer(reply: str) -> str | None:
    """Return the marked answer, or else the last formula or list of numbers of the last line."""
    said = replies.words(reply)
    if (marked := marked_answer(said)) is not None:
        return marked
    return _formulas(_undelimited(said).rpartition("\n")[2])[-1] or None


def gold_answer(gold: str) -> str:
    """Return the marked answer of a worked solution, or else the whole text."""
    return marked_answer(gold) or _undelimited(gold).strip()


def marked_answer(text: str) -> str | None:
    r"""Return what is in the last `\boxed{}`, or follows the last `####`, `A:` or "answer is"."""
    if boxes := list(_BOX.finditer(text)):
        return _braced(text[boxes[-1].end() :]).strip()
    if marks := list(_MARK.finditer(text)):
        rest = text[marks[-1].end() :].partition("</answer>")[0].lstrip("* \t\r\n")
        return _formulas(_undelimited(rest).partition("\n")[0])[0]
    return None


def _braced(text: str) -> str:
    """Return what the opening brace holds, or nothing if it is never closed."""
    depth = 0
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[1 : brace.start()]
    return ""


def _formulas(line: str) -> list[str]:
    """Return the stretches between words that hold a digit, or else the whole line.

    "and" and "or" end no stretch, so a list, or a hedge between two answers, stays whole.
    """
    pieces = _WORD.sub(lambda word: "\n" if word["prose"] else word[0], line).split("\n")
    found = [piece for piece in pieces if re.search(r"[\d\\]", piece)] or [line]
    return [piece if len(piece) > MAX_LENGTH else _EDGES.sub("", piece) for piece in found]


def _undelimited(text: str) -> str:
    return _FORMULA.sub(lambda found: " ".join(found[found.lastindex or 0].split()), text)


def _bare(text: str) -> str:
    """Return the text without its dress. Words lose their case, and formulas keep it."""
    text = re.sub(r"\\text\w*\{([^{}]*)\}", r"\1", text).strip().rstrip(".")
    text = re.sub(r"^\(([A-Za-z])\)$", r"\1", " ".join(text.split()))
    return text.casefold() if re.fullmatch(r"[^\W\d][^\W\d]+(?: \w+)*", text) else text
