"""Each step together with the prompt that it answered."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from perstep.core.episode import Episode, Message, Step, Tool, canonical, content_of
from perstep.core.steps import action_key, action_message, seen_messages, with_reasoning


class Decision(NamedTuple):
    """A step. Where a turn is cut into steps, `opening` holds the pieces before this one.

    Its prompt is the first `known` messages of a `history` that an episode's decisions share.
    """

    episode: Episode
    place: int
    history: list[Message]
    known: int
    opening: Message | None

    @property
    def prompt(self) -> list[Message]:
        return self.history[: self.known]

    def since(self, earlier: "Decision") -> list[Message] | None:
        """Return what the prompt adds to an earlier one, or None if it does not begin with that."""
        if self.history is earlier.history or self.history[: earlier.known] == earlier.prompt:
            return self.history[earlier.known : self.known]
        return None

    @property
    def step(self) -> Step:
        return self.episode.steps[self.place]

    @property
    def tools(self) -> list[Tool]:
        return self.episode.tools if self.step.tools is None else self.step.tools

    @property
    def is_copy(self) -> bool:
        return self.place < self.episode.shared

    @property
    def ends_turn(self) -> bool:
        following = self.episode.steps[self.place + 1 : self.place + 2]
        return not (following and following[0].continues) or bool(self.step.observation)

    def reply(self, instead: str | Message | None = None) -> Message:
        """Return the turn up to the end of this step, or with `instead` in the step's place."""
        step = self.step if instead is None else Step(action=with_reasoning(instead, self.step))
        piece = action_message(step)
        return piece if self.opening is None else _joined(self.opening, piece)


def decisions(episode: Episode) -> Iterator[Decision]:
    """Yield a decision for each step. Prompts hold what the agent saw: no feedback or reference."""
    history = list(episode.messages)
    opening, shown, known = None, history, 0
    for place, step in enumerate(episode.steps):
        if opening is None:
            known = len(shown := history if step.context is None else step.context)
        yield (decision := Decision(episode, place, shown, known, opening))
        opening = decision.reply()
        if decision.ends_turn:
            history += [opening] * (step.action is not None) + seen_messages(step)
            opening = None


def _joined(opening: Message, piece: Message) -> Message:
    """Put a blank line between two pieces, unless they bring their own white space."""
    first, second = (content_of(part) for part in (opening, piece))
    gap = "\n\n" if first[-1:].strip() and second[:1].strip() else ""
    calls = [*(opening.get("tool_calls") or ()), *(piece.get("tool_calls") or ())]
    joined = opening | piece | {"content": first + gap + second}
    return joined | {"tool_calls": calls} if calls else joined


def by_prompt(episode: Episode) -> Iterator[tuple[bytes, Decision]]:
    """Yield each decision under a digest of its task, agent, tools, prompt and opening."""
    task = episode.group if episode.task is None else episode.task
    before: Decision | None = None
    tools: list[Tool] | None = None
    prompt_digest = tools_digest = b""
    for decision in decisions(episode):
        if before is None or (new := decision.since(before)) is None:
            new, prompt_digest = decision.prompt, b""
        for message in new:
            prompt_digest = _digest(action_key(message), prompt_digest)
        if decision.tools is not tools:
            tools_digest = _digest(tools := decision.tools)
        before, opening = decision, decision.opening and action_key(decision.opening)
        yield _digest([task, decision.step.agent, opening], tools_digest, prompt_digest), decision


def _digest(value: Any, *digests: bytes) -> bytes:
    text = canonical(value).encode(errors="surrogatepass")
    return hashlib.blake2b(b"".join([text, *digests]), digest_size=16).digest()


def is_learnable(decision: Decision) -> bool:
    """Say whether a step has an action, is to be trained on, and is not a parent's."""
    return decision.step.train and decision.step.action is not None and not decision.is_copy


class StepPair(NamedTuple):
    """Two replies to a decision's prompt. `by` says why one is the better."""

    decision: Decision
    chosen: Message
    rejected: Message
    by: str
