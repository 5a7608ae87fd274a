"""Turns a checked configuration into a model, a policy and a trainer. This imports torch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from perstep.config import Config
from perstep.console import stderr
from perstep.engine.core import Engine
from perstep.engine.hardware import choose_device, choose_dtype, explaining_memory
from perstep.episode import Episode
from perstep.errors import warning_once
from perstep.files import remove, write_lines
from perstep.learn import checkpoints
from perstep.learn.folder import RunFolder, Summary
from perstep.learn.learner import Learner, default_rate
from perstep.learn.loop import Training
from perstep.policies.local import LocalPolicy
from perstep.rollout.groups import Rollouts
from perstep.rollout.tasks import Task, Tasks
from perstep.settings import RunSettings, TrainSettings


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
def play(config: Config[RunSettings], tasks: Sequence[Task], into: list[Episode]) -> list[Episode]:
    rollouts = rollouts_of(config, Engine.load(config.settings))
    return rollouts.collect(tasks, config.settings.samples, "run", into)


@warning_once()
@explaining_memory()
def train(config: Config[TrainSettings], tasks: Tasks, folder: RunFolder, resumed: bool) -> Summary:
    settings, text = config.settings, config.toml()
    checkpoints.require_resumable(folder.checkpoint, settings.updates, tasks.fingerprint)
    engine = Engine.load(
        settings, settings.lora_rank, settings.seed, settings.gradient_checkpointing
    )
    learner = Learner(engine, settings)
    assert config.method
    rollouts = rollouts_of(config, engine)
    method, given = config.method, (config.method_settings, learner, rollouts)
    stages, playing = method.stages(*given), method.rollout_stages(*given)
    training = Training(
        settings, folder, tasks, rollouts, stages, learner, playing, "rollouts" in method.resources
    )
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


def rollouts_of(config: Config[Any], engine: Engine) -> Rollouts:
    """Return what plays the configured environment with this engine."""
    policy = LocalPolicy(engine, config.settings)
    env = config.env if len(config.env) > 1 else config.env["name"]
    return Rollouts(policy, config.make_env, env, config.settings, f"{config.fingerprint()}/")
