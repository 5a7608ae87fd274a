"""Which task of one log is which task of another: by id or by content, never by row."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from perstep.evaluate.facts import DIGEST_NAME, Facts

_ROW = re.compile(r"(held-out/)?row-\d+")  # stored logs call a row with no id so
_NUMBER = re.compile(r"(.*/)?\d+")  # other tools' ids, which may count rows


class _Opening(NamedTuple):
    """Digests of a task's first messages, with and without the instructions. 0 is unknown."""

    whole: int
    request: int


_Openings = Mapping[str, _Opening]


def pair_tasks(before: Facts, after: Facts) -> dict[str, str]:
    """Return the name in the second log of each task of the first that it has.

    Tasks with an id pair by it. The others pair by how they open, as do numbered tasks whose
    openings have moved to other numbers.
    """
    old, new = _openings(before), _openings(after)
    found = _by_content(old, new)
    shifted = _numbers_shifted(old, new, found)

    def is_place(name: str) -> bool:
        return bool(_ROW.fullmatch(name) or (shifted and _NUMBER.fullmatch(name)))

    def has_id(name: str) -> bool:
        return not (is_place(name) or DIGEST_NAME.fullmatch(name))

    pairs = {name: name for name in old if name in new and not is_place(name)}
    free = ((a, b) for a, b in found.items() if a not in pairs and b not in pairs)
    pairs |= {a: b for a, b in free if not (has_id(a) and has_id(b))}
    left = _without(new, pairs.values())
    for name, opening in _without(old, pairs).items():  # tasks that open alike
        if name in left and left[name].request == opening.request:
            pairs[name] = name
    return {name: pairs[name] for name in old if name in pairs}


def _numbers_shifted(old: _Openings, new: _Openings, found: Mapping[str, str]) -> bool:
    """Say whether more openings moved than were reworded, as a simulated user's are."""
    moved = sum(a != b and bool(_NUMBER.fullmatch(a)) for a, b in found.items())
    unmatched = _without(old, found).keys() & _without(new, found.values()).keys()
    requests = ((old[name].request, new[name].request) for name in unmatched)
    return moved > sum(bool(a and b and a != b) for a, b in requests)


def _by_content(old: _Openings, new: _Openings) -> dict[str, str]:
    """Pair the tasks whose opening no other task has, first with the instructions."""
    pairs: dict[str, str] = {}
    for part in range(len(_Opening._fields)):
        was, now = (_unique({name: o[part] for name, o in side.items()}) for side in (old, new))
        taken = set(pairs.values())
        for digest, name in was.items():
            if digest in now and now[digest] not in taken:
                pairs.setdefault(name, now[digest])
    return pairs


def _unique(digests: Mapping[str, int]) -> dict[int, str]:
    counts = Counter(digests.values())
    return {digest: name for name, digest in digests.items() if digest and counts[digest] == 1}


def _without(openings: _Openings, names: Iterable[str]) -> dict[str, _Opening]:
    taken = set(names)
    return {name: opening for name, opening in openings.items() if name not in taken}


def _openings(facts: Facts) -> dict[str, _Opening]:
    """Of trials that open differently, the greatest digest stands for the task."""
    whole, request = (facts.greatest(facts[column]).tolist() for column in ("opening", "request"))
    named = ((task, i) for task, i in facts.tasks.items() if isinstance(task, str))
    return {task: _Opening(whole[i], request[i]) for task, i in named}
