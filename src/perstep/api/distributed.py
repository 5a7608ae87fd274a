"""Turns `[compute]` into workers. Only a config that asks for some imports Ray."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import fields, replace
from functools import cache, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

from perstep.api.rollouts import rollouts_of, rollouts_with
from perstep.config.resolve import Config
from perstep.core.data import Data
from perstep.core.episode import Episode
from perstep.core.errors import InputError, needs_extras
from perstep.core.files import remove
from perstep.core.settings import Compute, LogSettings, TrainSettings
from perstep.judges.feedback import mean_score
from perstep.models.base import Policy
from perstep.models.loading import open_model
from perstep.models.server import is_server, vllm_args
from perstep.pipeline.recipe import JudgeStage
from perstep.pipeline.slots import Slot
from perstep.pipeline.stages import RemoteJudge, make_stage
from perstep.rollout.groups import Rollouts
from perstep.rollout.remote import RemoteRollouts, RolloutWorker, home_of
from perstep.trainer.context import Context

if TYPE_CHECKING:
    from perstep.cluster.pool import Pool
    from perstep.engine.core import Engine
    from perstep.models.server.replica import Replica
    from perstep.trainer.run_folder import RunFolder

_Config: TypeAlias = Config[Any]


def check(config: _Config) -> None:
    """Refuse what cannot be spread as asked, before anything is started."""
    settings, method = config.settings, config.method
    compute: Compute = settings.compute
    if settings.max_cost is not None and compute.rollout_workers + compute.judge_workers:
        raise InputError("max_cost is kept in one process, and so cannot hold for workers")
    if not isinstance(settings, TrainSettings):
        has_server = compute.sampler or compute.asks_for_vllm
        if has_server or compute.staleness or compute.processes > compute.rollout_workers:
            raise InputError("of the processes in [compute], `run` has only rollout_workers")
        if method and compute.rollout_workers:
            raise InputError(
                "a search is played in one process: leave compute.rollout_workers at 0"
            )
        return
    assert method
    has_workers = bool(compute.rollout_workers or compute.sampler)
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
    if compute.staleness and (_branches(config) or isinstance(settings, LogSettings)):
        raise InputError("compute.staleness is for plain play: not a log, a search or branches")
    if compute.staleness and (compute.sampler or compute.asks_for_vllm) and not settings.lora_rank:
        raise InputError("a sampler holds one version of whole weights, so staleness needs LoRA")
    _check_vllm(config)


def _check_vllm(config: _Config) -> None:
    compute: Compute = config.settings.compute
    vllm_args.require_allowed(compute.vllm_args)
    if compute.asks_for_vllm and not config.env:
        raise InputError("compute.vllm needs an environment")
    if compute.asks_for_vllm and config.settings.quantize:
        raise InputError("compute.vllm would sample from other weights than the quantised ones")
    if isinstance(compute.vllm, Path) and not (compute.vllm / "bin" / "vllm").is_file():
        raise InputError(
            f"compute.vllm is auto, true, false or vLLM's environment, and {compute.vllm} has "
            "no bin/vllm"
        )


def _branches(config: _Config) -> bool:
    """Say whether the method's stages sample too."""
    assert config.method
    return "rollouts" in config.method.resources or bool(config.method.recipe.search)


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
    config: _Config, engine: "Engine", folder: "RunFolder", stack: ExitStack
) -> Rollouts:
    """Return the rollouts of an engine, played wherever the config says."""
    compute: Compute = config.settings.compute
    here = rollouts_of(config, engine)
    if compute.sampler:
        return _on_samplers(config, engine, here, folder, stack)
    if compute.rollout_workers:
        latest = lru_cache(maxsize=1)(lambda _: _shipped(engine))
        send = _workers(config, partial(_engine_worker, config), stack)
        return _remote(here, lambda: latest(engine.stamp), send)
    from perstep.models.server import own_vllm

    if own_vllm.is_wanted(engine, config.settings):
        return _on_own_vllm(config, engine, here, folder, stack)
    return here


def _on_samplers(
    config: _Config, engine: "Engine", here: Rollouts, folder: "RunFolder", stack: ExitStack
) -> Rollouts:
    from perstep.models.served import Publisher

    _unwind_on_signals(stack)
    replicas = _replicas(config)
    publisher = Publisher(engine, replicas, folder.path / "sampler")
    stack.callback(publisher.close)
    shared = None if config.settings.compute.rollout_workers else replicas
    return _remote(here, publisher, _workers(config, _served(config, engine, shared), stack))


def _on_own_vllm(
    config: _Config, engine: "Engine", here: Rollouts, folder: "RunFolder", stack: ExitStack
) -> Rollouts:
    from perstep.models.server.own_vllm import OwnVllm

    def drop_log_of_no_run() -> None:
        if not folder.config.exists():
            remove(log)

    log, settings = folder.path / "vllm.log", config.settings
    takes_turns = not (settings.compute.staleness or _branches(config))
    vllm = OwnVllm(engine, settings, folder.path / "sampler", log, takes_turns)
    _unwind_on_signals(stack)
    stack.callback(drop_log_of_no_run)
    stack.callback(vllm.close)
    send = cache(lambda: _workers(config, _served(config, engine, [vllm.replica]), stack))
    remote = _remote(here, vllm.publish, lambda *order: send()(*order))
    return replace(remote, sampling=vllm.sampling)


def _unwind_on_signals(stack: ExitStack) -> None:
    """Close the stack on a signal that would otherwise end the process on the spot."""
    if threading.current_thread() is not threading.main_thread():
        return
    for number in (getattr(signal, name, None) for name in ("SIGTERM", "SIGHUP")):
        if number and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, number, signal.SIG_DFL)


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


def _replicas(config: _Config) -> list["Replica"]:
    from perstep.models.server.replica import Replica
    from perstep.models.server.sampling import reach

    return [Replica(reach(url)) for url in config.settings.compute.sampler]


def _served(
    config: _Config, engine: "Engine", replicas: Sequence["Replica"] | None
) -> Callable[[], RolloutWorker]:
    """Return what makes a worker. One in another process is given no replicas, and connects."""
    from perstep.models.rendering.renderer import ends_of

    tokenizer, ends = engine.tokenizer, ends_of(engine)
    return partial(_served_worker, config, tokenizer, ends, engine.room(), replicas)


def _served_worker(
    config: _Config,
    tokenizer: Any,
    ends: list[int | None],
    room: int,
    replicas: Sequence["Replica"] | None,
) -> RolloutWorker:
    """What a server computes is not known, and so is not counted."""
    from perstep.models.rendering.renderer import renderer_for
    from perstep.models.served import ServedModel

    replicas = replicas or _replicas(config)
    room = min(room, *(replica.client.max_context or room for replica in replicas))
    renderer = renderer_for(tokenizer, config.settings, None, ends)
    policy = partial(ServedModel, renderer, room, config.settings, replicas)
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
