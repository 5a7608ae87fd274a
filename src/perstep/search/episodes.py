"""The episode level: each step is executed, in a fork or a replay of the environment."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from perstep.core.episode import Episode, Message, Step, Tool, valid_text
from perstep.core.errors import InputError
from perstep.core.protocols import Ended, ModelError
from perstep.engine.budget import OutOfBudgetError
from perstep.models.base import Request
from perstep.models.reply_format import requested_format
from perstep.rollout.branches import Branch, sprout
from perstep.rollout.environment import EnvError, Guarded
from perstep.rollout.group_scores import score, unscored
from perstep.rollout.groups import Rollouts
from perstep.rollout.play import begin, past, play
from perstep.rollout.restore import REPLAY, Snapshots, replay, sample_of
from perstep.rollout.tasks import Task
from perstep.search.core import Reveal
from perstep.search.reveal import annotated, blind
from perstep.search.session import Order


def require_safe(env: object, side_effects: bool | None) -> None:
    """Refuse an environment unless it has a `fork`, or it or the user denies any side effects."""
    declared = getattr(env, "side_effects", None) if side_effects is None else side_effects
    if declared or (declared is None and not callable(getattr(env, "fork", None))):
        raise InputError(
            f"a search by the episode executes actions that it then drops, and the environment "
            f"{type(env).__name__} is not declared safe for that. With --set level=reply only the "
            "chosen actions are executed. If they change nothing outside the environment, say so "
            "with --set side_effects=false."
        )


class Episodes:
    """It keeps the whole record of each node, and shows the search a blind copy."""

    executes = True

    def __init__(self, rollouts: Rollouts, blank: Episode, task: Task, reveal: Reveal) -> None:
        self._rollouts, self._task, self._reveal = rollouts, task, reveal
        self._records, self._snapshots = {blank.id: blank}, Snapshots()
        self.root = blank
        self.ended: dict[str | None, Ended] = {}  # the nodes that are scored with their group

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Reset the environment, and close all its forks afterwards."""
        async with self._guarded() as env:
            try:
                answers = [await env.reset(self._task, sample_of(blank := self.root))]
                begin(blank, answers[0])
                blank.status, blank.reference = "open", answers[0].info.reference
                self._snapshots.open(blank)
                await self._snapshots.take(blank, env, answers)
                self.root = blind(blank, self._reveal)
                yield
            finally:
                for fork in self._snapshots.drain():
                    await env.close(fork)

    async def grow(
        self, node: Episode, name: str, order: Order
    ) -> tuple[Episode, Exception | None]:
        episode = self._records[name] = sprout(Branch(self._records[node.id], order.keep), name)
        self._snapshots.open(episode)
        stopped: Exception | None = None
        try:
            await self._play(episode, self._records[node.id], order)
        except OutOfBudgetError as error:
            stopped = error
        except (EnvError, ModelError) as error:
            stopped, episode.status, episode.reason = error, "failed", valid_text(str(error))
        child = blind(episode, self._reveal)
        child.steps[: order.keep] = map(annotated, child.steps, node.steps[: order.keep])
        return child, stopped

    def record(self, node: Episode) -> Episode:
        record = annotated(self._records[node.id], node)
        record.steps = list(map(annotated, record.steps, node.steps))
        return record

    async def _play(self, episode: Episode, parent: Episode, order: Order) -> None:
        settings, chance = self._rollouts.settings, order.seed % 2**31

        async def act(
            messages: list[Message], tools: list[Tool], choices: Sequence[str] | None
        ) -> Step:
            is_first, turns = not episode.own_steps, past(episode, settings.history)
            prompt = Request(messages, tools, choices, order.seed, turns, format=requested_format())
            step = await order.write(begun(prompt, order.start * is_first), is_first)
            step.meta |= {REPLAY: {"seed": chance}} if is_first and redrawn else {}
            return step

        async with self._guarded() as env:
            if snapshot := self._snapshots.find(parent.id, order.keep):
                answers, redrawn = list(snapshot.answers), await snapshot.restore(env, chance)
            else:
                answers = await replay(parent, order.keep, self._task, env)
                redrawn = await env.redraw(chance)
            begin(episode, answers[0])
            keep = partial(self._snapshots.take, episode, env, answers)
            pause_at = order.keep + order.steps if order.steps else None
            try:
                await play(episode, answers, env, act, settings, pause_at, keep)
            except OutOfBudgetError:
                await play(episode, answers, env, act, settings, len(episode.steps), keep)
                raise
        if ended := unscored(episode, env.instance):
            if self._reveal != "nothing":  # the search cannot wait for the whole group
                await score(ended, list(self.ended.values()), self._rollouts.policy, settings)
            self.ended[episode.id] = ended[0]

    def _guarded(self) -> Guarded:
        return Guarded(self._rollouts.make_env, self._rollouts.settings.step_timeout)


def begun(prompt: Request, start: str) -> Request:
    """Make a reply begin with `start`. Among choices, that leaves those that do, if any does."""
    if not prompt.choices:
        return prompt if prompt.format.constrains else prompt._replace(start=start)
    fitting = [choice for choice in prompt.choices if choice.startswith(start)]
    return prompt._replace(choices=fitting or prompt.choices)
