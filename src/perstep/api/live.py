"""Functions that put a model in an environment."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from perstep.config import Config, gather, require_same, resolve
from perstep.console import stderr
from perstep.episode import Episode
from perstep.errors import InputError, needs_train_extra, warning_once
from perstep.files import remove, write_lines
from perstep.formats import native
from perstep.learn.folder import RunFolder, Summary
from perstep.parts import Env
from perstep.rollout.groups import Rollouts, require_some
from perstep.rollout.tasks import Tasks, read_rows, split
from perstep.settings import RunSettings, TrainSettings

if TYPE_CHECKING:
    from perstep.engine.core import Engine

EnvGiven = str | Callable[..., Env] | Mapping[str, Any] | None

LORA_RATE = 1.5e-4
FULL_RATE = 1e-5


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
    rows = read_rows(Path(chosen.task_file)) if chosen.task_file else []
    amount = len(rows) if rows and "tasks" not in chosen.model_fields_set else chosen.tasks
    tasks = Tasks(chosen.seed, held_out=rows).held_out(amount)
    with needs_train_extra():
        from perstep.engine.core import Engine
    episodes: list[Episode] = []
    with warning_once():
        rollouts = _rollouts(config, Engine.load(chosen))
        try:
            episodes = rollouts.collect(tasks, chosen.samples, f"run-{chosen.seed}", into=episodes)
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
    resolved = _settled(resolve(TrainSettings, saved | given))
    require_same(saved, resolved.flat() if saved else {})
    with warning_once():
        return _train(resolved, folder or _next_folder(resolved.env["name"]), bool(saved))


def _train(config: Config[TrainSettings], folder: RunFolder, resumed: bool) -> Summary:
    settings, text = config.settings, config.toml()
    rows = read_rows(Path(settings.task_file)) if settings.task_file else []
    tasks = Tasks(settings.seed, *(split(rows, settings.eval_episodes) if rows else ()))
    with needs_train_extra():
        from perstep.engine.core import Engine
        from perstep.learn import checkpoints
        from perstep.learn.learner import Learner
        from perstep.learn.loop import Training
    engine = Engine.load(
        settings, settings.lora_rank, settings.seed, settings.gradient_checkpointing
    )
    learner = Learner(engine, settings)
    assert config.method
    stages = config.method.stages(config.method_settings, learner)
    training = Training(settings, folder, tasks, _rollouts(config, engine), stages, learner)
    with folder.locked():
        if not resumed:
            folder.require_free()  # again: another process may have taken it since
        if (made := checkpoints.updates_in(folder.checkpoint)) > settings.updates:
            raise InputError(
                f"cannot resume with updates = {settings.updates}: already made {made}"
            )
        write_lines(folder.config, [text])
        stderr.print(f"Training {settings.model} with {settings.method}, in {folder.path}")
        try:
            return training.run()
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt):
                stderr.print(f"To continue: perstep train --resume --out {folder.path}")
            elif not folder.held_out(0).exists():  # nothing was made, so leave the name free
                remove(folder.config)
            raise


def _settled(config: Config[TrainSettings]) -> Config[TrainSettings]:
    """Fix what is left to the machine, so that a resumed or repeated run chooses the same."""
    with needs_train_extra():
        from perstep.engine.hardware import choose_device, choose_dtype
    settings = config.settings
    dtype = choose_dtype(settings.dtype, choose_device(settings.device))
    rate = settings.learning_rate
    update = {
        "dtype": str(dtype).removeprefix("torch."),
        "learning_rate": (LORA_RATE if settings.lora_rank else FULL_RATE) if rate is None else rate,
    }
    return replace(config, settings=settings.model_copy(update=update))


def _rollouts(config: Config[Any], engine: "Engine") -> Rollouts:
    from perstep.policies.local import LocalPolicy

    env = config.env if len(config.env) > 1 else config.env["name"]
    return Rollouts(LocalPolicy(engine, config.settings), config.make_env, env, config.settings)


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
