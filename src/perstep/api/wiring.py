"""Turns a checked configuration into models, a source of batches and a loop. This imports torch."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from perstep.api.playing import rollouts_of
from perstep.config import Config
from perstep.console import stderr
from perstep.engine.core import Engine
from perstep.engine.hardware import choose_device, choose_dtype, explaining_memory
from perstep.episode import Episode
from perstep.errors import warning_once
from perstep.evaluate.success import evaluate
from perstep.files import remove, write_lines
from perstep.learn import POLICY, checkpoints
from perstep.learn.fit import Fitting
from perstep.learn.folder import RunFolder, Summary
from perstep.learn.learner import Learner, default_rate
from perstep.learn.loop import Measure, Training
from perstep.learn.shelf import Shelf
from perstep.learn.sources import Logged, Played, Source, play_held_out
from perstep.learn.update import through
from perstep.policies.chat import open_chat
from perstep.recipes.method import Lenders
from perstep.recipes.schema import ModelSpec
from perstep.recipes.stages import meant_for
from perstep.rollout.tasks import Task, Tasks, marked, unseen
from perstep.settings import Readout, RewardSettings, TrainSettings, find_reward
from perstep.steps import LABELS


def settled(config: Config[TrainSettings]) -> Config[TrainSettings]:
    """Fix what is left to perstep, so that a resumed or repeated run chooses the same."""
    settings = config.settings
    dtype = choose_dtype(settings.dtype, choose_device(settings.device))
    update: dict[str, Any] = {"dtype": str(dtype).removeprefix("torch.")}
    if settings.learning_rate is None:
        update["learning_rate"] = default_rate(settings)
    return replace(config, settings=settings.model_copy(update=update))


@warning_once()
@explaining_memory()
def train(
    config: Config[TrainSettings], supply: Tasks | Shelf, folder: RunFolder, resumed: bool
) -> Summary:
    settings, text = config.settings, config.toml()
    checkpoints.require_resumable(folder.checkpoint, settings.updates, supply.fingerprint)
    training = _training(config, supply, folder)
    with folder.locked():
        if not resumed:
            folder.require_free()  # again: another process may have taken it since
        write_lines(folder.config, [text])
        stderr.print(f"Training {settings.model} with {settings.method}, in {folder.path}")
        try:
            return training.run()
        except KeyboardInterrupt:
            stderr.print(f"Stopped. To continue: perstep train --resume --out {folder.path}")
            raise
        except Exception:
            if not resumed and not folder.held_out(0).exists():
                remove(folder.config)  # nothing was made, so the name stays free
            raise


def learners_of(config: Config[TrainSettings]) -> dict[str, Learner]:
    """Load each model that the method trains, by name. The policy, if it learns, is the first."""
    assert config.method
    run, chosen = config.settings, config.method_settings
    learners = {POLICY: _learner(run, run.seed)} if config.method.recipe.trains_policy else {}
    for name, spec in config.method.models(chosen).items():
        given = spec.model_dump(include=set(RewardSettings.model_fields))
        beta = chosen.get("beta", 1.0)  # as its objective scales it
        readout = None if spec.kind == "language" else Readout(**given, beta=beta)
        learners[name] = _learner(_settings_of(spec, run), run.seed + len(learners), readout)
    return learners


def _settings_of(spec: ModelSpec, run: TrainSettings) -> TrainSettings:
    """A run folder that holds a reward model stands for that model, which goes on learning."""
    own = spec.model_dump(include={"learning_rate", "lora_rank", "epochs"}, exclude_none=True)
    name = str(spec.model or run.model)
    return run.model_copy(update=own | {"model": str(find_reward(name) or name)})


def _learner(settings: TrainSettings, seed: int, readout: Readout | None = None) -> Learner:
    rank, checkpointing = settings.lora_rank, settings.gradient_checkpointing
    return Learner(Engine.load(settings, rank, seed, checkpointing, readout), settings)


def _training(config: Config[TrainSettings], supply: Tasks | Shelf, folder: RunFolder) -> Training:
    assert config.method
    settings, method, learners = config.settings, config.method, learners_of(config)
    learns = POLICY in learners
    engine = cache(lambda: learners[POLICY].engine if learns else Engine.load(settings))
    rollouts = rollouts_of(config, engine()) if config.env else None
    if rollouts and isinstance(supply, Shelf):  # a judge may replay the log's episodes
        rollouts = replace(rollouts, task_data=config.task_data())
    lenders: Lenders = {"engine": engine, "chat": lambda: open_chat(settings.model)}
    memory: dict[str, Any] = {}
    given = config.method_settings, learners, rollouts, {**lenders, "memory": lambda: memory}
    source: Source
    if isinstance(supply, Shelf):
        method = method.sifting()[1]
        source = Logged(supply, method.stages(*given))
    else:
        assert rollouts
        playing = method.rollout_stages(config.method_settings, learners, rollouts)
        branches, samples = "rollouts" in method.resources, 1 if learns else settings.samples
        stages = method.stages(*given)
        source = Played(settings, supply, rollouts, engine(), stages, playing, branches, samples)
    watched = method.fixed_judges if learns else []
    measure: Measure
    if isinstance(supply, Tasks) and learns:
        measure = _success(source.held_out)
    elif isinstance(supply, Shelf) and learns and rollouts:
        tasks = _unseen(config, supply)
        measure = _success(partial(play_held_out, tasks, rollouts, engine()))
    else:
        name, learner = next(iter(learners.items()))
        labelling, learning = method.labelling()

        def labelled() -> list[Episode]:
            stages = labelling.stages(*given[:3], {**lenders, "memory": dict})
            return meant_for(name, learner, through(stages, source.held_out())[0])

        objectives = learning.first_objectives(config.method_settings, name)
        chosen = config.method_settings
        pairs_steps = chosen.get("pair_level") == "step"
        measure = Fitting(labelled, learner, objectives, chosen.get("labels", LABELS), pairs_steps)
    return Training(
        settings, folder, learners, source, measure, supply.fingerprint, watched, memory
    )


def _unseen(config: Config[TrainSettings], shelf: Shelf) -> list[Task]:
    """Return tasks of the environment that no episode which is learned from has played."""
    rows, held_out = config.rows()
    settings = config.settings
    return unseen(shelf.learned, marked(held_out) or rows, settings.seed, settings.eval_episodes)


def _success(play: Callable[[], list[Episode]]) -> Measure:
    return lambda: (episodes := play(), evaluate(episodes))
