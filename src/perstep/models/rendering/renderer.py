"""One model's chat format, for play, training targets, judges and `serve`."""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from jinja2 import TemplateError
from transformers.utils.chat_parsing import ResponseParser

from perstep.core.episode import Message, Tool, text_of, valid_text
from perstep.core.errors import InputError, log
from perstep.core.files import read_json, read_text
from perstep.core.loading import load
from perstep.core.sequences import shared_length
from perstep.core.settings import FormatSettings
from perstep.core.steps import VERBATIM, reasoning_apart, reasoning_of
from perstep.engine.grammar import Vocabulary
from perstep.models import tools as plain
from perstep.models.rendering import probing, shaping
from perstep.models.rendering.codec import Codec
from perstep.models.rendering.grammar import Spelling, spellings
from perstep.models.rendering.parsing import Parsed
from perstep.models.rendering.probing import ANSWER, QUESTION
from perstep.models.rendering.syntaxes import HERMES, PLAIN, THINK

if TYPE_CHECKING:
    from perstep.engine.core import Engine
    from perstep.engine.tree import Ids
    from perstep.engine.vision import Vision

_NO_TEMPLATE = (
    "{{ bos_token or '' }}"
    "{% for m in messages %}{{ m.role | capitalize }}:\n{{ m.content }}"
    "{{ eos_token if m.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)
_IN_REPLIES = (THINK.open, THINK.close, "<tool_call>", "</tool_call>")  # logs have them as text


class Renderer:
    """Turns messages into a prompt, a reply into a message, and a message into a reply.

    Nothing that it is given goes missing: what the template would drop is written into the
    messages' text. No text that it is given becomes a control token. To change the format, subclass
    it and override `apply`, `parse`, or both.
    """

    room = sys.maxsize  # the model's longest sequence

    def __init__(
        self,
        tokenizer: Any,
        settings: FormatSettings | None = None,
        vision: "Vision | None" = None,
        ends: Sequence[int | None] = (),
    ) -> None:
        """`ends` has the ids at which the model's generation defaults stop."""
        self.tokenizer, self.settings = tokenizer, settings or FormatSettings()
        _give_templates(tokenizer, self.settings)
        if not tokenizer.chat_template:
            log.warning("The model has no chat template, so turns are written as 'User: ...'.")
        self._source = str(tokenizer.chat_template or "")
        self._codec = Codec(tokenizer, self._source, vision)
        self._ends = {end for end in (tokenizer.eos_token_id, *ends) if end is not None}
        for name in self.settings.chat_template_kwargs:
            if name not in self._source:
                log.warning(f"chat_template_kwargs has {name}, which the template never reads.")

    def apply(
        self, messages: Sequence[Message], tools: Sequence[Tool], add_generation_prompt: bool
    ) -> str:
        """Return a conversation as the chat template writes it."""
        text: str = self.tokenizer.apply_chat_template(
            list(map(self._codec.with_parts, messages)),
            tools=list(tools) or None,
            chat_template=None if self._source else _NO_TEMPLATE,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **self.settings.template_kwargs,
        )
        return self._codec.without_placeholders(text)

    def parse(self, text: str, prompt: str, tools: Sequence[Tool], id_prefix: str = "") -> Parsed:
        """Read what the model wrote after `prompt`, less the token that ended it."""
        return self.abilities.parser.parse(text, prompt, tools, id_prefix)

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> str:
        """Return the prompt for the assistant's next turn."""
        if messages and messages[-1].get(VERBATIM):
            return "\n\n".join(map(text_of, messages))
        prompt = self._text(messages, tools, add_generation_prompt=True)
        if self.settings.thinking is False and self.abilities.parser.leaves_thought_open(prompt):
            return prompt + self._thought_closed("")  # the template has no switch
        return prompt

    def written(
        self, reply: Message, messages: Sequence[Message] = (QUESTION,), tools: Sequence[Tool] = ()
    ) -> str:
        """Return what the model would write for `reply` after these messages, up to its end token.

        That is what the template adds to the prompt. Some templates write a past turn otherwise
        than they open a new one; then the turn is fitted to the prompt.
        """
        prompt, parser = self.render(messages, tools), self.abilities.parser
        is_open, reply = parser.leaves_thought_open(prompt), reasoning_apart(reply)
        bare = {key: value for key, value in reply.items() if key not in shaping.REASONING_KEYS}
        for history in (messages, [QUESTION]):
            opening = prompt if history is messages else self.render(history, tools)
            for turn in (reply, bare) if not is_open and reasoning_of(reply) else (reply,):
                whole = self._text([*history, turn], tools, add_generation_prompt=False)
                if whole.startswith(opening) and parser.leaves_thought_open(opening) == is_open:
                    return self._up_to_end(whole[len(opening) :])
        lead = self._text([QUESTION, ANSWER], tools, False).partition(ANSWER["content"])[0]
        whole = self._text([QUESTION, bare], tools, add_generation_prompt=False)
        body = self._up_to_end(whole[shared_length(lead, whole) :])
        return self._thought_closed(reasoning_of(reply)) + body if is_open else body

    def can_write(self, reply: Message) -> bool:
        """Say whether one turn can hold a reply. Some formats have room for one call alone."""
        shape = self.abilities.calls
        return len(reply.get("tool_calls") or ()) < 2 or not shape or shape.parallel

    def answer_lead(
        self, messages: Sequence[Message] = (QUESTION,), tools: Sequence[Tool] = ()
    ) -> str:
        """Return what stands between the prompt and an answer that is given without thinking."""
        if not self.thinks:
            return ""
        if lead := self.written(ANSWER, messages, tools).partition(ANSWER["content"])[0]:
            return lead
        thought, prompt = self.abilities.parser.thought, self.render(messages, tools)
        if self.abilities.reasoning or prompt.rstrip().endswith(thought.close):
            return ""
        return f"{thought.open}{thought.gap}{self._thought_closed('')}"

    def closing(self, following: Sequence[Message], reply: Message = ANSWER) -> str:
        """Return what closes the assistant's turn, says these messages, and opens its next."""
        if not (self.abilities.calls and (calls := reply.get("tool_calls"))):
            return self.render([QUESTION, ANSWER, *following]).partition(ANSWER["content"])[2]
        turn = probing.call() | {"tool_calls": calls}
        last = self.written(turn | {"tool_calls": calls[-1:]})
        last = last[max(0, last.rfind(self.abilities.parser.calls.opener)) :]
        return self.render([QUESTION, turn, *following]).partition(last)[2]

    def encode(self, text: str, *, start: bool = False) -> "Ids":
        """Return the ids of rendered text that follows other text, or with `start` is first."""
        return self._codec.encode(text, self.room, start=start)

    def encode_words(self, text: str) -> "Ids":
        """Return the ids of a text that was not rendered. None of them is a control token."""
        return self.encode(self._codec.inert(valid_text(text)))

    def decode(self, ids: "Ids") -> str:
        """Return the exact text of ids that follow other ids."""
        return self._codec.decode(ids)

    def end_of(self, reply: Message) -> int:
        """Return the token with which the model ends this reply."""
        end = self.abilities.parser.calls.end if reply.get("tool_calls") else None
        return self._codec.added.get(end or "", self.end_of_turn)

    @cached_property
    def abilities(self) -> probing.Abilities:
        template = getattr(self.tokenizer, "response_template", None)
        return probing.probe(self.apply, " ".join([self._source, *self._codec.added]), template)

    @cached_property
    def spellings(self) -> list[Spelling]:
        """The ways in which a grammar lets calls be written."""
        return spellings(self)

    @cached_property
    def words_lead(self) -> str:
        """The markup with which words begin after any thought. Most formats have none."""
        return self.answer_lead().rpartition(self.abilities.parser.thought.close)[2].strip()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.stop_ids)

    @cached_property
    def thinks(self) -> bool:
        """Whether a reply may begin with a thought."""
        parser, prompt = self.abilities.parser, self.render([QUESTION])
        if parser.leaves_thought_open(prompt):
            return True
        if prompt.rstrip().endswith(parser.thought.close):
            return False
        can_think = parser.thought.open in self._source
        if can_think and self.settings.thinking is False and "enable_thinking" in self._source:
            return False
        if can_think and self.settings.thinking is False:
            log.warning("This chat template cannot turn thinking off; see chat_template_kwargs.")
        return can_think

    @cached_property
    def handover(self) -> str:
        """The text between the assistant's last word and the user's first."""
        return self.closing([QUESTION]).partition(QUESTION["content"])[0]

    @cached_property
    def end_of_turn(self) -> int:
        """The token with which the model ends a reply in words."""
        first = self.encode(self._ending.lstrip() or self.handover.lstrip())[:1]
        is_added = first and first[0] in self._codec.added.values()
        return first[0] if is_added else int(self.tokenizer.eos_token_id)

    @cached_property
    def stop_ids(self) -> set[int]:
        """The tokens that end a reply."""
        return {*self._ends, self.end_of_turn, self.end_of(probing.call())}

    @cached_property
    def _ending(self) -> str:
        """What the template writes after the last word of a conversation."""
        return self._text([QUESTION, ANSWER], (), False).partition(ANSWER["content"])[2]

    def _thought_closed(self, reasoning: str) -> str:
        thought = self.abilities.parser.thought
        return f"{self._codec.inert(reasoning)}{thought.gap}{thought.close}{2 * thought.gap}"

    def _up_to_end(self, turn: str) -> str:
        ends = (text for text, token in self._codec.added.items() if token in self.stop_ids)
        return min(
            [turn.removesuffix(self._ending), *(turn.partition(end)[0] for end in ends)], key=len
        )

    def _text(
        self, messages: Sequence[Message], tools: Sequence[Tool], add_generation_prompt: bool
    ) -> str:
        can, tools = self.abilities, self._codec.inert(tools)
        shown = list(self._shaped(messages))
        if tools and not can.schemas:
            shown, tools = plain.with_offer(shown, tools, self._example), ()
        if shown[0]["role"] == "system" and not can.system:
            shown = shaping.without_system_role(shown)
        try:
            return self.apply(shown, tools, add_generation_prompt)
        except (TemplateError, TypeError, AttributeError) as error:
            raise InputError(f"the chat template refused the conversation: {error}") from error

    def _shaped(self, messages: Sequence[Message]) -> Iterator[Message]:
        can = self.abilities
        shown: Any = list(map(self._inert, messages))
        if can.calls and not can.calls.parallel:
            shown = list(shaping.one_call_a_turn(shown))
        for message in shown if can.results else plain.results_as_text(shown):
            if can.calls:
                yield shaping.with_calls(message, can.calls)
            else:
                yield plain.calls_as_text(message, "\n" if can.parser.calls is HERMES else "")

    def _inert(self, message: Message) -> Message:
        """Return a message with text for content, and its reasoning where the template shows it."""
        message = plain.with_object_arguments(
            message | {"content": self._codec.content_of(message)}
        )
        if message["role"] != "assistant":
            return dict(self._codec.inert(message))
        message = reasoning_apart(message)
        reasoning, content = self._codec.inert(reasoning_of(message)), message["content"]
        rest = {key: value for key, value in message.items() if key not in shaping.REASONING_KEYS}
        content = self._codec.inert(content, but=_IN_REPLIES)
        turn: Message = self._codec.inert(rest) | {"content": content}
        if not reasoning:
            return turn
        if self.abilities.reasoning:
            return shaping.with_reasoning(turn, reasoning)
        opened, closed, gap = self.abilities.parser.thought
        return turn | {"content": f"{opened}{gap}{reasoning}{gap}{closed}{gap}{content}"}

    @cached_property
    def _example(self) -> str:
        """How to call a tool, for a template that does not say."""
        if self.abilities.parser.calls is PLAIN:
            log.warning("The chat template has no tools, so calls are written as <tool_call> text.")
            return plain.EXAMPLE
        text = self.written(probing.call("tool_name", argument="value"))
        return text.rpartition(self.abilities.parser.thought.close)[2].strip()


_opened: "WeakKeyDictionary[Engine, Renderer]" = WeakKeyDictionary()


def renderer_of(engine: "Engine") -> Renderer:
    """Return the renderer of a local model, which all who use that model share."""
    if engine not in _opened:
        tokenizer, vision = engine.tokenizer, engine.network.vision
        _opened[engine] = renderer_for(tokenizer, engine.settings, vision, ends_of(engine))
        _opened[engine].room = engine.room()
    return _opened[engine]


def ends_of(engine: "Engine") -> list[int | None]:
    ends = engine.network.model.generation_config.eos_token_id
    return ends if isinstance(ends, list) else [ends]


def renderer_for(
    tokenizer: Any, settings: FormatSettings, vision: "Vision | None", ends: Sequence[int | None]
) -> Renderer:
    """Return the renderer that the settings name, or ours."""
    kind = load(settings.renderer, "renderer") if settings.renderer else Renderer
    if not (isinstance(kind, type) and issubclass(kind, Renderer)):
        raise InputError(
            f"the renderer {settings.renderer} must subclass perstep.rendering.Renderer"
        )
    return kind(tokenizer, settings, vision, ends)


def _give_templates(tokenizer: Any, settings: FormatSettings) -> None:
    """The user's templates go on the tokenizer, and so are saved with a trained model."""
    if settings.chat_template:
        tokenizer.chat_template = read_text(Path(settings.chat_template))
    if settings.response_template:
        tokenizer.response_template = read_json(Path(settings.response_template))
        try:
            ResponseParser(tokenizer.response_template, prefix="")
        except ValueError as error:
            raise InputError(f"{settings.response_template}: {error}") from error
