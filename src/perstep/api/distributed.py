"""Turns `[compute]` into workers. Only a config that asks for some imports Ray."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from perstep.api.rollouts import rollouts_of, rollouts_with
from perstep.config.resolve import Config
from perstep.core.data import Data
from perstep.core.episode import Episode
from perstep.core.errors import InputError, needs_extras
from perstep.core.settings import Compute, LogSettings, TrainSettings
from perstep.judges.feedback import mean_score
from perstep.models.base import Policy
from perstep.models.loading import open_model
from perstep.models.server import is_server
from perstep.pipeline.recipe import JudgeStage
from perstep.pipeline.slots import Slot
from perstep.pipeline.stages import RemoteJudge, make_stage
from perstep.rollout.groups import Rollouts
from perstep.rollout.remote import RemoteRollouts, RolloutWorker, home_of
from perstep.trainer.context import Context

if TYPE_CHECKING:
    from perstep.cluster.pool import Pool
    from perstep.engine.core import Engine

_Config: TypeAlias = Config[Any]


def check(config: _Config) -> None:
    """Refuse what cannot be spread as asked, before anything is started."""
    settings, method = config.settings, config.method
    compute: Compute = settings.compute
    if settings.max_cost is not None and compute.rollout_workers + compute.judge_workers:
        raise InputError("max_cost is kept in one process, and so cannot hold for workers")
    if not isinstance(settings, TrainSettings):
        if compute.sampler or compute.staleness or compute.processes > compute.rollout_workers:
            raise InputError("of the processes in [compute], `run` has only rollout_workers")
        if method and compute.rollout_workers:
            raise InputError(
                "a search is played in one process: leave compute.rollout_workers at 0"
            )
        return
    assert method
    has_workers = bool(compute.rollout_workers or compute.sampler)
    branches = "rollouts" in method.resources or method.recipe.search
    if has_workers and not config.env:
        raise InputError("compute.rollout_workers and compute.sampler need an environment")
    if compute.learners > 1 and (0 < (compute.gpus or 0) <= 0.5 or "cuda:" in settings.device):
        raise InputError(
            "NCCL needs a GPU for each learner: leave compute.gpus and device unset, "
            "or ask for one learner"
        )
    if compute.shard and settings.quantize:
        raise InputError("compute.shard cannot split quantised weights: leave quantize unset")
    if compute.shard and config.env and not has_workers:
        raise InputError("a sharded model cannot sample: set compute.sampler or rollout_workers")
    if compute.staleness and (branches or isinstance(settings, LogSettings)):
        raise InputError("compute.staleness is for plain play: not a log, a search or branches")
    if compute.staleness and compute.sampler and not settings.lora_rank:
        raise InputError("a sampler holds one version of whole weights, so staleness needs LoRA")


def join(config: _Config, stack: ExitStack) -> None:
    """Connect to Ray until the stack closes, if the config needs it.

    Without learners this process trains, and so keeps its GPU from the workers.
    """
    compute: Compute = config.settings.compute
    if compute.processes:
        with needs_extras():
            from perstep.cluster.connection import check_room, connected
        stack.enter_context(connected(compute))
        models = compute.learners + compute.rollout_workers * _holds_model(config)
        if isinstance(config.settings, TrainSettings) and not compute.learners:
            from perstep.cluster.reservation import gpu_of, reserve

            models += reserve(gpu_of(config.settings.device), compute, stack)
        check_room(compute, models)


def rollouts_for_run(config: _Config, stack: ExitStack) -> Rollouts:
    """Return rollouts that are all played by workers, so that no model is loaded here."""
    join(config, stack)
    nobody = rollouts_with(config, cast("Policy", None))
    return _remote(nobody, lambda: None, _workers(config, partial(_plain_worker, config), stack))


def rollouts_for_training(
    config: _Config, engine: "Engine", scratch: Path, stack: ExitStack
) -> Rollouts:
    """Return the rollouts of an engine, played wherever the config says."""
    compute: Compute = config.settings.compute
    here = rollouts_of(config, engine)
    publish: Callable[[], Any]
    if compute.sampler:
        from perstep.models.rendering.renderer import ends_of
        from perstep.models.served import Publisher
        from perstep.models.server.sampling import reach

        publish = publisher = Publisher(engine, list(map(reach, compute.sampler)), scratch)
        stack.callback(publisher.close)
        make = partial(_served_worker, config, engine.tokenizer, ends_of(engine), engine.room())
    elif compute.rollout_workers:
        make, publish = partial(_engine_worker, config), partial(_shipped, engine)
    else:
        return here
    latest = lru_cache(maxsize=1)(lambda _: publish())
    return _remote(here, lambda: latest(engine.stamp), _workers(config, make, stack))


def remote_judge(config: _Config, stack: ExitStack) -> RemoteJudge | None:
    """Return what has a judge run on the judge workers, if there are any."""
    compute: Compute = config.settings.compute
    if not compute.judge_workers:
        return None
    pool = _pool("judge", partial(_judge, config), compute.judge_workers, compute, False, stack)

    def judged(slot: Slot, data: Data, context: Context) -> Data:
        assert isinstance(slot.stage, JudgeStage)
        source, homes = slot.stage.name, list(map(home_of, data.episodes))
        found = dict(pool.each(data.episodes, homes, slot.label))
        episodes = [found[place] for place in range(len(homes))]
        given = (f for e in episodes for f in chain(e.feedback, *(s.feedback for s in e.steps)))
        context.metrics[f"{source}_verdicts"] = sum(f.source == source for f in given)
        context.metrics.update(mean_score(episodes, source))
        return data.with_episodes(episodes)

    return lambda slot: partial(judged, slot)


def _judge(config: _Config) -> Callable[..., Iterator[tuple[int, Episode]]]:
    assert config.method
    slots = {slot.label: slot for slot in config.method.slots}

    def judged(episodes: list[Episode], label: str) -> Iterator[tuple[int, Episode]]:
        context = Context(chat=partial(open_model, config.settings.model, config.settings))
        stage = make_stage([slots[label]], config.method_settings, context)
        assert stage
        return enumerate(stage(Data(episodes), context).episodes)

    return judged


def _remote(here: Rollouts, weights: Callable[[], Any], send: Any) -> RemoteRollouts:
    same = {field.name: getattr(here, field.name) for field in fields(Rollouts)}
    return RemoteRollouts(**same, own=here.policy, weights=weights, send=send)


def _workers(config: _Config, make: Callable[[], RolloutWorker], stack: ExitStack) -> Any:
    compute: Compute = config.settings.compute
    if not (size := compute.rollout_workers):
        worker = make()
        return lambda jobs, _, order: worker(jobs, order)
    return _pool("rollout", make, size, compute, _holds_model(config), stack).each


def _pool(
    name: str, make: Any, size: int, compute: Compute, has_model: bool, stack: ExitStack
) -> "Pool":
    from perstep.cluster.connection import gpus_each
    from perstep.cluster.pool import Pool

    pool = Pool(name, make, size, num_cpus=compute.cpus, num_gpus=gpus_each(compute) * has_model)
    stack.callback(pool.close)
    return pool


def _holds_model(config: _Config) -> bool:
    return not config.settings.compute.sampler and not is_server(config.settings.model)


def _plain_worker(config: _Config) -> RolloutWorker:
    rollouts = rollouts_of(config)
    return RolloutWorker(lambda _: rollouts, lambda: 0)


def _served_worker(
    config: _Config, tokenizer: Any, ends: list[int | None], room: int
) -> RolloutWorker:
    """What a server computes is not known, and so is not counted."""
    from perstep.models.rendering.renderer import renderer_for
    from perstep.models.served import ServedModel
    from perstep.models.server.sampling import reach

    servers = list(map(reach, config.settings.compute.sampler))
    renderer = renderer_for(tokenizer, config.settings, None, ends)
    policy = partial(ServedModel, renderer, room, config.settings, servers)
    rollouts = rollouts_with(config, cast("Policy", None))
    return RolloutWorker(lambda weights: replace(rollouts, policy=policy(weights)), lambda: 0)


class _Shipped(NamedTuple):
    version: int
    tensors: Any  # a reference in Ray's object store, which only a worker that lacks them follows


def _shipped(engine: "Engine") -> _Shipped:
    import ray

    return _Shipped(engine.version, ray.put(engine.whole_weights()))


def _engine_worker(config: _Config) -> RolloutWorker:
    import ray

    from perstep.engine.core import Engine

    assert config.method
    settings = config.settings
    rank = settings.lora_rank if config.method.recipe.trains_policy else None
    rollouts = rollouts_of(config, engine := Engine.load(settings, rank))

    @lru_cache(maxsize=1)
    def armed(weights: _Shipped) -> Rollouts:
        engine.take(ray.get(weights.tensors), weights.version)
        return rollouts

    return RolloutWorker(armed, lambda: engine.computed)
