"""Playing episodes without learning."""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from perstep.api import distributed
from perstep.api.estimate import Estimate, extremes
from perstep.api.rollouts import rollouts_of, server_of
from perstep.api.steering import plan_of
from perstep.api.weights import fingerprints, require_same_weights
from perstep.config.environment import EnvGiven
from perstep.config.flat import flatten, gather
from perstep.config.resolve import Config, SearchRunSettings, resolve
from perstep.config.resume import FREE_ON_RESUME
from perstep.core.console import stderr
from perstep.core.episode import Episode, canonical
from perstep.core.errors import InputError, needs_extras, warning_once
from perstep.core.outputs import claim
from perstep.core.protocols import Part
from perstep.core.settings import RunSettings
from perstep.evaluate.success import results
from perstep.formats.credentials import masked_settings
from perstep.models.base import Model
from perstep.models.usage import StopError, metered, require_prices
from perstep.pipeline.searches import search_settings
from perstep.rollout import journal
from perstep.rollout.group_scores import SCORED_AMONG
from perstep.rollout.groups import episode_ids
from perstep.rollout.statistics import require_some
from perstep.rollout.tasks import Task, Tasks, numbered
from perstep.search.driver import check_environment, searching

if TYPE_CHECKING:
    from perstep.models.server.client import Server

LABEL = "run"


class _Run(NamedTuple):
    config: Config[RunSettings]
    tasks: list[Task]
    server: "Server | None"
    prefix: str
    settings: dict[str, Any]  # those that decide what is played, and are not the default

    @property
    def ids(self) -> list[str]:
        return episode_ids(self.prefix, LABEL, len(self.tasks), self.config.settings.samples)


@warning_once()
def run(
    *,
    env: EnvGiven = None,
    model: str | Path | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    force: bool = False,
    search: str | Part | None = None,
    judge: str | Path | Part | None = None,
    **settings: Any,
) -> list[Episode]:
    """Play episodes without learning.

    Args:
        env: A built-in name, `file.py:Name`, a class, or `{"name": ..., **its_settings}`.
        model: A hub name, a model or adapter folder, a run folder, or a server's URL.
        out: A new file for the log. It gets each episode as soon as that ends.
        resume: Play only the episodes that `out` lacks, and those that failed.
        force: Replace `out` if it exists.
        search: Play by this search, and return its trees too; see `perstep docs steering`.
        judge: What steers the search, in place of its own judges.
        **settings: Such as `tasks`, `samples` and `seed`; see `perstep docs reference/settings`.
    """
    config = _configured(env, model, settings | {"search": search, "judge": judge})
    log = _log(out, resume, force)
    ledger = journal.ledger_of(log) if log else None
    with ExitStack() as stack:
        if log:
            stack.enter_context(claim(log, force=force, appends=resume))
        budget = metered(config.settings.max_cost, ledger=ledger, resume=resume)
        meter = stack.enter_context(budget)
        if meter.max_cost != config.settings.max_cost:  # it is that of the earlier start
            config = _with(config, max_cost=meter.max_cost)
            distributed.check(config)
        planned = _plan(config, log if resume else None)
        ids = planned.ids
        ended = _finished(log, planned) if resume else {}
        if resume:
            meter.earlier = max(meter.earlier, _recorded_cost(ended.values()))
            stderr.print(f"{len(ended.keys() & ids)} of {len(ids)} episodes are done already.")
        if log:
            stack.enter_context(_saying_what_is_kept(log, ended, len(ids)))
        keep = stack.enter_context(journal.appending(log, ids, ended)) if log else None
        if set(ids) - ended.keys():
            ended |= {episode.id: episode for episode in _play(planned, ended, keep)}
        episodes = journal.in_order(ended, ids)
        if ledger and all(episode.status != "failed" for episode in results(episodes)):
            ledger.unlink(missing_ok=True)  # there is nothing left to resume
    require_some(list(results(episodes)))
    return episodes


def estimate(
    *,
    env: EnvGiven = None,
    model: str | Path | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    force: bool = False,
    **settings: Any,
) -> Estimate:
    """Check all that `run` would, and say what it would use. Nothing is paid for or written."""
    config, log = _configured(env, model, settings), _log(out, resume, force)
    chosen = config.settings
    if config.method:
        raise InputError(
            "what a search will use cannot be foreseen: bound it with budget_tokens or --max-cost"
        )
    with metered(chosen.max_cost, dry_run=True):
        planned = _plan(config, log if resume else None)
        done = len(_finished(log, planned)) if resume else 0
        left, server = len(planned.ids) - done, planned.server
        reply = chosen.reply_tokens(thinks=chosen.thinking is not False)
        if server:
            from perstep.models.server.model import reply_tokens

            reply = reply_tokens(server, chosen, chosen) + server.options.thinking_tokens
        shortest, longest = extremes(config, planned.tasks, left, reply)
    name, prices = (server.model, server.options.prices) if server else (chosen.model, None)
    return Estimate(name, left, done, chosen.max_steps, shortest, longest, prices)


def _configured(env: EnvGiven, model: Any, settings: dict[str, Any]) -> Config[RunSettings]:
    given = gather(None, {"env": env, "model": model} | settings)
    kind = SearchRunSettings if given.keys() & {"search", "judge"} else RunSettings
    distributed.check(config := resolve(kind, given))
    return config


def _log(out: str | Path | None, resume: bool, force: bool) -> Path | None:
    if resume and not out:
        raise InputError("--resume needs --out, the log to finish")
    if resume and force:
        raise InputError("--resume finishes the log and --force replaces it: give one of them")
    if out and not (resume or force):
        journal.require_free(Path(out))
    return Path(out) if out else None


def _finished(log: Path | None, planned: _Run) -> journal.Ended:
    """Return the episodes of an earlier start of this run that need not be played again."""
    episodes = journal.read(log) if log else []
    ids = set(planned.ids)
    if not all(journal.owner(episode.id, ids) for episode in episodes):
        raise InputError(f"cannot resume {log}: {_difference(episodes[0], planned)}")
    done = {str(episode.id) for episode in episodes if episode.status != "failed"} & ids
    unfinished = {name.rpartition("/")[0] for name in ids - done}
    again = unfinished & {episode.group for episode in episodes if SCORED_AMONG in episode.meta}
    done = {name for name in done if name.rpartition("/")[0] not in again}  # to be scored whole
    return {episode.id: episode for episode in episodes if journal.owner(episode.id, done)}


def _recorded_cost(episodes: Iterable[Episode]) -> float:
    """Return what the policy's steps cost. It stands in for a ledger that the log has lost."""
    usages = (step.meta.get("usage") for episode in episodes for step in episode.own_steps)
    return sum(usage.get("cost", 0.0) for usage in usages if isinstance(usage, dict))


def _difference(earlier: Episode, planned: _Run) -> str:
    if not isinstance(saved := earlier.meta.get("settings"), dict):
        return "it is not a log of `perstep run`"
    usual = RunSettings().model_dump(mode="json")
    then = masked_settings(usual | saved | flatten({"env": earlier.env}))
    now = usual | planned.settings | flatten({"env": planned.config.env})
    for key in sorted(then.keys() | now.keys()):
        if then.get(key) != now.get(key):
            return f"it was played with {key} = {then.get(key)!r}, not {now.get(key)!r}"
    return "its tasks have changed since it was played"


def _plan(config: Config[RunSettings], resumed: Path | None) -> _Run:
    chosen = config.settings
    asked = chosen.tasks if "tasks" in chosen.model_fields_set else None
    rows = config.rows_to_play(at_most=asked)
    amount = asked or len(rows) or chosen.tasks
    tasks = Tasks(chosen.seed, held_out=rows).held_out(amount)
    if config.method and not inspect.isclass(config.method.only("search").function):
        check_environment(
            config.make_env, search_settings(config.method.only("search"), config.method_settings)
        )
    server, named = server_of(chosen), config
    if server:
        require_prices(server.model, server.options.prices)
        named = _with(config, model=_recorded_name(server))
    free = {*FREE_ON_RESUME}
    settings = named.settings.model_dump(mode="json", exclude_defaults=True, exclude=free)
    settings |= {
        key: value for key, value in config.flat().items() if key in config.method_settings
    }
    with_keys = replace(named, env=named.unmasked_env)  # as in logs that hold their credentials
    earlier = journal.read(resumed) if resumed and (rows or with_keys.env != named.env) else []
    if earlier and not str(earlier[0].id).startswith(_fingerprint(named, tasks)):
        tasks = Tasks(chosen.seed, held_out=numbered(rows)).held_out(amount)
        if str(earlier[0].id).startswith(_fingerprint(with_keys, tasks)):
            named = with_keys
    return _Run(config, tasks, server, f"{_fingerprint(named, tasks)}/", settings)


def _with(config: Config[RunSettings], **changes: Any) -> Config[RunSettings]:
    return replace(config, settings=config.settings.model_copy(update=changes))


def _recorded_name(server: "Server") -> str:
    """Leave a server's prices and pacing out of its name, since they may change on resuming."""
    model = f"{server.url}#{server.model}"
    if thinking := server.options.thinking_tokens:
        model += f",thinking_tokens={thinking}"
    if extra := server.options.extra_body:
        model += f",extra_body={canonical(extra)}"
    return model


def _fingerprint(config: Config[RunSettings], tasks: list[Task]) -> str:
    """Name the run by its settings and tasks."""
    if all(task.data is None for task in tasks):
        return config.fingerprint()
    return hashlib.sha256(canonical([config.fingerprint(), tasks]).encode()).hexdigest()[:6]


def _play(
    planned: _Run, done: journal.Ended, keep: Callable[[Episode], None] | None
) -> list[Episode]:
    def ended(episode: Episode) -> None:
        episode.meta.setdefault("settings", planned.settings)
        if weights:
            episode.meta.setdefault("weights", weights)
        if keep:
            keep(episode)

    config = planned.config
    with ExitStack() as stack:
        if not planned.server:
            with needs_extras():
                from perstep.engine.hardware import explaining_memory
            stack.enter_context(explaining_memory())
        if config.settings.compute.rollout_workers:
            rollouts = distributed.rollouts_for_run(config, stack)
        else:
            rollouts = rollouts_of(config, planned.server)
        rollouts = replace(rollouts, prefix=planned.prefix)
        if method := config.method:
            search, policy = plan_of(
                method, config.method_settings, config.settings, cast("Model", rollouts.policy)
            )
            rollouts = searching(rollouts, search, policy)
        weights = fingerprints(config.flat())
        for earlier in done.values():
            if isinstance(saved := earlier.meta.get("weights"), dict):
                require_same_weights(saved, weights)
        return rollouts.collect(planned.tasks, config.settings.samples, LABEL, ended, set(done))


@contextmanager
def _saying_what_is_kept(log: Path, ended: journal.Ended, total: int) -> Iterator[None]:
    try:
        yield
    except (StopError, KeyboardInterrupt):
        if kept := sum(episode.status != "failed" for episode in results(ended.values())):
            stderr.print(f"{log} has {kept} of {total} episodes. To go on, add --resume.")
        raise
