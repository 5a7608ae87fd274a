"""A tokenizer's chat template, made safe: nothing that it is given goes missing."""

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any
from uuid import uuid4

from jinja2 import TemplateError

from perstep import media
from perstep.engine.tree import Ids
from perstep.engine.vision import Vision
from perstep.episode import Message, Tool, text_of
from perstep.errors import InputError, log
from perstep.policies import tools as tool_text

_PLAIN = (
    "{{ bos_token or '' }}"
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
_MARK = f"<{uuid4().hex}>"  # around an image's URL in a prompt; no user's text can have it
_QUESTION = {"role": "user", "content": "probe_question"}
_ANSWER = {"role": "assistant", "content": "probe_answer"}


class Template:
    """Turns messages into text, and pieces of that text into ids and back."""

    def __init__(self, tokenizer: Any, vision: Vision | None = None) -> None:
        self._tokenizer, self._vision = tokenizer, vision
        self._source = None if tokenizer.chat_template else _PLAIN
        if self._source:
            log.warning("The model has no chat template, so turns are written as 'User: ...'.")
        if tokenizer.eos_token_id is None:
            raise InputError("the model's tokenizer has no end-of-sequence token")
        self._lead: tuple[str, int] = tokenizer.eos_token, tokenizer.eos_token_id

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """Return the prompt for the assistant's next turn."""
        messages = [tool_text.with_object_arguments(self._as_text(m)) for m in messages]
        uses_tools = tools or any(m["role"] == "tool" or m.get("tool_calls") for m in messages)
        if uses_tools and not self._shows_tools:
            messages, tools = tool_text.as_plain_text(messages, tools), ()
        if messages[0]["role"] == "system" and not self._shows_system:
            messages = _without_system_role(messages)
        try:
            return self._apply(messages, tools)
        except TemplateError as error:
            raise InputError(f"the chat template refused the conversation: {error}") from error

    def encode(self, text: str, *, start: bool = False) -> Ids:
        """Return the ids of text that follows other text, or with `start` of a whole prompt.

        Some tokenizers put a space before whatever comes first, so a special token goes first.
        """
        if self._vision and _MARK in text:
            first, *rest = text.split(_MARK)
            ids = self.encode(first, start=start)
            for url, after in zip(rest[::2], rest[1::2], strict=True):
                ids += self._vision.patches(url) + self.encode(after)
            return ids
        lead, lead_id = self._lead
        if not start:
            led = self._tokenizer.encode(lead + text, add_special_tokens=False)
            if led[0] == lead_id:
                return tuple(led[1:])
        return tuple(self._tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Ids) -> str:
        """Return the exact text of ids that follow other ids."""
        if min(ids, default=0) < 0:
            runs = groupby(ids, lambda token: getattr(token, "url", None))
            return "".join(_marked(url) if url else self.decode(tuple(run)) for url, run in runs)
        lead, lead_id = self._lead
        text: str = self._tokenizer.decode([lead_id, *ids], clean_up_tokenization_spaces=False)
        return text.removeprefix(lead)

    def closing(self, following: Sequence[Message]) -> str:
        """Return what closes the assistant's turn, says these messages, and opens its next."""
        return self.render([_QUESTION, _ANSWER, *following]).partition(_ANSWER["content"])[2]

    @cached_property
    def handover(self) -> str:
        """The text between the assistant's last word and the user's first."""
        return self.closing([_QUESTION]).partition(_QUESTION["content"])[0]

    @cached_property
    def end_of_turn(self) -> int:
        """The token with which the template closes an assistant's turn."""
        closing = self.encode(self.handover.lstrip())[:1]
        is_special = closing and closing[0] in self._tokenizer.added_tokens_decoder
        return closing[0] if is_special else self._lead[1]

    @cached_property
    def _shows_system(self) -> bool:
        return "probe_rule" in self._try([{"role": "system", "content": "probe_rule"}, _QUESTION])

    @cached_property
    def _shows_tools(self) -> bool:
        """Whether the template shows schemas and results, and calls in a form that we can read."""
        schema = {"name": "probe", "description": "probe_schema", "parameters": {"properties": {}}}
        tools = [{"type": "function", "function": schema}]
        reply = '<tool_call>{"name": "probe", "arguments": {"a": 1}}</tool_call>'
        call = tool_text.parse(reply, "probecal")
        result = {"role": "tool", "tool_call_id": "probecal0", "content": "probe_result"}
        text = self._try([_QUESTION, tool_text.with_object_arguments(call), result], tools)
        turn = text.removeprefix(self._try([_QUESTION], tools))
        written = tool_text.parse(turn.partition(self.decode((self.end_of_turn,)))[0], "probecal")
        readable = written.get("tool_calls") == call["tool_calls"]
        shown = readable and "probe_schema" in text and "probe_result" in text
        if not shown:
            log.warning(
                "The chat template drops tools or writes calls in a form of its own, "
                "so they are written into the messages as <tool_call> text."
            )
        return shown

    def _try(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        try:
            return self._apply(messages, tools)
        except (TemplateError, TypeError, ValueError):
            return ""

    def _apply(self, messages: Sequence[Message], tools: Sequence[Tool]) -> str:
        text: str = self._tokenizer.apply_chat_template(
            list(map(_with_parts, messages)),
            tools=list(tools) or None,
            chat_template=self._source,
            add_generation_prompt=True,
            tokenize=False,
        )
        return text.replace(self._vision.token + _MARK, _MARK) if self._vision else text

    def _as_text(self, message: Message) -> Message:
        """Write each image into the text, between marks."""
        content = message.get("content")
        if not isinstance(content, list):
            return message | {"content": text_of({"content": content})}
        runs = groupby(content, lambda part: isinstance(part, dict) and "text" not in part)
        texts = (
            "".join(map(self._image, run)) if is_other else text_of({"content": list(run)})
            for is_other, run in runs
        )
        return message | {"content": "".join(texts)}

    def _image(self, part: Message) -> str:
        if not (url := media.url_of(part)):
            raise InputError("a message has a part that is not text, which this model cannot read")
        if not self._vision:
            raise InputError(
                "a message has an image, which this model cannot read here: use a server's "
                "model, or a local one such as HuggingFaceTB/SmolVLM-256M-Instruct"
            )
        self._vision.patches(url)  # one that cannot be read is refused now
        return _marked(url)


def _marked(url: str) -> str:
    return f"{_MARK}{url}{_MARK}"


def _with_parts(message: Message) -> Message:
    """Have the template place its own token before each marked image."""
    if _MARK not in (text := message["content"]):
        return message
    parts: list[Message] = []
    for piece in filter(None, re.split(f"({_MARK}.*?{_MARK})", text)):
        parts += [{"type": "image"}] * piece.startswith(_MARK) + [{"type": "text", "text": piece}]
    return message | {"content": parts}


def _without_system_role(messages: Sequence[Message]) -> list[Message]:
    """Put the system prompt at the head of the first user message."""
    system, *rest = messages
    opening = [rest.pop(0)] if rest and rest[0]["role"] == "user" else []
    return [{"role": "user", "content": "\n\n".join(map(text_of, [system, *opening]))}, *rest]
