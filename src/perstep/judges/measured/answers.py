"""The answer that an episode gave, and those that its reference accepts."""

import re
from collections.abc import Iterable

from perstep.core.episode import Episode, valid_text
from perstep.core.errors import log
from perstep.envs.answers import gold_answer, marked_answer, same_answer
from perstep.envs.workers import CheckerError
from perstep.judges.reference import LONGEST_ANSWER

NO_GOLD = "their episodes have no reference answer"

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_STATED = re.compile(r"\banswer(?: is\b:?|:)([^\n]+)", re.IGNORECASE)
_WORKED = re.compile(r"\A.*\n[ \t]*(?=-?\d[\d.,/]*\Z)", re.DOTALL)  # what precedes a lone number
_KEYS = ("answers", "answer", "target")
_ARTICLES = {"a", "an", "the"}


def gold_answers(episode: Episode) -> list[str]:
    """Return the answers that the reference is, lists or names. A worked solution gives its own."""
    given = episode.reference
    if isinstance(given, dict):
        given = next((given[key] for key in _KEYS if given.get(key) not in (None, [])), None)
    listed = given if isinstance(given, list) else [given]
    answers = (gold_answer(str(one)) for one in listed if isinstance(one, str | int | float))
    return list(dict.fromkeys(valid_text(_WORKED.sub("", answer)) for answer in answers if answer))


def own_answer(episode: Episode) -> str | None:
    """Return the answer in the last step of an episode that has ended."""
    has_ended = episode.steps and episode.status in ("done", "truncated")
    return stated_answer(valid_text(episode.steps[-1].text)) if has_ended else None


def stated_answer(text: str) -> str | None:
    """Return what a text marks as its answer, or else the text if it is short."""
    if tagged := _TAGGED.findall(text):
        return str(tagged[-1]).strip() or None
    marked = marked_answer(text)
    return marked or (text.strip() if len(text) <= LONGEST_ANSWER else None) or None


def is_right(text: str, answers: list[str]) -> bool:
    """Say whether a text gives one of the answers, in the same words or as an equal formula."""
    said = {words(form or "") for form in (stated_answer(text), *_STATED.findall(text)[-1:])}
    return any(
        same_answer(text, answer) if _is_formula(answer) else words(answer) in said
        for answer in answers
    )


def agree(answer: str, other: str) -> bool:
    """Say whether two answers are shown to be the same."""
    try:
        return answer == other or (is_right(answer, [other]) and is_right(other, [answer]))
    except CheckerError:
        return False


def graded(texts: Iterable[str], answers: list[str]) -> list[bool]:
    """Say which texts are right. One on which the checker broke is left out, with a warning."""
    verdicts = []
    for text in texts:
        try:
            verdicts.append(is_right(text, answers))
        except CheckerError as error:
            log.warning("An answer could not be checked, and is left out: %s", error)
    return verdicts


def words(text: str) -> str:
    """Return a text without case, punctuation or articles. One that is only those stays."""
    found = re.findall(r"\w+", text.casefold())
    return " ".join([word for word in found if word not in _ARTICLES] or found) or text.strip()


def _is_formula(answer: str) -> bool:
    return bool(re.search(r"[\d\\]", answer)) and not re.search(r"(?<![\\\w{])[^\W\d]{3}", answer)
