"""One episode, from `reset` to its end."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from perstep.episode import Episode, Message, text_of, valid_text
from perstep.errors import InputError
from perstep.parts import Act, Action, ContextOverflowError
from perstep.rollout.environment import Answer, EnvError, Guarded, Info
from perstep.rollout.tasks import Task
from perstep.settings import RolloutSettings

OVERFLOW = "context overflow"


async def play(
    episode: Episode, task: Task, env: Guarded, act: Act, settings: RolloutSettings
) -> None:
    """Fill in `episode`. A broken environment fails it, and the steps so far are kept."""
    try:
        answers = [await env.reset(task)]
        _open(episode, answers[0])
        limit = await _take_steps(episode, answers, env, act, settings)
        _score(episode, answers)
        if limit:
            episode.status, episode.reason = "truncated", limit
    except (EnvError, InputError) as error:
        episode.status, episode.reason = "failed", valid_text(str(error))


def _open(episode: Episode, answer: Answer) -> None:
    system = [{"role": "system", "content": answer.info.system}] if answer.info.system else []
    episode.messages = [*system, *answer.observation]
    episode.tools = answer.info.tools or []
    episode.feedback = answer.info.feedback
    episode.meta = answer.info.model_extra or {}


async def _take_steps(
    episode: Episode, answers: list[Answer], env: Guarded, act: Act, settings: RolloutSettings
) -> str | None:
    """Play until the end, and return the limit that brought it about, if one did."""
    turns: list[list[Message]] = []
    while len(episode.steps) < settings.max_steps:
        infos = [answer.info for answer in answers]
        tools, choices = _latest(infos, "tools") or [], _latest(infos, "choices")
        if choices == []:
            raise EnvError("info['choices'] is empty; give None for free text")
        messages = _visible(episode.messages, turns, settings.history)
        try:
            step = await act(messages, tools, choices)
        except ContextOverflowError as error:
            return f"{OVERFLOW}: {error}"
        step.state = infos[-1].state_key
        step.context = None if _sees_all(turns, settings.history) else messages
        step.tools = None if tools == episode.tools else tools
        episode.steps.append(step)

        assert isinstance(step.action, dict)
        text = text_of({"content": step.action.get("content")})
        answers.append(answer := await env.step(Action(text, step.action.get("tool_calls", ()))))
        step.observation, step.feedback = answer.observation, answer.info.feedback
        step.meta = answer.info.model_extra or {}
        turns.append([step.action, *answer.observation])
        if answer.terminated or answer.truncated:
            return None if answer.terminated else "the environment's limit"
    return f"max_steps: {settings.max_steps}"


def _score(episode: Episode, answers: Sequence[Answer]) -> None:
    """Set rewards and outcome. Without an outcome in `info`, the last reward is the outcome."""
    infos = [answer.info for answer in answers]
    rewards = [answer.reward for answer in answers[1:]]
    outcome = _latest(infos, "outcome")
    if rewards and not any("outcome" in info.model_fields_set for info in infos):
        outcome, rewards[-1] = rewards[-1], 0.0
    if any(math.isnan(reward or 0) for reward in rewards):
        raise EnvError("step returned a reward of NaN")
    for step, reward in zip(episode.steps, rewards, strict=True):
        step.reward = reward or 0.0
    episode.outcome = None if outcome is None or math.isnan(outcome) else outcome
    episode.reference = _latest(infos, "reference")
    episode.success = _latest(infos, "success")
    if episode.success is None and episode.outcome is not None:
        episode.success = episode.outcome >= 1


def _latest(infos: Sequence[Info], key: str) -> Any:
    """Return the value last given for a key of `info`: it holds until another replaces it."""
    return next((getattr(i, key) for i in reversed(infos) if key in i.model_fields_set), None)


def _sees_all(turns: Sequence[list[Message]], history: int | Literal["full"]) -> bool:
    return history == "full" or len(turns) <= history


def _visible(
    opening: list[Message], turns: Sequence[list[Message]], history: int | Literal["full"]
) -> list[Message]:
    """Return the system prompt, the last `history` turns, and the observation before them."""
    if history == "full" or _sees_all(turns, history):
        return [*opening, *(message for turn in turns for message in turn)]
    system = [message for message in opening if message["role"] == "system"]
    _, *window = (message for turn in turns[-history - 1 :] for message in turn)
    if not window:
        raise EnvError("step returned no observation, and with history=0 nothing else is shown")
    return [*system, *window]
