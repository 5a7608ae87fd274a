"""Playing episodes without learning."""

from pathlib import Path
from typing import Any

from perstep.config import EnvGiven, gather, resolve
from perstep.episode import Episode
from perstep.errors import InputError, needs_extras
from perstep.files import write_lines
from perstep.formats import native
from perstep.rollout.groups import require_some
from perstep.rollout.tasks import Tasks
from perstep.settings import RunSettings


def run(
    *,
    env: EnvGiven = None,
    model: str | Path | None = None,
    out: str | Path | None = None,
    **settings: Any,
) -> list[Episode]:
    """Play episodes without learning.

    Args:
        env: A built-in name, `file.py:Name`, a class, or `{"name": ..., **its_settings}`.
        model: A hub name, a model or adapter folder, or a run folder.
        out: A new file for the log. On Ctrl-C it gets the episodes that had ended.
        **settings: Such as `tasks`, `samples` and `seed`; see docs/settings.md.
    """
    config = resolve(RunSettings, gather(None, {"env": env, "model": model} | settings))
    chosen = config.settings
    log = _new_log(Path(out)) if out else None
    rows, _ = config.rows()
    amount = len(rows) if rows and "tasks" not in chosen.model_fields_set else chosen.tasks
    tasks = Tasks(chosen.seed, held_out=rows).held_out(amount)
    with needs_extras():
        from perstep.api import wiring
    episodes: list[Episode] = []
    try:
        episodes = wiring.play(config, tasks, into=episodes)
    finally:
        if log and episodes:
            native.write(list(episodes), log)
    require_some(episodes)
    return episodes


def _new_log(path: Path) -> Path:
    """Find out now, not after the episodes are played, whether the log can be written."""
    if path.is_dir() or (path.is_file() and path.stat().st_size):
        raise InputError(f"{path} already exists, and is never overwritten: choose another --out")
    if not path.exists():
        write_lines(path, [])
        path.unlink()
    return path
