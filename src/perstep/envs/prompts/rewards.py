"""Several rewards, each with a name and a weight, and the verdict that they add up to."""

import asyncio
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from perstep.core.episode import WEIGHT
from perstep.core.errors import InputError, log, unknown
from perstep.core.loading import describe
from perstep.core.protocols import Group, Part
from perstep.envs.prompts.completions import Completion
from perstep.envs.prompts.loading import reward_name
from perstep.envs.prompts.signatures import Score, required, signature_of


class Reward(NamedTuple):
    name: str
    function: Part
    weight: float

    def preflight(self, rows: Sequence[dict[str, Any]], has_environments: bool) -> None:
        try:
            if "environments" in required(self.function) and not has_environments:
                raise InputError("it takes environments, so give env.environment_factory")
            signature_of(self.function).preflight(self.function, rows)
        except InputError as error:
            raise InputError(f"the reward {self.name}: {error}") from error

    async def scores(self, completions: Sequence[Completion], group: Group) -> list[Score]:
        """Score the group's new episodes, with which `completions` ends."""
        signature, new = signature_of(self.function), len(group.ended)
        try:
            batch = completions if signature.batch else completions[-new:]
            return (await signature.call(self.function, batch, group))[-new:]
        except Exception as error:
            cause = error if isinstance(error, InputError) else describe(error)
            raise InputError(f"the reward {self.name}: {cause}") from error


def named(functions: Sequence[Part], weights: Sequence[float]) -> list[Reward]:
    """Name each function. A second of one name is `NAME_2`."""
    seen, rewards = Counter[str](), []
    for function, weight in zip(functions, weights, strict=True):
        seen[name := reward_name(function).strip("<>")] += 1
        rewards.append(Reward(f"{name}_{seen[name]}" if seen[name] > 1 else name, function, weight))
    return rewards


async def verdicts(
    rewards: Sequence[Reward], completions: Sequence[Completion], group: Group, success: str | None
) -> list[dict[str, Any]]:
    """Return the `info` of each new episode of a group."""
    by_reward = await asyncio.gather(*(reward.scores(completions, group) for reward in rewards))
    by_episode = zip(*by_reward, strict=True)
    return [_verdict(list(zip(rewards, own, strict=True)), success) for own in by_episode]


def _verdict(scored: list[tuple[Reward, Score]], success: str | None) -> dict[str, Any]:
    """The return is the weighted sum of the rewards that apply. If none does, it is unknown."""
    applying = [(reward, score) for reward, score in scored if score.value is not None]
    if not applying:
        log.warning("Every reward returned None for some episodes, so they are not scored.")
    metrics = {k: v for _, score in scored for k, v in score.metrics.items() if math.isfinite(v)}
    parts = {name: _entry(name, float(value), None, 0) for name, value in metrics.items()}
    parts = {r.name: _entry(r.name, s.value, s.text, r.weight) for r, s in scored} | {
        name: entry for name, entry in parts.items() if all(name != r.name for r, _ in scored)
    }
    whole = [(s.value or 0) * reward.weight for reward, s in applying if not s.steps]
    info: dict[str, Any] = {
        "outcome": math.fsum(whole) if applying else None,
        "remarks": [{"feedback": list(parts.values())}, *_step_remarks(applying)],
    }
    if extra := {k: v for _, score in scored for k, v in score.extra.items() if v is not None}:
        info["extra"] = extra
    if success:
        if success not in parts:
            raise InputError(f"env.success: {unknown('reward', success, parts)}")
        info["success"] = None if (value := parts[success]["score"]) is None else value >= 1
    return info


def _entry(name: str, score: float | None, text: str | None, weight: float) -> dict[str, Any]:
    return {"source": name, "score": score, "text": text, "meta": {WEIGHT: weight}}


def _step_remarks(scored: list[tuple[Reward, Score]]) -> list[dict[str, Any]]:
    remarks: dict[int, dict[str, Any]] = {}
    for reward, score in scored:
        for step, mark in enumerate(score.steps):
            if mark:
                remark = remarks.setdefault(step, {"step": step, "reward": 0.0, "feedback": []})
                remark["reward"] += mark.score * reward.weight
                remark["feedback"].append(
                    {"source": reward.name, "score": mark.score, "text": mark.text}
                )
    return list(remarks.values())
