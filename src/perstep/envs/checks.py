"""The built-in checks of a reply against a task's answer."""

import re
from typing import Any

from perstep.envs import answers, leaks
from perstep.parts import Part, load

BUILTIN = {"exact": f"{__name__}:exact", "math": f"{__name__}:math"}

_LABEL = re.compile(r"\banswer\**(?: is\b:?|:)", re.IGNORECASE)


def find(check: str | Part) -> Part:
    return load(check, "check", BUILTIN) if isinstance(check, str) else check


def require(check: Part) -> None:
    """Say now, before any episode, if a built-in check lacks its library."""
    if check is math:
        answers.checker()


def exact(reply: str, answer: str | float) -> dict[str, Any]:
    """Compare the reply, or the answer that it marks, as text. A number is compared by value."""
    said = reply.rpartition("</think>")[2].strip()
    *before, last = _LABEL.split(said)
    given = last.strip("* \n").partition("\n")[0] if before else answers.marked_answer(said) or said
    gold = answers.marked_answer(str(answer)) or str(answer)
    if (number := leaks.number(gold)) is not None:
        final = answers.final_answer(said) or ""
        return {"score": leaks.number(final) == number, "answer": final}
    return {"score": _plain(gold) in (_plain(given), _plain(said)), "answer": _plain(given)}


def math(reply: str, answer: str | float) -> dict[str, Any]:
    """Compare the reply's final answer as a formula."""
    is_right = answers.same_answer(reply, str(answer))
    return {"score": is_right, "answer": answers.final_answer(reply)}


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).strip("*`\"'.!() ")
