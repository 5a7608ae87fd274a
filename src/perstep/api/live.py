"""Functions that put a model in an environment."""

from collections.abc import Callable, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from perstep.config import gather, require_same, resolve
from perstep.episode import Episode
from perstep.errors import InputError, needs_train_extra
from perstep.files import write_lines
from perstep.formats import native
from perstep.learn.folder import RunFolder, Summary
from perstep.parts import Env
from perstep.rollout.groups import require_some
from perstep.rollout.tasks import Tasks, rows_of, split
from perstep.settings import RunSettings, TrainSettings

EnvGiven = str | Callable[..., Env] | Mapping[str, Any] | None


def run(
    *,
    env: EnvGiven,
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
    rows = rows_of(chosen.task_file)
    amount = len(rows) if rows and "tasks" not in chosen.model_fields_set else chosen.tasks
    tasks = Tasks(chosen.seed, held_out=rows).held_out(amount)
    with needs_train_extra():
        from perstep.api import wiring
    episodes: list[Episode] = []
    try:
        episodes = wiring.play(config, tasks, into=episodes)
    finally:
        if log and episodes:
            native.write(list(episodes), log)
    require_some(episodes)
    return episodes


def train(
    config: str | Path | None = None,
    *,
    env: EnvGiven = None,
    model: str | Path | None = None,
    method: str | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    **settings: Any,
) -> Summary:
    """Train a model in an environment, and return its held-out results `before` and `after`.

    Args:
        config: A TOML file of settings, which the other arguments override.
        env: A built-in name, `file.py:Name`, a class, or `{"name": ..., **its_settings}`.
        model: A hub name, a model or adapter folder, or a run folder.
        method: A name from `perstep methods`, a recipe file, or an estimator as `file.py:name`.
        out: The run folder, which must be new. By default, the next free one under `runs/`.
        resume: Continue the run in `out` from its checkpoint, with its saved settings.
        **settings: Such as `updates` and `seed`; see docs/settings.md.
    """
    given = gather(config, {"env": env, "model": model, "method": method} | settings)
    if resume and not out:
        raise InputError("--resume needs --out, the run folder to continue")
    folder = RunFolder(Path(out)) if out else None
    saved = gather(folder.config, {}) if folder and resume and folder.config.exists() else {}
    if folder and not saved:
        folder.require_free()
        if resume and "env" not in given:
            raise InputError(f"there is no run to resume in {folder.path}")
    resolved = resolve(TrainSettings, saved | given)
    chosen = resolved.settings
    rows = rows_of(chosen.task_file)
    tasks = Tasks(chosen.seed, *(split(rows, chosen.eval_episodes) if rows else ()))
    with needs_train_extra():
        from perstep.api import wiring
    resolved = wiring.settled(resolved)
    if saved:
        require_same(saved, resolved.flat(), given)
    return wiring.train(resolved, tasks, folder or _next_folder(resolved.env["name"]), bool(saved))


def _next_folder(env: str) -> RunFolder:
    name = env.rpartition(":")[2].strip("<>").lower()
    return RunFolder(next(p for n in count(1) if not (p := Path("runs", f"{name}-{n}")).exists()))


def _new_log(path: Path) -> Path:
    """Find out now, not after the episodes are played, whether the log can be written."""
    if path.is_dir() or (path.is_file() and path.stat().st_size):
        raise InputError(f"{path} already exists, and is never overwritten: choose another --out")
    if not path.exists():
        write_lines(path, [])
        path.unlink()
    return path
