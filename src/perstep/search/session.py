"""One search from its root to its result, whichever its level."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Any, NamedTuple, Protocol, TypeVar

from perstep.core.episode import Episode, Message, Parent, Step, valid_text
from perstep.core.errors import InputError
from perstep.core.prompts import replacing_prompts
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.core.steps import with_advice
from perstep.engine.budget import Budget, OutOfBudgetError
from perstep.evaluate.success import SEARCH
from perstep.models.base import Model, Request
from perstep.models.usage import StopError
from perstep.rollout.environment import EnvError
from perstep.rollout.play import RefusedError, as_advised
from perstep.search.core import SearchSettings, Strategy
from perstep.search.lockstep import Lockstep, Tick
from perstep.search.moves import or_worst
from perstep.search.reveal import WRITTEN_BY
from perstep.search.scoring import JudgePanel, number, step_score

T = TypeVar("T")

_LOST = (OutOfBudgetError, ContextOverflowError, EnvError, ModelError)  # they cost one branch


@dataclass(frozen=True)
class SearchPlan:
    """All that the searches of a run share. `models` gives a model by name, or the policy."""

    strategy: Strategy
    settings: SearchSettings
    panel: JudgePanel
    models: Callable[[str | None], Awaitable[Model]]
    prompts: Mapping[str, str] | None = None  # in place of built-in ones


class Order(NamedTuple):
    """What is wanted of one branch. `write` takes a prompt, and whether it is of the first turn."""

    keep: int
    steps: int | None
    start: str
    seed: int
    write: Callable[[Request, bool], Awaitable[Step]]
    prefills: bool = True
    action: Message | None = None


class Level(Protocol):
    """Where steps are taken: in forks of an environment, or in the text of one reply."""

    root: Episode
    executes: bool

    async def grow(self, node: Episode, name: str, order: Order) -> tuple[Episode, Any]:
        """Return a branch as far as it got, and the error that stopped it if there was one."""

    def record(self, node: Episode) -> Episode:
        """Return a node as the log is to have it."""


class Result(NamedTuple):
    """`chosen` is one of `nodes`, or else there is the `error` that left the search with none."""

    nodes: list[Episode]
    chosen: Episode | None
    error: Exception | None
    report: dict[str, Any]


class Session:
    """The `Search` that a strategy is given."""

    def __init__(self, plan: SearchPlan, level: Level, seed: int) -> None:
        self.root, self.executes, self.settings = level.root, level.executes, plan.settings
        self.nodes: list[Episode] = []
        self.judges, self.random = plan.panel.sources, Random(seed)
        self._plan, self._level, self._seeds = plan, level, Random(f"{seed}/branches")
        self._budget, self._judge_tokens = Budget(*plan.settings.limits), 0
        self._clock, self._numbers = Lockstep(), count(1)
        self._judged: dict[str | None, int] = {}  # by a node's id: how many steps were judged
        self._scores: dict[int, tuple[Episode, float | None]] = {}
        self._unscored: list[Episode] = []
        self._is_over = False

    async def run(self) -> Result:
        """Run the strategy. If it is cut short, and has not refused, take the best that ended."""
        chosen, error = None, None
        try:
            try:
                with replacing_prompts(self._plan.prompts):
                    chosen = self._own(await self._plan.strategy(self))
            except (*_LOST, RefusedError) as caught:
                error = caught
            self._is_over = True
            await self._clock.drain()
        except StopError:
            raise
        except InputError as caught:  # no other search would fare better
            raise StopError(str(caught)) from caught
        finally:
            budget, has_run_out = self._budget, self._budget.refusals > 0
            budget.close()
        if error and not isinstance(error, RefusedError):
            ended = [node for node in self.nodes if node.status in ("done", "truncated")]
            chosen = max(ended, key=lambda node: or_worst(self._known_score(node)), default=None)
        elif chosen and chosen.status == "open":
            chosen, error = None, RefusedError("the search chose an unfinished branch")
        spent = {"tokens": budget.tokens, "judge_tokens": self._judge_tokens, "calls": budget.calls}
        report = spent | {"seconds": round(budget.seconds, 3), "ran_out": has_run_out}
        records = {id(node): self._record(node) for node in self.nodes}
        found = records[id(chosen)] if chosen else None
        return Result(list(records.values()), found, None if found else error, report)

    async def propose(
        self,
        node: Episode,
        n: int = 1,
        *,
        keep: int | None = None,
        steps: int | None = 1,
        advice: str | None = None,
        start: str = "",
        temperature: float | None = None,
        model: str | None = None,
    ) -> list[Episode]:
        if n < 1 or (steps is not None and steps < 1):
            raise InputError("a search must propose one branch or more, of one step or more")
        kept, seeds = self._kept(node, keep), [self._seeds.getrandbits(63) for _ in range(n)]
        names = [self._name() for _ in seeds]
        changes = {} if temperature is None else {"temperature": temperature}

        async def branch(name: str, seed: int, tick: Tick) -> tuple[Episode, Any]:
            own, first = await self._plan.models(None), await self._plan.models(model)

            async def write(prompt: Request, is_first: bool) -> Step:
                await tick()
                if not is_first:
                    return await self._paid(own.with_sampling(**changes).generate(prompt))
                shown = prompt._replace(messages=with_advice(prompt.messages, advice))
                if model:
                    begun = [Step(action=piece.action) for piece in prompt.begun]
                    shown = shown._replace(past=(), begun=begun)
                step = await self._paid(first.with_sampling(**changes).generate(shown))
                return as_advised(_by(model, step) if model else step, prompt.messages, advice)

            order = Order(kept, steps, start, seed, write, first.prefills)
            return await self._level.grow(node, name, order)

        return await self._grown(node, kept, branch, names, seeds)

    async def put(
        self, node: Episode, action: str | Message, *, keep: int | None = None
    ) -> Episode:
        kept, seed = self._kept(node, keep), self._seeds.getrandbits(63)
        said = {"role": "assistant", "content": action} if isinstance(action, str) else action

        async def write(prompt: Request, is_first: bool) -> Step:
            if self._budget.seconds >= (self.settings.budget_seconds or math.inf):
                raise self._budget.refusal()
            return _by("search", Step(action=said))

        async def branch(name: str, seed: int, tick: Tick) -> tuple[Episode, Any]:
            return await self._level.grow(node, name, Order(kept, 1, "", seed, write, action=said))

        return (await self._grown(node, kept, branch, [self._name()], [seed]))[0]

    async def score(self, nodes: Sequence[Episode]) -> list[float | None]:
        if any(id(node) not in self._scores for node in nodes):
            self._require_running()
            self._unscored += nodes
            with self._clock.job(alone=True) as tick:
                await tick()
                waiting, self._unscored = [*self._unscored, *nodes], []
                if any(id(node) not in self._scores for node in nodes):
                    await self._judge({id(n): n for n in waiting if id(n) not in self._scores})
        return [self._scores[id(node)][1] for node in nodes]

    def step_scores(self, node: Episode) -> list[float | None]:
        return [step_score(step, self.judges[-1]) if self.judges else None for step in node.steps]

    def critique(self, node: Episode, place: int = -1) -> str:
        def words(on: Episode | Step) -> str:
            return "\n".join(f.text for f in on.feedback if f.text and f.source in self.judges)

        return (words(node.steps[place]) if node.steps else "") or words(node)

    async def ask(
        self, messages: list[Message], *, choices: Sequence[str] | None = None, tokens: int = 256
    ) -> str:
        self._require_running()
        with self._clock.job() as tick:
            model = self.settings.judge_model
            helper = await self._plan.models(str(model) if model else None)
            await tick()
            try:
                limit = tokens + helper.thinking_room
                helper = helper.with_sampling(temperature=0.0, max_tokens=limit, stop=())
                return (await self._paid(helper.generate(Request(messages, choices=choices)))).text
            finally:
                await tick()

    async def _grown(
        self,
        node: Episode,
        kept: int,
        branch: Callable[[str, int, Tick], Awaitable[tuple[Episode, Any]]],
        names: Sequence[str],
        seeds: Sequence[int],
    ) -> list[Episode]:
        async def one(name: str, seed: int) -> Episode | Exception:
            with self._clock.job() as tick:
                child, error = await branch(name, seed, tick)
                await tick()
            if error is None or len(child.steps) > kept:
                is_first = node is self.root
                child.parent = None if is_first else Parent(episode=str(node.id), shared=kept)
                self._judged[name] = min(kept, self._judged.get(node.id, 0))
                self.nodes.append(child)
            return error or child

        self._require_running()
        results = await asyncio.gather(*map(one, names, seeds), return_exceptions=True)
        errors = [result for result in results if isinstance(result, BaseException)]
        if fatal := [error for error in errors if not isinstance(error, _LOST)]:
            raise fatal[0]
        if len(errors) == len(results):
            raise errors[0]
        return [result for result in results if isinstance(result, Episode)]

    async def _judge(self, nodes: dict[int, Episode]) -> None:
        """Show steps that were judged before as copies, which most judges pass over."""
        past, budget = len(self.root.steps), self._budget
        shown = []
        for node in nodes.values():
            known = min(max(self._judged.get(node.id, 0), past), max(len(node.steps) - 1, 0))
            parent = Parent(episode=str(self.root.id), shared=known) if known else None
            shown.append(node.model_copy(update={"parent": parent}))
        before, refusals = budget.tokens, budget.refusals
        try:
            judged = await self._plan.panel.judged(shown, budget)
        except Exception as error:
            if budget.refusals == refusals:
                raise
            cause = error if isinstance(error, OutOfBudgetError) else error.__cause__
            raise OutOfBudgetError(str(cause or error)) from error
        finally:
            self._judge_tokens += budget.tokens - before
        for node, copy in zip(nodes.values(), judged, strict=True):
            node.feedback, self._judged[node.id] = copy.feedback, len(node.steps)
            for place, (step, again) in enumerate(zip(node.steps, copy.steps, strict=True)):
                spoke = {entry.source for entry in again.feedback}
                stands = [f for f in step.feedback if f.source not in spoke and place < copy.shared]
                step.feedback = stands + again.feedback
            first = max(min(past, len(node.steps) - 1), 0)
            score = number(node, first, self.judges[-1], self.settings.aggregate)
            self._scores[id(node)] = node, score

    async def _paid(self, work: Awaitable[T]) -> T:
        """A call is left to end, since a batch that others share must not lose it midway."""
        with self._budget.charged():
            return await asyncio.shield(work)

    def _kept(self, node: Episode, keep: int | None) -> int:
        self._own(node, self.root)
        kept = len(node.steps) if keep is None else keep
        if not len(self.root.steps) <= kept <= len(node.steps) - (node.status != "open"):
            raise InputError(
                f"a search cannot go on after {kept} steps of a node that has {len(node.steps)}, "
                f"{len(self.root.steps)} of them past changing, and is {node.status}"
            )
        return kept

    def _own(self, node: Episode, *others: Episode) -> Episode:
        if not any(node is own for own in (*others, self.root, *self.nodes)):
            raise InputError(f"a strategy must use the nodes that it was given, not {node!r:.60}")
        return node

    def _require_running(self) -> None:
        if self._is_over:
            raise OutOfBudgetError("the search is over")

    def _name(self) -> str:
        return f"{self.root.id}/{next(self._numbers)}"

    def _known_score(self, node: Episode) -> float | None:
        return self._scores.get(id(node), (node, None))[1]

    def _record(self, node: Episode) -> Episode:
        record, score = self._level.record(node), self._known_score(node)
        mark = {"chosen": False} | ({} if score is None else {"score": score})
        return record.model_copy(
            update={"parent": node.parent, "meta": record.meta | {SEARCH: mark}}
        )


def reason(error: Exception) -> str:
    """Say why a search has no result."""
    is_spent = isinstance(error, OutOfBudgetError)
    return valid_text(f"nothing was finished when {error}" if is_spent else str(error))


def _by(helper: str, step: Step) -> Step:
    """Ids that the policy did not write are of no use to it, as its past or to learn from."""
    if step.tokens:
        step.meta["usage"] = {
            "input_tokens": len(step.tokens.context),
            "output_tokens": len(step.tokens.action),
        }
        step.meta |= {"finish_reason": "length"} if step.tokens.cut else {}
    step.meta.pop("given_tokens", None)
    step.tokens, step.train, step.meta[WRITTEN_BY] = None, False, helper
    return step
