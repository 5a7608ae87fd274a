"""Playing tasks by a search: all at once, so that they share the engine's batches and its cache."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Container, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, cast

from perstep.core.episode import Episode, Parent
from perstep.core.errors import InputError, log, needs_extras
from perstep.core.loading import describe, located
from perstep.core.prompts import replacing_prompts
from perstep.core.protocols import Ended, ModelError
from perstep.core.settings import PolicySettings
from perstep.core.threads import on_caller
from perstep.engine.budget import Budget
from perstep.evaluate.success import SEARCH, SPENT
from perstep.models.base import Model, Policy
from perstep.models.loading import open_model
from perstep.models.usage import raise_if_stopped
from perstep.rollout.branches import copy_of
from perstep.rollout.environment import EnvError
from perstep.rollout.groups import Job, Rollouts
from perstep.rollout.plan import Plan
from perstep.rollout.statistics import counts
from perstep.rollout.tasks import Task
from perstep.search.core import SearchSettings
from perstep.search.episodes import Episodes, require_safe
from perstep.search.replies import Steered
from perstep.search.reveal import blind
from perstep.search.scoring import step_score
from perstep.search.session import Result, SearchPlan, Session, reason


@dataclass(frozen=True)
class Searches(Rollouts):
    """Rollouts whose `collect` returns each search's tree, and last the episode that it chose.

    That episode has the id that plain play would give it, and the others have ids under that.
    """

    search: SearchPlan = field(kw_only=True)
    _trees: dict[str | None, list[Episode]] = field(default_factory=dict)

    def collect(
        self,
        tasks: Sequence[Task],
        samples: int,
        label: str,
        ended: Callable[[Episode], None] | None = None,
        skip: Container[str | None] = (),
    ) -> list[Episode]:
        def each(chosen: Episode) -> None:
            for episode in [*self._trees[chosen.id], chosen] if ended else ():
                cast("Callable[[Episode], None]", ended)(episode)

        check_environment(self.make_env, self.search.settings)
        found = super().collect(tasks, samples, label, each, skip)
        trees = [[*self._trees.pop(chosen.id), chosen] for chosen in found]
        cost = Counter[str](counts([node for tree in trees for node in tree[:-1]]))
        for chosen in found:
            cost.update({f"search_{k}": chosen.meta[SEARCH][k] for k in SPENT if k != "seconds"})
        self.add_spent(cost)
        return [episode for tree in trees for episode in tree]

    async def _play(self, job: Job, start: asyncio.Barrier) -> list[Ended]:
        if job.point:
            return await super()._play(job, start)
        results: list[Result] = []
        if self.search.settings.level == "episode":
            tree, ended = await self._by_episode(job, results)
        else:
            steered = Steered(self.search, str(job.episode.id), results.append)
            ended = await Rollouts._play(replace(self, policy=steered), job, start)
            tree = [n for turn, r in enumerate(results) for n in _drafts(job.episode, turn, r)]
        spent = {key: round(sum(result.report[key] for result in results), 3) for key in SPENT}
        job.episode.meta[SEARCH] = job.episode.meta.get(SEARCH, {}) | {"chosen": True} | spent
        self._trees[job.episode.id] = tree
        return ended

    async def _by_episode(
        self, job: Job, results: list[Result]
    ) -> tuple[list[Episode], list[Ended]]:
        """Write the chosen node into the job's episode. Return the others, and all to be scored."""
        episode, name = job.episode, job.episode.id
        level = Episodes(self, episode, job.task, self.search.settings.reveal)
        try:
            async with level.opened():
                results.append(await Session(self.search, level, self.seeds(name)[0]).run())
        except EnvError as caught:
            results.append(Result([], None, caught, dict.fromkeys(SPENT, 0)))
        nodes, chosen, error, _ = results[0]
        if isinstance(error, EnvError | ModelError):
            raise_if_stopped()
            episode.status, episode.reason = "failed", reason(error)
            log.warning("An episode failed, and is counted but not scored: %s", episode.reason)
        elif error:
            episode.status, episode.reason, episode.success = "truncated", reason(error), False
            if furthest := max(nodes, key=lambda node: len(node.steps), default=None):
                episode.steps = list(map(copy_of, furthest.steps))
                episode.parent = Parent(episode=str(furthest.id), shared=len(furthest.steps))
        elif chosen:
            vars(episode).update(vars(chosen) | {"id": name})
            for node in nodes:
                if node.parent and node.parent.episode == chosen.id:
                    node.parent = Parent(episode=str(name), shared=node.shared)
        ended = [
            Ended(episode if node is chosen else node, level.ended[node.id].env)
            for node in nodes
            if node.id in level.ended
        ]
        return [node for node in nodes if node is not chosen], ended


def _drafts(played: Episode, turn: int, result: Result) -> list[Episode]:
    """Return the replies that were not sent, as open branches of the episode that was played."""
    own = played.model_dump(include={"task", "group", "env", "seed", "messages"}) | {
        "status": "open"
    }
    before, at_fork = played.steps[:turn], Parent(episode=str(played.id), shared=turn)
    sent = result.chosen if result.chosen and len(result.chosen.steps) == turn + 1 else None
    return [
        node.model_copy(
            update=own
            | {"steps": [*map(copy_of, before), *node.steps[turn:]]}
            | {"parent": at_fork if node.shared <= turn else node.parent}
        )
        for node in result.nodes
        if node is not sent
    ]


def check_environment(make_env: Callable[[], Any], settings: SearchSettings) -> None:
    """Refuse a search by the episode where that is not safe, before any action is taken."""
    if settings.level == "episode":
        try:
            with needs_extras():
                env = make_env()
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"the environment cannot start: {describe(error)}") from error
        require_safe(env, settings.side_effects)


def searching(rollouts: Rollouts, search: SearchPlan, policy: Policy) -> Rollouts:
    """Return rollouts that play by a search. A class wraps `policy` in its own way."""

    async def judge(episode: Episode) -> list[float | None]:
        with replacing_prompts(search.prompts):
            [judged] = await search.panel.judged([blind(episode, search.settings.reveal)], Budget())
        return [step_score(step, search.panel.sources[-1]) for step in judged.steps]

    if inspect.isclass(getattr(search.strategy, "func", search.strategy)):
        return replace(rollouts, policy=cast("Any", search.strategy)(policy, judge))
    return Searches(**{f.name: getattr(rollouts, f.name) for f in fields(Rollouts)}, search=search)


def play_by_search(search: SearchPlan, policy: Policy, plan: Plan) -> list[Episode]:
    """The stage of a training run. The rollouts that later stages get still play without it."""
    return plan.play(rollouts=searching(plan.rollouts, search, policy))


def models_of(policy: Model, settings: PolicySettings) -> Callable[[str | None], Awaitable[Model]]:
    """Return what gives the policy, or another model with the same settings, opened once."""
    opened: dict[str | None, Model] = {None: policy}
    lock = asyncio.Lock()

    async def model(name: str | None) -> Model:
        if name not in opened:
            async with lock:
                if name not in opened:
                    opened[name] = await on_caller(partial(_open_like, str(name), settings))
        return opened[name]

    return model


def _open_like(name: str, settings: PolicySettings) -> Model:
    """This is the model that judges of that name have, so it is in memory once."""
    sampling = settings.model_dump(include=set(PolicySettings.model_fields))
    return open_model(located(name)).with_sampling(**sampling)
