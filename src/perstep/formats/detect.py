"""The formats that are read, in the order in which a record is tried against them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from perstep.formats import native
from perstep.formats.maps import mapped
from perstep.formats.maps.fields import LABELLED, FieldMap
from perstep.formats.readers import (
    atif,
    chat,
    claude_code,
    inspect_logs,
    loose,
    nemo_gym,
    otel,
    prm800k,
    swe_agent,
    tau,
    tau2,
    traffic,
)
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
    "atif": Format(atif.matches, atif.episodes),
    "inspect": Format(inspect_logs.matches, inspect_logs.episodes),
    "swe-agent": Format(swe_agent.matches, swe_agent.episodes),
    "nemo-gym": Format(nemo_gym.matches, nemo_gym.episodes),
    "prm800k": Format(prm800k.matches, prm800k.episodes),
    **{name: by_map(fields, mapped.matches_labelled) for name, fields in LABELLED.items()},
    "api": Format(traffic.matches, traffic.episodes),
    "chat": Format(chat.matches, chat.episodes),
    "messages": Format(loose.matches, loose.episodes),
    "claude-code": Format(claude_code.matches, claude_code.episodes),
    "otel": Format(otel.matches, otel.episodes),
}


def detect(value: Any, formats: Iterable[Format]) -> Format | None:
    if not isinstance(value, dict):
        return None
    return next((one for one in formats if one.matches(value)), None)
