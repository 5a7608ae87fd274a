"""Training a model in an environment."""

from itertools import count
from pathlib import Path
from typing import Any

from perstep.config import EnvGiven, gather, require_same, resolve
from perstep.errors import InputError, needs_extras
from perstep.learn.folder import RunFolder, Summary
from perstep.policies.spending import metered
from perstep.rollout.tasks import Tasks, split
from perstep.settings import TrainSettings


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
    tasks = Tasks(chosen.seed, *split(*resolved.rows(), chosen.eval_episodes))
    with needs_extras():
        from perstep.api import wiring
    resolved = wiring.settled(resolved)
    if saved:
        require_same(saved, resolved.flat(), given)
    folder = folder or _next_folder(resolved.env["name"])
    with metered(chosen.max_cost):
        return wiring.train(resolved, tasks, folder, bool(saved))


def _next_folder(env: str) -> RunFolder:
    name = env.rpartition(":")[2].strip("<>").lower()
    return RunFolder(next(p for n in count(1) if not (p := Path("runs", f"{name}-{n}")).exists()))
