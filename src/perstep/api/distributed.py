"""Turns `[compute]` into workers. Only a config that asks for some imports Ray."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from perstep.api.rollouts import rollouts_of, rollouts_with
from perstep.config import Config
from perstep.core.episode import Episode
from perstep.core.errors import InputError, needs_extras
from perstep.core.protocols import Metrics, Policy, Stage
from perstep.core.settings import Compute, LogSettings, TrainSettings
from perstep.models.loading import open_chat
from perstep.models.server import is_server
from perstep.pipeline.recipe import JudgeStage
from perstep.rollout.groups import Rollouts
from perstep.rollout.remote import RemoteRollouts, RolloutWorker, home_of
from perstep.trainer.reward_hacking import mean_score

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
    has_players = bool(compute.rollout_workers or compute.sampler)
    branches = "rollouts" in method.resources or method.recipe.search
    if has_players and not config.env:
        raise InputError("compute.rollout_workers and compute.sampler need an environment")
    if compute.shard and (not settings.lora_rank or settings.quantize):
        raise InputError("compute.shard is for a frozen base: with LoRA, and without quantize")
    if compute.shard and config.env and not has_players:
        raise InputError("a sharded model cannot sample: set compute.sampler or rollout_workers")
    if compute.staleness and (branches or isinstance(settings, LogSettings)):
        raise InputError("compute.staleness is for plain play: not a log, a search or branches")
    if compute.staleness and compute.sampler and not settings.lora_rank:
        raise InputError("a sampler holds one version of whole weights, so staleness needs LoRA")


def join(config: _Config, stack: ExitStack) -> None:
    """Connect to Ray until the stack closes, if the config needs it."""
    compute: Compute = config.settings.compute
    if compute.processes:
        with needs_extras():
            from perstep.cluster.connection import check_room, connected
        stack.enter_context(connected(compute))
        check_room(compute, compute.learners + compute.rollout_workers * _holds_model(config))


def rollouts_for_run(config: _Config, stack: ExitStack) -> Rollouts:
    """Return rollouts that are all played by workers, so that no model is loaded here."""
    join(config, stack)
    nobody = rollouts_with(config, cast("Policy", None))
    return _sent(nobody, lambda: None, _players(config, partial(_plain_player, config), stack))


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
        make = partial(_served_player, config, engine.tokenizer, ends_of(engine), engine.room())
    elif compute.rollout_workers:
        make, publish = partial(_engine_player, config), partial(_shipped, engine)
    else:
        return here
    latest = lru_cache(maxsize=1)(lambda _: publish())
    return _sent(here, lambda: latest(engine.stamp), _players(config, make, stack))


def judging(config: _Config, stack: ExitStack) -> Callable[[JudgeStage], Stage] | None:
    """Return what has a judge run on the judge workers, if there are any."""
    compute: Compute = config.settings.compute
    if not compute.judge_workers:
        return None
    pool = _pool("judge", partial(_judge, config), compute.judge_workers, compute, False, stack)

    def judged(stage: JudgeStage, episodes: list[Episode]) -> tuple[list[Episode], Metrics]:
        found = dict(pool.each(episodes, list(map(home_of, episodes)), stage))
        episodes = [found[place] for place in range(len(episodes))]
        given = (f for e in episodes for f in chain(e.feedback, *(s.feedback for s in e.steps)))
        verdicts = {f"{stage.name}_verdicts": sum(f.source == stage.name for f in given)}
        return episodes, verdicts | mean_score(episodes, stage.name)

    return lambda stage: partial(judged, stage)


def _judge(config: _Config) -> Callable[..., Iterator[tuple[int, Episode]]]:
    lenders = {"chat": lambda: open_chat(config.settings.model, config.settings)}

    def judged(episodes: list[Episode], stage: JudgeStage) -> Iterator[tuple[int, Episode]]:
        assert config.method
        judge = config.method.judge(stage, config.method_settings, lenders)
        return enumerate(judge(episodes)[0])

    return judged


def _sent(here: Rollouts, weights: Callable[[], Any], send: Any) -> RemoteRollouts:
    same = {field.name: getattr(here, field.name) for field in fields(Rollouts)}
    return RemoteRollouts(**same, own=here.policy, weights=weights, send=send)


def _players(config: _Config, make: Callable[[], RolloutWorker], stack: ExitStack) -> Any:
    compute: Compute = config.settings.compute
    if not (size := compute.rollout_workers):
        player = make()
        return lambda jobs, _, order: player(jobs, order)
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


def _plain_player(config: _Config) -> RolloutWorker:
    rollouts = rollouts_of(config)
    return RolloutWorker(lambda _: rollouts, lambda: 0)


def _served_player(
    config: _Config, tokenizer: Any, ends: list[int | None], room: int
) -> RolloutWorker:
    """What a server computes is not known, and so is not counted."""
    from perstep.models.rendering.renderer import renderer_for
    from perstep.models.served import ServedPolicy
    from perstep.models.server.sampling import reach

    servers = list(map(reach, config.settings.compute.sampler))
    renderer = renderer_for(tokenizer, config.settings, None, ends)
    policy = partial(ServedPolicy, renderer, room, config.settings, servers)
    rollouts = rollouts_with(config, cast("Policy", None))
    return RolloutWorker(lambda weights: replace(rollouts, policy=policy(weights)), lambda: 0)


class _Shipped(NamedTuple):
    version: int
    tensors: Any  # a reference in Ray's object store, which only a worker that lacks them follows


def _shipped(engine: "Engine") -> _Shipped:
    import ray

    tensors = {name: weight.detach().cpu() for name, weight in engine.weights.items()}
    return _Shipped(engine.version, ray.put(tensors))


def _engine_player(config: _Config) -> RolloutWorker:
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
