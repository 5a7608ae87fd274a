"""StepCoder: a curriculum that starts part of the way through a solution."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

from perstep import Branch, Episode, InputError, Step
from perstep.core import Count, Message, Share, Tool, canonical, groups
from perstep.models import Act, Turn, parse
from perstep.rollout import Plan, Task


def head_start(plan: Plan, *, levels: Count = 4, promote_at: Share = 0.5) -> list[Episode]:
    """Begin each task with most of its row's `solution` played, and give less as it is learned.

    Dou et al. 2024, StepCoder. At level k, from `levels` - 1 down to 0, the first k / levels of
    the actions are given. A task goes down a level when its rate of success reaches `promote_at`.
    """
    if plan.stages:
        raise InputError(
            "head_start plays the episodes itself, so it must be the last rollout stage"
        )
    level: dict[str, int] = plan.memory.setdefault("head_start", {})
    samples, points = plan.rollouts.settings.samples, []
    with plan.rollouts.snapshots():
        for number, task in enumerate(plan.tasks):
            actions = _solution(task)
            given = actions[: len(actions) * level.setdefault(task.name, levels - 1) // levels]
            start = _demonstration(plan, task, actions[: len(given) + 1], number)
            points += [Branch(start, min(len(given), len(start.steps) - 1))] * samples
            plan.count("steps_given", points[-1].shared * samples)
        episodes = [_as_context(e) for e in plan.rollouts.branch(points, "on", keep=False)]
    for group in groups(episodes):
        if fmean(bool(episode.success) for episode in group) >= promote_at:
            name = str(group[0].task)
            level[name] = max(0, level[name] - 1)
    plan.played.extend(episodes)
    return episodes


def _solution(task: Task) -> list[str]:
    actions = task.data.get("solution") if isinstance(task.data, dict) else None
    if not isinstance(actions, list) or not actions:
        raise InputError(
            f"task {task.name} has no solution. head_start needs env.data whose rows each "
            'have "solution": a list of actions, as the model would write them'
        )
    return list(map(canonical, actions))


def _demonstration(plan: Plan, task: Task, actions: list[str], number: int) -> Episode:
    limit = min(len(actions), plan.rollouts.settings.max_steps)
    settings = plan.rollouts.settings.model_copy(update={"max_steps": limit})
    scripted = replace(plan.rollouts, policy=_Scripted(actions), settings=settings, spent={})
    [episode] = scripted.collect([task], 1, f"{plan.label}/{number}")
    if episode.status == "failed":
        raise InputError(f"the solution of task {task.name} could not be played: {episode.reason}")
    return episode


def _as_context(branch: Episode) -> Episode:
    """Make a branch an episode of its own, whose given steps are not learned from."""
    for step in branch.steps[: branch.shared]:
        step.train = False
    return branch.model_copy(update={"parent": None})


@dataclass(frozen=True)
class _Scripted:
    actions: Sequence[str]

    @contextmanager
    def conversation(self, seed: int, past: Sequence[Turn] = ()) -> Iterator[Act]:
        remaining = enumerate(self.actions)

        async def act(messages: list[Message], tools: list[Tool], choices: object) -> Step:
            turn, text = next(remaining)
            plain = {"role": "assistant", "content": text}
            return Step(action=parse(text, f"call_{turn}_") if tools else plain)

        yield act
