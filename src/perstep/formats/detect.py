"""The formats that are read, in the order in which a record is tried against them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from perstep.formats import chat, mapped, native, prm800k, tau, tau2
from perstep.formats.fields import LABELLED, FieldMap
from perstep.formats.records import Drafts, Object, Record


class Format(NamedTuple):
    matches: Callable[[Object], bool]
    episodes: Callable[[Iterable[Record]], Drafts]


def by_map(fields: FieldMap, matches: Callable[[FieldMap, Object], bool]) -> Format:
    return Format(partial(matches, fields), partial(mapped.episodes, fields))


OWN = Format(native.matches, lambda records: ((record, record.value) for record in records))
FORMATS = {
    "perstep": OWN,
    "tau-bench": Format(tau.matches, tau.episodes),
    "tau2": Format(tau2.matches, tau2.episodes),
    "prm800k": Format(prm800k.matches, prm800k.episodes),
    **{name: by_map(fields, mapped.matches_labelled) for name, fields in LABELLED.items()},
    "chat": Format(chat.matches, chat.episodes),
}


def detect(value: Any, formats: Iterable[Format]) -> Format | None:
    if not isinstance(value, dict):
        return None
    return next((one for one in formats if one.matches(value)), None)
