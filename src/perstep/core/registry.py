"""The one table of built-in parts. It holds names, so that commands on logs import no torch."""

import tomllib
from pathlib import Path

from perstep.core.errors import InputError, unknown
from perstep.core.loading import load
from perstep.core.protocols import Part

PARTS: dict[str, dict[str, str]] = tomllib.loads(
    Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")
)
"""Where each part is kept, by kind and name."""

ENVIRONMENTS = PARTS["environment"]
JUDGES = PARTS["judge"]
"""The judges that `--judge` can name. A recipe can name a few more, which need a training run."""

PARTS["judge"] = JUDGES | PARTS.pop("training_judge")


def find_part(kind: str, name: str) -> Part:
    """Return a built-in part of this kind, or a user's `file.py:name` or `package.module:name`."""
    require_part(kind, name)
    return load(name, kind, PARTS[kind])


def require_part(kind: str, name: str) -> None:
    """Refuse a name that is neither a user's part nor a built-in one of this kind."""
    if ":" in name or name in PARTS[kind]:
        return
    if other := next((other for other, names in PARTS.items() if name in names), None):
        raise InputError(f'{name} is no {kind} part. Name it as {other} = "{name}".')
    raise unknown(f"{kind} part", name, PARTS[kind], "Name your own as file.py:name.")


def short_name(kind: str, name: str) -> str:
    """Return a part's name without its file, or the function that it was made in.

    A built-in judge goes by its function, which is the source of its feedback.
    """
    full = PARTS[kind].get(name, name) if kind == "judge" else name
    return full.rpartition(":")[2].rpartition("<locals>.")[2]
