"""One episode, from `reset` or from its copied steps to its end."""

import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from perstep.core import media
from perstep.core.episode import Episode, Message, Step, Tool, content_of, text_of
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.core.settings import History, RolloutSettings
from perstep.core.steps import (
    UNREADABLE_CALL,
    action_message,
    is_cut,
    messages_of,
    reasoning_of,
    with_advice,
)
from perstep.models.base import Act, Turn
from perstep.models.limits import requesting_tokens
from perstep.models.reply_format import LOGPROBS, requesting_format
from perstep.rollout.echoes import as_sampled
from perstep.rollout.environment import Answer, EnvError, Guarded, Sampled
from perstep.rollout.guidance import NOTE, described, instructed, noted, recalled
from perstep.rollout.remarks import Remark

OVERFLOW = "context overflow"
CUT = "the last reply was cut at max_tokens"
OMITTED = "[An earlier reply is not shown.]"
ADVICE = "advice"  # in a step's meta: what it alone was told


class RefusedError(Exception):
    """The policy takes no action, for this reason. The episode ends there, truncated."""


def unadvised(turn: Turn) -> list[Message]:
    """Return what a step was shown, less any advice that was for it alone."""
    if not turn.step.context or not isinstance(advice := turn.step.meta.get(ADVICE), str):
        return turn.messages
    *before, last = turn.messages
    if isinstance(parts := last["content"], list):
        return [*before, last | {"content": parts[:-1]}]
    said = text_of(last).removesuffix(advice).removesuffix("\n\n")
    return [*before, last | {"content": said}] if said else before


def as_advised(step: Step, messages: Sequence[Message], advice: str | None) -> Step:
    """Record in a step that it was written after these messages and this advice."""
    if advice:
        step.context, step.meta = with_advice(messages, advice), step.meta | {ADVICE: advice}
    return step


def begin(episode: Episode, answer: Answer) -> None:
    """Write what `reset` returned into the record, with the guidance that is noted there."""
    episode.messages = instructed(opening(answer), noted(episode))
    episode.tools = described(answer.info.tools or [], noted(episode, "tools"))
    episode.feedback = list(answer.info.feedback)
    episode.meta = (answer.info.model_extra or {}) | episode.meta


def opening(answer: Answer) -> list[Message]:
    """Return the first messages of an episode whose `reset` gave this answer."""
    system = [{"role": "system", "content": answer.info.system}] if answer.info.system else []
    return [*system, *answer.observation]


async def play(
    episode: Episode,
    answers: list[Answer],
    env: Guarded,
    act: Act,
    settings: RolloutSettings,
    pause_at: int | None,
    keep: Callable[[], Awaitable[None]],
) -> None:
    """Add steps to `episode`, and to the environment's `answers`, until it ends or is paused.

    `keep` is awaited in each new state from which play could go on.
    """
    limit, is_refused = None, False
    while not (answers[-1].terminated or (limit := _limit(answers, settings))):
        await keep()
        if len(episode.steps) == pause_at:
            _pay(episode, [answer.reward for answer in answers[1:]])
            episode.status, episode.reference = "open", _latest(answers, "reference")
            _apply_remarks(episode, answers)
            return
        try:
            await _take_step(episode, answers, env, act, settings)
        except ContextOverflowError as error:
            limit = f"{OVERFLOW}: {error}"
            break
        except RefusedError as error:
            limit, is_refused = str(error) or "refused", True
            break
        except (EnvError, ModelError) as error:
            _salvage(episode, answers, error.remarks if isinstance(error, EnvError) else ())
            raise
    rewards = [answer.reward for answer in answers[1:]]
    last_word = await env.wrap_up() if limit and not answers[-1].truncated else []
    _score(episode, rewards, answers + last_word)
    for answer in last_word:
        last = episode.steps[-1] if episode.steps else episode
        last.feedback = last.feedback + answer.info.feedback
    _apply_remarks(episode, answers + last_word)
    _decide_success(episode, answers + last_word)
    if not limit and episode.steps and is_cut(episode.steps[-1]):
        limit = CUT
    if limit:
        episode.status, episode.reason = "truncated", limit
    if is_refused:  # it counts, even if the environment gave no verdict
        episode.success = bool(episode.success)


def past(episode: Episode, history: History = "full") -> list[Turn]:
    """Return the steps so far, each with what the policy was shown for it."""
    return [
        Turn(
            _shown(episode.messages, episode.steps[:index], history, step.context),
            episode.tools if step.tools is None else step.tools,
            step,
        )
        for index, step in enumerate(episode.steps)
    ]


def action_of(step: Step) -> Sampled:
    """Return a step's action as the environment receives it."""
    message = action_message(step)
    action = Sampled(content_of(message), message.get("tool_calls") or ())
    action.images, action.reasoning = list(media.images_in(message)), reasoning_of(message)
    action.has_unreadable_call = step.meta.get(UNREADABLE_CALL) is True
    action.is_cut, action.logprobs = is_cut(step), step.meta.get(LOGPROBS)
    if step.tokens:
        action.usage = len(step.tokens.context), len(step.tokens.action)
    elif isinstance(usage := step.meta.get("usage"), dict):
        action.usage = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
    return action


def action_at(episode: Episode, number: int) -> Sampled:
    """Return the action of a step, counted from 1, with the transcript that leads to it."""
    *before, step = episode.steps[:number]
    action = action_of(step)
    action.transcript = [*episode.messages, *messages_of(before), action_message(step)]
    return action


def append(episode: Episode, step: Step, messages: list[Message], tools: list[Tool]) -> None:
    """Add a step, with what it was shown where the record does not already say that."""
    if step.context is None and messages != [*episode.messages, *messages_of(episode.steps)]:
        step.context = messages
    step.tools = None if tools == episode.tools else tools
    episode.steps.append(step)


def _limit(answers: Sequence[Answer], settings: RolloutSettings) -> str | None:
    if answers[-1].truncated:
        return "the environment's limit"
    return f"max_steps: {settings.max_steps}" if len(answers) > settings.max_steps else None


async def _take_step(
    episode: Episode, answers: list[Answer], env: Guarded, act: Act, settings: RolloutSettings
) -> None:
    tools = described(_latest(answers, "tools") or [], noted(episode, "tools"))
    choices, history = _latest(answers, "choices"), settings.history
    if choices == []:
        raise EnvError("info['choices'] is empty; give None for free text")
    if (context := answers[-1].info.context) == []:
        raise EnvError("info['context'] is empty; give None for the history so far")
    context = context and instructed(context, noted(episode))
    messages = _shown(episode.messages, episode.steps, history, context)
    messages = instructed(messages, lessons := recalled(settings.guidance, messages))
    info = answers[-1].info
    with requesting_tokens(info.reply_limit), requesting_format(info.reply_format):
        step = await act(messages, tools, choices)
    if lessons:
        step.meta = step.meta | {NOTE: {"system": lessons}}
    step.state, step.agent = answers[-1].info.state_key, _latest(answers, "agent")
    append(episode, step, messages, tools)
    if isinstance(history, int) and len(episode.steps) > history + 1:  # `past` assumes a window
        step.context = step.context or messages

    answers.append(answer := await env.step(action_at(episode, len(episode.steps))))
    step.observation, step.feedback = answer.observation, step.feedback + answer.info.feedback
    step.meta = step.meta | (answer.info.model_extra or {})


def _score(episode: Episode, rewards: list[float | None], answers: Sequence[Answer]) -> None:
    """Set rewards and outcome. Without an outcome in `info`, the last reward is the outcome."""
    outcome = _latest(answers, "outcome")
    if rewards and not _gives_outcome(answers):
        outcome, rewards[-1] = rewards[-1], 0.0
    _pay(episode, rewards)
    episode.outcome = None if outcome is None or math.isnan(outcome) else outcome
    episode.reference = _latest(answers, "reference")
    episode.success = _latest(answers, "success")


def _decide_success(episode: Episode, answers: Sequence[Answer]) -> None:
    """Where neither `info` nor a remark has said whether it succeeded, go by what it earned."""
    if episode.success is None and episode.outcome is not None:
        episode.rewards_only = bool(episode.reward_parts) or not _gives_outcome(answers)
        episode.success = episode.implied_success


def _gives_outcome(answers: Sequence[Answer]) -> bool:
    return any("outcome" in answer.info.model_fields_set for answer in answers)


def _pay(episode: Episode, rewards: Sequence[float | None]) -> None:
    if any(math.isnan(reward or 0) for reward in rewards):
        raise EnvError("step returned a reward of NaN")
    for step, reward in zip(episode.steps, rewards, strict=True):
        step.reward = reward or 0.0


def _apply_remarks(
    episode: Episode, answers: Sequence[Answer], late: Sequence[Remark] = ()
) -> None:
    for remark in (*(remark for answer in answers for remark in answer.info.remarks), *late):
        if remark.step is not None and not 0 <= remark.step < len(episode.steps):
            raise EnvError(f"a remark is about step {remark.step}, of only {len(episode.steps)}")
        remark.apply(episode)


def _salvage(episode: Episode, answers: Sequence[Answer], late: Sequence[Remark]) -> None:
    """Keep the rewards and feedback that a failed episode had got. It has no outcome."""
    for step, answer in zip(episode.steps, answers[1:], strict=False):
        if answer.reward and not math.isnan(answer.reward):
            step.reward = answer.reward
    _apply_remarks(episode, answers, late)
    episode.outcome = episode.success = None


def _latest(answers: Sequence[Answer], key: str) -> Any:
    """Return the value last given for a key of `info`: it holds until another replaces it."""
    infos = (answer.info for answer in reversed(answers))
    return next((getattr(info, key) for info in infos if key in info.model_fields_set), None)


def _shown(
    first: list[Message],
    steps: Sequence[Step],
    history: History,
    context: list[Message] | None,
) -> list[Message]:
    """Return the given context, or the system prompt, the last turns and what came before them."""
    if context is not None:
        return as_sampled(context, steps)
    if history == "user":
        return [*first, *map(_omitted, messages_of(steps))]
    if history == "full" or len(steps) <= history:
        return [*first, *messages_of(steps)]
    _, *window = messages_of(steps[-history - 1 :])
    if not window:
        raise EnvError("step returned no observation, and with history=0 nothing else is shown")
    return [*(message for message in first if message["role"] == "system"), *window]


def _omitted(message: Message) -> Message:
    """Put a note in place of a reply in words. Calls stay, since their results refer to them."""
    is_reply = message["role"] == "assistant" and not message.get("tool_calls")
    return {"role": "assistant", "content": OMITTED} if is_reply else message
