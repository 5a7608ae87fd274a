"""Refusing a setting of TRL's or verl's with our name for it."""

from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import NamedTuple

from perstep.core.errors import InputError
from perstep.core.files import read_toml

_CLASH = "max_steps"  # both ours and TRL's


class Term(NamedTuple):
    """Their names for one thing, and ours, if we have one."""

    trl: Collection[str] = ()
    verl: Collection[str] = ()
    ours: str = ""
    note: str = ""


@cache
def terms() -> dict[str, list[Term]]:
    """Return the terms of RL, and those of learning from a log."""
    tables = read_toml(Path(__file__).with_suffix(".toml"))
    return {name: [Term(**entry) for entry in entries] for name, entries in tables.items()}


def refuse_foreign(
    unknown: Collection[str], given: Collection[str] = (), *, on_log: bool = False
) -> None:
    """Name ours for each of the unknown settings that is TRL's or verl's, if any is."""
    known = terms()["offline"] * on_log + terms()["rl"] + terms()["offline"]
    lines = [line for name in unknown if (line := _translation(name, known))]
    if not lines:
        return
    if _CLASH in given:
        lines.append(_translation(_CLASH, known))
    listed = "".join(f"\n  {line}" for line in lines) if lines[1:] else f" {lines[0]}"
    raise InputError(f"unknown setting{'s' * bool(lines[1:])}:{listed}")


def _translation(name: str, known: list[Term]) -> str:
    short = name.removeprefix("actor_rollout_ref.")
    for term in known:
        in_verl = any(own == short or own.endswith(f".{short}") for own in term.verl)
        if short in term.trl or (in_verl and ("_" in short or "." in short or short == "lr")):
            owner = "TRL" if short in term.trl else "verl"
            ours = f"Ours is `{term.ours}`." if term.ours else ""
            return " ".join(filter(None, [f"{name} is {owner}'s.", ours, term.note]))
    return ""
