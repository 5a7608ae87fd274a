"""An episode as TRL and verl show it to a reward function."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from perstep.core.episode import Episode, Message, Step, content_of, text_of
from perstep.core.steps import (
    REASONING,
    action_message,
    calls,
    messages_of,
    reasoning_of,
)


@dataclass(frozen=True)
class Completion:
    """What the policy made of a row.

    Attributes:
        prompt: The row's, with what the environment's `reset` added to it.
        results: For each step that made calls, what the tools returned, as TRL's messages.
        environment: The instance that `environment_factory` made, if there is one.
    """

    episode: Episode
    row: dict[str, Any]
    prompt: str | list[Message]
    results: Sequence[list[Message]]
    environment: Any
    tokenizer: Any

    @cached_property
    def ids(self) -> list[int] | None:
        """All the ids after the prompt, with the tools' results. A server gives none."""
        each = [self._ids_of(step) for step in self.episode.steps]
        first, last = self.episode.steps[0].tokens, self.episode.steps[-1].tokens
        if not (first and last and all(each)):
            return None
        start = len(first.context) + len(first.action) - len(each[0])
        whole = last.context + last.action
        goes_on = whole[start : start + len(each[0])] == each[0]  # a template may rewrite the past
        return whole[start:] if goes_on else [token for ids in each for token in ids]

    @cached_property
    def text(self) -> str:
        """Everything after the prompt as the model wrote it, with its thinking."""
        if self.ids:
            return str(self.tokenizer.decode(self.ids, skip_special_tokens=True))
        return "\n".join(map(_with_thought, self.transcript[len(self.episode.messages) :]))

    @property
    def transcript(self) -> list[Message]:
        return [*self.episode.messages, *messages_of(self.episode.steps)]

    @property
    def for_trl(self) -> str | list[Message]:
        """TRL parses a reply only if there are tools, or if the tokenizer says how to."""
        if isinstance(self.prompt, str):
            return self.text
        if not (self.episode.tools or getattr(self.tokenizer, "response_template", None)):
            return [{"role": "assistant", "content": self.text}]
        results = iter(self.results)
        turns = ([_parsed(step), *next(results, [])] for step in self.episode.steps)
        return [message for turn in turns for message in turn]

    def _ids_of(self, step: Step) -> list[int]:
        """Return none for a step that another model wrote, or that a search has edited."""
        if not (self.tokenizer and (tokens := step.tokens)):
            return []
        given = step.meta.get("given_tokens", 0)
        ids = tokens.context[len(tokens.context) - given :] + tokens.action
        words = content_of(action_message(step)).strip()
        return ids if calls(step) or words in self.tokenizer.decode(ids) else []


def _parsed(step: Step) -> Message:
    action = action_message(step)
    message: Message = {"role": "assistant", "content": content_of(action)}
    if thought := reasoning_of(action):
        message[REASONING] = thought
    if made := calls(step):
        functions = ({"name": call.name, "arguments": call.arguments} for call in made)
        message["tool_calls"] = [{"type": "function", "function": one} for one in functions]
    return message


def _with_thought(message: Message) -> str:
    thought = reasoning_of(message)
    return f"<think>\n{thought}\n</think>\n\n{text_of(message)}" if thought else text_of(message)
