"""Training a model, in an environment or on a log."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from perstep.api import distributed, needs
from perstep.config.environment import EnvGiven
from perstep.config.flat import gather
from perstep.config.resolve import Config, require_same_method, resolve
from perstep.config.resume import require_not_by_stage, require_same
from perstep.config.terms import CLASH, SHARED, refuse_foreign, refuse_foreign_file
from perstep.config.upgrading import upgraded
from perstep.core.console import stderr
from perstep.core.data import POLICY, Data
from perstep.core.errors import InputError, log, needs_extras
from perstep.core.protocols import Part
from perstep.core.settings import LogSettings, TrainSettings
from perstep.core.steps import LABELS, listed
from perstep.formats.reading import ReadSettings, all_episodes
from perstep.formats.training_data import from_log
from perstep.models.ledger import LEDGER
from perstep.models.server import require_local
from perstep.models.usage import metered
from perstep.pipeline.recipe import LearnStage
from perstep.rollout.data import recall_rows
from perstep.rollout.tasks import Tasks, split
from perstep.trainer.context import Context, run_stages
from perstep.trainer.offline import OfflineDataset, with_tasks
from perstep.trainer.run_folder import RunFolder, Summary
from perstep.transforms.labels import require_two_classes

_SUITS = (
    "On a log, comments suit --method self-distill, edits step-dpo, ratings step-kto, and outcomes "
    "sft, dpo or kto; for a reward model, step labels suit prm, pairs ranking, and outcomes "
    "progress-model."
)


def train(
    config: str | Path | None = None,
    *,
    env: EnvGiven = None,
    data: str | Path | None = None,
    model: str | Path | None = None,
    method: str | Part | None = None,
    judge: str | Path | Part | Sequence[str | Path | Part] | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    **settings: Any,
) -> Summary:
    """Train in an environment or on a log, and return the held-out results `before` and `after`.

    Args:
        config: A TOML file of settings, which the other arguments override.
        env: A built-in name, `file.py:Name`, a class, or `{"name": ..., **its_settings}`.
        data: A log in any format that `read` takes, to learn from. With `env` too, the
            policy is measured by playing tasks that it has not learned from.
        model: A hub name, a model or adapter folder, or a run folder.
        method: A name from `perstep methods`, a recipe file, or an estimator or a loss as
            `file.py:name`.
        judge: One or more whose scores count as step rewards: a name, `file.py:name`, or the run
            folder of a reward model.
        out: The run folder, which must be new. By default, the next free one under `runs/`.
        resume: Continue the run in `out` from its checkpoint, with its saved settings.
        **settings: Such as `updates` and `seed`; see `perstep docs reference/settings`.
    """
    if config and Path(config).is_dir():
        raise InputError(
            f"{config} is a folder, not a file of settings. To continue that run: "
            f"perstep train --resume --out {config}"
        )
    if config:
        refuse_foreign_file(Path(config), on_log=bool(data))
    named = {"env": env, "data": data, "model": model, "method": method, "judge": judge}
    given = upgraded(gather(config, {})) | gather(None, named | settings)
    if resume and not out:
        raise InputError("--resume needs --out, the run folder to continue")
    folder = RunFolder(Path(out)) if out else None
    stored = folder.config if folder and resume and folder.config.exists() else None
    saved = upgraded(gather(stored, {}))
    if file := stored or config:
        recall_rows(Path(file).parent)
    if folder and not saved:
        folder.require_free()
        if resume and not given.keys() & {"env", "data"}:
            raise InputError(f"there is no run to resume in {folder.path}")
    if not saved and given.keys().isdisjoint({"env", "data", "method"}):
        refuse_foreign([key for key in given if key not in {*SHARED, CLASH}], given)
    if given.get("env") == "prompts" and CLASH in given and "updates" not in given:
        log.warning("max_steps limits the turns of an episode. TRL's max_steps is our `updates`.")
    resolved, supply = prepared(given, saved)
    name = resolved.env.get("name") or Path(resolved.settings.method).stem
    return start(resolved, supply, folder or next_folder(name), resume=resume)


def prepared(
    given: Mapping[str, Any], saved: Mapping[str, Any]
) -> tuple[Config[TrainSettings], Tasks | OfflineDataset]:
    """Check a run's settings, against any that it has saved, and return them with its data."""
    kind = LogSettings if "data" in {*saved, *given} else TrainSettings
    if saved:
        require_same_method(kind, saved, given)
    resolved = resolve(kind, {**saved, **given})
    distributed.check(resolved)
    supply = _supply(resolved, is_new=not saved)
    with needs_extras():
        from perstep.api import trainer_setup
    resolved = trainer_setup.settled(resolved)
    if saved:
        tables = {name: own for name, own in given.items() if isinstance(own, dict)}
        within = [f"{name}.{key}" for name, own in tables.items() for key in own]
        require_same(saved, resolved.flat(), [*given, *within])
        require_not_by_stage(saved, given, resolved.method.offered if resolved.method else ())
    return resolved, supply


def start(
    config: Config[TrainSettings],
    supply: Tasks | OfflineDataset,
    folder: RunFolder,
    *,
    resume: bool,
) -> Summary:
    """Train as `prepared`. With `resume`, go on from whatever the folder holds."""
    from perstep.api import trainer_setup

    resumed = resume and folder.config.exists()
    with metered(config.settings.max_cost, ledger=folder.path / LEDGER, resume=resume):
        if isinstance(supply, Tasks) and not resumed:
            config = replace(config, awaited=needs.require_of_env(config, supply))
        return trainer_setup.train(config, supply, folder, resumed)


def _supply(config: Config[TrainSettings], is_new: bool) -> Tasks | OfflineDataset:
    """Return the tasks, or the log's episodes, checked before any model is loaded."""
    assert config.method
    settings, recipe = config.settings, config.method.recipe
    require_local(settings.model, "training")
    if not any(isinstance(stage, LearnStage) for stage in recipe.stages):
        raise InputError(
            f"{recipe.name} has no learn stage, so it trains nothing. Give its judges as "
            f"--judge {settings.method}, to `perstep train` or to `perstep judge LOG`."
        )
    if settings.merge and not recipe.trains_policy:
        raise InputError(f"merge is for a policy, and {recipe.name} trains none")
    if not isinstance(settings, LogSettings):
        return Tasks(settings.seed, *split(*config.rows(), settings.eval_episodes))
    if recipe.needs_play:
        raise InputError(
            f"{recipe.name} learns from what the policy plays, which needs --env and no --data. "
            f"{_SUITS} An environment's tasks are --set env.data=FILE."
        )
    whole = _read(config, settings.data)
    if is_new:
        needs.require_of_log(config, whole)
    data, held_out = _usable(config, whole, settings.data), Data()
    if other := settings.eval_data:
        held_out = _usable(config, _read(config, other), other)
    if config.env and recipe.trains_policy and not held_out and not config.has_rows:
        dataset = OfflineDataset(data, None, settings)  # the environment has endless other tasks
        stderr.print(f"{dataset.sizes[0]:,} tasks to learn from.")
    else:
        dataset = OfflineDataset(data, held_out, settings)
        stderr.print("{:,} tasks to learn from, and {:,} held out.".format(*dataset.sizes))
    if is_new and not recipe.trains_policy:
        model, chosen = next(iter(recipe.models)), config.method_settings
        labels = config.method.setting_of(model, "labels", chosen, LABELS)
        filters = {slot.name for slot in config.method.slots if slot.kind == "transform"}
        require_two_classes(dataset.all_training().episodes, filters, labels)
    return dataset


def _read(config: Config[TrainSettings], log: str) -> Data:
    return from_log(with_tasks(all_episodes(log, ReadSettings.checked(config.reading))))


def _usable(config: Config[TrainSettings], whole: Data, log: str) -> Data:
    """Pass a log through those first stages of the method that need no model."""
    assert config.method
    stages = config.method.split_preprocessing()[0].stages(config.method_settings, Context())
    if not (data := run_stages(stages, whole, Context())):
        name = config.method.recipe.name
        labels = listed(config.method.setting_of(POLICY, "labels", config.method_settings, ()))
        sources = {f.source for e in whole.episodes for step in e.steps for f in step.feedback}
        other = labels and sources and sources.isdisjoint(labels)
        found = f"labels is {','.join(labels)}, and its sources are {', '.join(sorted(sources))}. "
        raise InputError(
            f"{log} has nothing for {name} to learn from. {found if other else ''}{_SUITS}"
        )
    return data


def next_folder(env: str) -> RunFolder:
    """Return the first free folder under `runs/` that is named after an environment."""
    name = env.rpartition(":")[2].strip("<>").lower()
    return RunFolder(next(p for n in count(1) if not (p := Path("runs", f"{name}-{n}")).exists()))
