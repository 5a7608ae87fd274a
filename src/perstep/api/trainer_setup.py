"""From a checked configuration to models, a source of batches and a trainer. It imports torch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from perstep.api import distributed
from perstep.api.needs import PATIENCE, Awaited
from perstep.api.weights import fingerprints, require_same_weights
from perstep.config.resolve import Config
from perstep.core.console import stderr
from perstep.core.data import POLICY, Data
from perstep.core.episode import Episode
from perstep.core.errors import InputError, warning_once
from perstep.core.files import remove, write_lines
from perstep.core.outputs import claim_folder
from perstep.core.protocols import Part
from perstep.core.settings import LogSettings, Readout, RewardSettings, TrainSettings, find_reward
from perstep.core.steps import LABELS
from perstep.engine.core import Engine
from perstep.engine.hardware import choose_device, choose_dtype, explaining_memory
from perstep.engine.targets import ALL_LINEAR
from perstep.engine.upgrading import adapts_routers
from perstep.evaluate.success import evaluate
from perstep.formats import native
from perstep.formats.reading import files_of
from perstep.judges.feedback import add_feedback
from perstep.judges.learned.reward_model import reward_model
from perstep.judges.learned.scoring import mean_logprob
from perstep.models.ledger import LEDGER
from perstep.models.loading import open_model
from perstep.models.usage import metered
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import ModelSpec
from perstep.pipeline.stages import data_for
from perstep.rollout.data import recall_rows, save_rows
from perstep.rollout.tasks import Task, Tasks, marked, numbered, split, unseen
from perstep.trainer import checkpoints
from perstep.trainer.context import Context, run_stages
from perstep.trainer.learner import Learner
from perstep.trainer.offline import OfflineDataset
from perstep.trainer.run import Measure, Run
from perstep.trainer.run_folder import RunFolder, Summary
from perstep.trainer.sources import OfflineSource, RolloutSource, Source, play_held_out
from perstep.trainer.tracking import tracked
from perstep.trainer.trainer import Trainer
from perstep.trainer.validation import Validator


def settled(config: Config[TrainSettings]) -> Config[TrainSettings]:
    """Fix what is left to perstep, so that a resumed or repeated run chooses the same."""
    settings = config.settings
    dtype = choose_dtype(settings.dtype, choose_device(settings.device))
    update = {"dtype": str(dtype).removeprefix("torch.")}
    return replace(config, settings=settings.model_copy(update=update))


def train(
    config: Config[TrainSettings],
    supply: Tasks | OfflineDataset,
    folder: RunFolder,
    resumed: bool,
) -> Summary:
    if resumed and not config.settings.lora_targets and adapts_routers(folder.checkpoint):
        as_saved = config.settings.model_copy(update={"lora_targets": ALL_LINEAR})
        config = replace(config, settings=as_saved)
    settings, text = config.settings, config.toml()
    saved = checkpoints.summary_in(folder.checkpoint)
    if saved and isinstance(supply, Tasks) and saved.tasks != supply.fingerprint:
        rows, held_out = map(numbered, config.rows())  # as stored runs have named them
        supply = Tasks(settings.seed, *split(rows, held_out, settings.eval_episodes))
    if saved and isinstance(supply, OfflineDataset):
        supply.adopt(saved.tasks, _trained_on(folder, saved.updates))
    checkpoints.require_resumable(folder.checkpoint, settings.updates, supply.fingerprint)
    with warning_once(), explaining_memory(), ExitStack() as stack:
        distributed.join(config, stack)
        run: Callable[[], Summary] = partial(_on_cluster, config, supply, folder)
        if not settings.compute.learners:
            run = _training(config, supply, folder, learners_of(config), stack)
        stack.enter_context(claim_folder(folder.path, like=_logs_of(settings)))
        if not resumed:
            folder.require_free()  # again: another process may have taken it since
        write_lines(folder.config, [text])
        written = [folder.config, *save_rows(config.data.values(), folder.path)]
        stderr.print(f"Training {settings.model} with {settings.method}, in {folder.path}")
        try:
            return run()
        except BaseException as error:
            if folder.checkpoint.exists() and isinstance(error, KeyboardInterrupt | OSError):
                stderr.print(f"Stopped. To continue: perstep train --resume --out {folder.path}")
            elif not resumed and not folder.held_out(0).exists():
                for path in written:  # nothing was made, so the name stays free
                    remove(path)
            raise


def _logs_of(settings: TrainSettings) -> list[Path]:
    """Return the files whose episodes the run folder gets copies of."""
    if not isinstance(settings, LogSettings):
        return []
    return files_of([name for name in (settings.data, settings.eval_data) if name])


def _on_cluster(
    config: Config[TrainSettings], supply: Tasks | OfflineDataset, folder: RunFolder
) -> Summary:
    from perstep.cluster.learners import on_learners

    work = partial(_as_learner, config, supply, RunFolder(folder.path.resolve()))
    summary: Summary = on_learners(work, config.settings.compute)
    return summary.model_copy(update={"out": folder.path})


def _as_learner(
    config: Config[TrainSettings], supply: Tasks | OfflineDataset, folder: RunFolder, rank: int
) -> Any:
    """The first learner runs the loop, from the checkpoint if there is one. The others follow."""
    from perstep.engine import team
    from perstep.engine.sharding import ShardedEngine

    recall_rows(folder.path)
    load = ShardedEngine.load_part if config.settings.compute.shard else Engine.load
    learners = learners_of(config, load)
    engines = {name: learner.engine for name, learner in learners.items()}
    if rank:
        return team.follow(engines)
    with (
        warning_once(),
        explaining_memory(),
        metered(config.settings.max_cost, ledger=folder.path / LEDGER, resume=True),
        ExitStack() as stack,
    ):
        stack.enter_context(team.leading(engines))
        if not folder.config.exists():
            raise InputError(f"the learners cannot see {folder.path}: put it on a shared disk")
        return _training(config, supply, folder, learners, stack)()


def learners_of(
    config: Config[TrainSettings], load: Callable[..., Engine] = Engine.load
) -> dict[str, Learner]:
    """Load each model that the method trains, by name. The policy, if it learns, is the first."""
    assert config.method
    run, chosen = config.settings, config.method_settings

    def learner(settings: TrainSettings, seed: int, readout: Readout | None = None) -> Learner:
        rank, checkpointing = settings.lora_rank, settings.gradient_checkpointing
        return Learner(load(settings, rank, seed, checkpointing, readout), settings)

    learners = {POLICY: learner(run, run.seed)} if config.method.recipe.trains_policy else {}
    for name, spec in config.method.models(chosen).items():
        given = spec.model_dump(include=set(RewardSettings.model_fields))
        beta = config.method.setting_of(name, "beta", chosen, 1.0)  # as its objective scales it
        readout = None if spec.kind == "language" else Readout(**given, beta=beta)
        learners[name] = learner(_settings_of(spec, run), run.seed + len(learners), readout)
    return learners


def _settings_of(spec: ModelSpec, run: TrainSettings) -> TrainSettings:
    """A run folder that holds a reward model stands for that model, which goes on learning."""
    own = spec.model_dump(include={"learning_rate", "lora_rank", "epochs"}, exclude_none=True)
    name = str(spec.model or run.model)
    return run.model_copy(update=own | {"model": str(find_reward(name) or name)})


def _training(
    config: Config[TrainSettings],
    supply: Tasks | OfflineDataset,
    folder: RunFolder,
    learners: dict[str, Learner],
    stack: ExitStack,
) -> Callable[[], Summary]:
    """Return what runs the trainer. Nothing is written before that is called."""
    assert config.method
    settings, method, chosen = config.settings, config.method, config.method_settings
    remote = distributed.remote_judge(config, stack)
    context = _context(config, supply, folder, learners, stack)
    source: Source
    if isinstance(supply, OfflineDataset):
        method, source = method.split_preprocessing()[1], OfflineSource(supply)
    else:
        source = RolloutSource(
            settings,
            supply,
            context.get("rollouts"),
            context.get("engine"),
            method.rollout_stages(chosen, context),
            branches="rollouts" in method.resources,
            frozen=POLICY not in learners,
        )
    stages = method.stages(chosen, context, remote)
    if config.awaited:
        stages.insert(0, Awaited(method.recipe, [*config.awaited], min(PATIENCE, settings.updates)))
    measure = _measure(config, method, supply, source, context)
    weights = fingerprints(config.flat())
    if saved := checkpoints.summary_in(folder.checkpoint):
        require_same_weights(saved.weights, weights)
    watched = method.fixed_judges if POLICY in learners else []

    def train() -> Summary:
        with tracked(settings.report_to, folder.path, config.flat()) as track:
            run = Run(
                settings,
                folder,
                learners,
                evaluate=measure,
                memory=context.get("memory"),
                fingerprint=supply.fingerprint,
                weights=weights,
                track=track,
            )
            return Trainer(settings, source, stages, context, run, watched).train()

    return train


def _trained_on(folder: RunFolder, updates: int) -> Iterator[Episode]:
    for update in range(1, updates + 1):
        for file in filter(Path.is_file, (folder.episodes(update), folder.examples(update))):
            yield from native.read(file)


def _context(
    config: Config[TrainSettings],
    supply: Tasks | OfflineDataset,
    folder: RunFolder,
    learners: dict[str, Learner],
    stack: ExitStack,
) -> Context:
    """A policy that does not learn is loaded only if something needs it."""
    settings = config.settings
    engine = cache(lambda: learners[POLICY].engine if POLICY in learners else Engine.load(settings))
    chat = partial(open_model, settings.model, settings)
    context = Context(engine=engine, chat=chat, memory={}, learners=learners)
    if not config.env:
        return context
    rollouts = distributed.rollouts_for_training(config, engine(), folder, stack)
    if isinstance(supply, OfflineDataset):  # a judge may replay the log's episodes
        rollouts = replace(rollouts, task_data=config.task_data())
    return replace(context, rollouts=lambda: rollouts)


def _measure(
    config: Config[TrainSettings],
    method: Pipeline,
    supply: Tasks | OfflineDataset,
    source: Source,
    context: Context,
) -> Measure:
    """Measure a policy by playing, if it has an environment, and else a model by its fit."""
    if POLICY in context.learners and isinstance(supply, Tasks):
        return _success(lambda: source.held_out(context).episodes)
    if POLICY in context.learners and isinstance(supply, OfflineDataset) and context.rollouts:
        tasks = _unseen(config, supply)
        return _success(partial(play_held_out, tasks, context.rollouts(), context.get("engine")))
    chosen, (name, learner) = config.method_settings, next(iter(context.learners.items()))
    labelling, learning = method.split_labelling()

    def labelled() -> Data:
        apart = replace(context, memory={}, metrics={})
        data = run_stages(labelling.stages(chosen, apart), source.held_out(context), apart)
        return data_for(name, data, context)

    judge: Part = reward_model if learner.engine.readout else mean_logprob

    def scored(episodes: list[Episode]) -> list[Episode]:
        return add_feedback(episodes, partial(judge, engine=learner.engine), judge.__name__)[0]

    return Validator(
        labelled,
        learner,
        learning.first_objectives(chosen, name),
        scored,
        judge.__name__,
        method.setting_of(name, "labels", chosen, LABELS),
        pairs_steps=method.setting_of(name, "pair_level", chosen) == "step",
    )


def _unseen(config: Config[TrainSettings], dataset: OfflineDataset) -> list[Task]:
    """Return tasks of the environment that no episode which is learned from has played."""
    rows, held_out = config.rows()
    settings = config.settings
    return unseen(dataset.learned, marked(held_out) or rows, settings.seed, settings.eval_episodes)


def _success(play: Callable[[], list[Episode]]) -> Measure:
    return lambda: (episodes := play(), evaluate(episodes))
