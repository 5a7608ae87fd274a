"""Cutting an action into several steps. Joined again, the pieces are the action."""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from perstep.core.episode import Episode, Feedback, Message, Step, Tokens, content_of, text_of
from perstep.core.steps import GRAMMAR, action_message, has_grammar

_CODE = re.compile(r"```.*?(?:```|\Z)|\$\$.*?\$\$|\\\[.*?\\\]", re.DOTALL)
_PARAGRAPH = re.compile(r"\n[ \t\r]*\n\s*")
_SENTENCE = re.compile(
    r"""(?<!^\d)(?<!^\d\d)(?<!\b[A-Z])(?<!\b(?:Dr|Mr|Ms|St|vs))(?<!\bMrs)(?<!\b(?:e\.g|i\.e))
    [.!?]["')\]]*\s+(?![a-z\s]) | [。！？]\s* | \n\s*""",  # noqa: RUF001
    re.VERBOSE | re.MULTILINE,
)
_WORD = re.compile(r"\S+")
_CLAUSE_WORDS = 5


class Cut(NamedTuple):
    """A place in an action: how much of its text, its tool calls and its tokens comes before."""

    chars: int
    calls: int = 0
    tokens: int = 0


def words_of(step: Step) -> str:
    """Return an action's text without its tool calls."""
    return content_of(action_message(step))


def paragraphs(text: str) -> list[int]:
    """Return where paragraphs begin. Code blocks and displayed formulas stay whole."""
    return _ends(_PARAGRAPH, text)


def sentences(text: str) -> list[int]:
    """Return where sentences and lines begin, outside code blocks and displayed formulas."""
    return _ends(_SENTENCE, text)


def clauses(text: str) -> list[int]:
    """Return where sentences begin, and within them clauses of five words or more.

    A clause follows one of `,;!?`. A short one joins that before it, or if it is first the next.
    """
    places = []
    for start, stop in pairwise([0, *sentences(text), len(text)]):
        words, begun = list(_WORD.finditer(text, start, stop)), [0]
        for n in range(1, len(words) - _CLAUSE_WORDS):
            if words[n - 1][0][-1] not in ",;!?":
                continue
            if n - begun[-1] >= _CLAUSE_WORDS:
                begun.append(n)
            elif begun[-1]:
                begun[-1] = n
        places += [start, *(words[n].start() for n in begun[1:])]
    return _outside_code(text, places)


def spaced(text: str, places: Iterable[int]) -> list[int]:
    """Return the places in order, less any that would leave a piece blank."""
    kept = [0]
    for place in sorted(places):
        if text[kept[-1] : place].strip() and text[place:].strip():
            kept.append(place)
    return kept[1:]


def aligned(cuts: Iterable[tuple[Cut, int]], ends: Sequence[int]) -> list[Cut]:
    """Put before each cut the tokens that have ended by its place. No piece goes without one."""
    by_token = {bisect_right(ends, place): cut for cut, place in cuts}
    return [cut._replace(tokens=n) for n, cut in sorted(by_token.items()) if 0 < n < len(ends)]


def cut_episode(episode: Episode, cuts_of: Callable[[Step], Sequence[Cut]]) -> Episode:
    """Return the episode with each step in pieces, given where to cut it."""
    pieces = [list(cut_step(step, cuts_of(step))) for step in episode.steps]
    changes: dict[str, Any] = {"steps": [piece for run in pieces for piece in run]}
    if episode.parent:
        shared = sum(map(len, pieces[: episode.shared]))
        changes["parent"] = episode.parent.model_copy(update={"shared": shared})
    return episode.model_copy(update=changes)


def cut_step(step: Step, cuts: Sequence[Cut]) -> Iterator[Step]:
    """Yield the pieces. The last has the observation, the reward, and feedback without a span."""
    if not cuts:
        yield step
        return
    content, calls = words_of(step), action_message(step).get("tool_calls") or []
    end = Cut(len(content), len(calls), len(step.tokens.action) if step.tokens else 0)
    spans = list(pairwise([Cut(0), *cuts, end]))
    actions = [
        _action(step, content[a.chars : b.chars], calls[a.calls : b.calls], a) for a, b in spans
    ]
    done = 0
    for (start, stop), action in zip(spans, actions, strict=True):
        text = text_of(action)
        offset = step.text.find(text, done)
        done = offset + len(text)
        changes: dict[str, Any] = {
            "action": action,
            "feedback": list(_feedback(step, offset, done, is_last=stop is end)),
            "tokens": step.tokens and _tokens(step.tokens, start.tokens, stop.tokens),
        }
        if any(start):
            said = hashlib.sha256(step.text[:offset].encode(errors="replace")).hexdigest()[:8]
            changes |= {"continues": True, "state": step.state and f"{step.state}+{said}"}
        if stop is not end:
            meta = {GRAMMAR: True} if has_grammar(step) else {}
            changes |= {"observation": None, "reward": 0.0, "meta": meta}
        yield step.model_copy(update=changes)


def _action(step: Step, content: str, calls: list[Any], start: Cut) -> str | Message:
    if not isinstance(step.action, dict):
        return content
    rest = {"role": step.action.get("role", "assistant")} if any(start) else step.action
    bare = {key: value for key, value in rest.items() if key != "tool_calls"} | {"content": content}
    return bare | {"tool_calls": calls} if calls else bare


def _feedback(step: Step, start: int, stop: int, is_last: bool) -> Iterator[Feedback]:
    """Yield what was said of these characters of the step's text, with spans counted from them."""
    for entry in step.feedback:
        if entry.span is None or entry.target != "action":
            if is_last:
                yield entry
        else:
            first, last = entry.span
            if (first < stop or is_last) and (last > start or first >= start):
                span = max(first, start) - start, min(last, stop) - start
                yield entry.model_copy(update={"span": span})


def _tokens(tokens: Tokens, start: int, stop: int) -> Tokens:
    columns = {
        name: getattr(tokens, name) for name in ("action", "logprobs", "allowed", "advantages")
    }
    changes = {name: values and values[start:stop] for name, values in columns.items()}
    context = tokens.context + tokens.action[:start]
    is_cut = tokens.cut and stop == len(tokens.action)
    return tokens.model_copy(update=changes | {"context": context, "cut": is_cut})


def _ends(gap: re.Pattern[str], text: str) -> list[int]:
    return _outside_code(text, (match.end() for match in gap.finditer(text)))


def _outside_code(text: str, places: Iterable[int]) -> list[int]:
    whole = [match.span() for match in _CODE.finditer(text)]
    return spaced(text, (p for p in places if not any(start < p < end for start, end in whole)))
