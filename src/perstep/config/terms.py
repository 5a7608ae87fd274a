"""Refusing a setting of TRL's or verl's with our name for it."""

from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from perstep.core.errors import InputError, needs_extras
from perstep.core.files import read_text, read_toml
from perstep.core.settings import TrainSettings

CLASH = "max_steps"  # both ours and TRL's
SHARED = TrainSettings.model_fields.keys() - {CLASH}  # ours, and alike wherever they are theirs too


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
    lines = [line for name in unknown if (line := _translation(name, on_log))]
    if not lines:
        return
    if CLASH in given:
        lines.append(_translation(CLASH, on_log))
    listed = "".join(f"\n  {line}" for line in lines) if lines[1:] else f" {lines[0]}"
    raise InputError(f"unknown setting{'s' * bool(lines[1:])}:{listed}")


def refuse_foreign_file(path: Path, *, on_log: bool = False) -> None:
    """Say what to do with another trainer's script or YAML, which was given as our settings."""
    if path.suffix == ".py":
        raise InputError(
            f"{path} is a script, not a TOML file of settings. Name what it defines: --env prompts "
            f"--set env.data={path}:DATASET --set env.rewards={path}:FUNCTION. "
            "See `perstep docs moving`."
        )
    if path.suffix not in (".yaml", ".yml"):
        return
    with needs_extras():
        import yaml
    try:
        names = list(_keys(yaml.safe_load(read_text(path))))
    except (yaml.YAMLError, RecursionError):
        names = []
    theirs = {name: _translation(name, on_log) for name in names if name not in SHARED}
    kinds = {
        "These are ours too": [name for name in names if name in SHARED],
        "These are not in `perstep docs terms`": [n for n, line in theirs.items() if not line],
    }
    lines = [f"{path} is YAML. Give its settings in a TOML file or by --set, under our names."]
    lines += filter(None, theirs.values())
    lines += [f"{kind}: {', '.join(own)}." for kind, own in kinds.items() if own]
    raise InputError("\n  ".join(lines))


def _keys(table: Any, prefix: str = "") -> Iterator[str]:
    for key, value in table.items() if isinstance(table, dict) else ():
        name = f"{prefix}{key}"
        is_group = isinstance(value, dict) and name not in SHARED
        yield from _keys(value, f"{name}.") if is_group else [name]


def _translation(name: str, on_log: bool) -> str:
    short = name.removeprefix("actor_rollout_ref.")
    for term in terms()["offline"] * on_log + terms()["rl"] + terms()["offline"]:
        in_verl = any(own == short or own.endswith(f".{short}") for own in term.verl)
        if short in term.trl or (in_verl and ("_" in short or "." in short or short == "lr")):
            owner = "TRL" if short in term.trl else "verl"
            ours = f"Ours is `{term.ours}`." if term.ours else ""
            return " ".join(filter(None, [f"{name} is {owner}'s.", ours, term.note]))
    return ""
