"""A policy that works in ids: it writes the context by the template, and records each draw."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from functools import lru_cache
from itertools import count, pairwise
from typing import Any, NamedTuple, Self, TypeAlias

from perstep.engine import budget
from perstep.engine.sampling import Sample
from perstep.engine.tree import Ids
from perstep.engine.vision import Vision
from perstep.episode import Message, Step, Tokens, Tool
from perstep.errors import InputError
from perstep.parts import Act, ContextOverflowError, Turn
from perstep.policies import tools as tool_text
from perstep.policies.template import Template
from perstep.policies.transcript import Transcript
from perstep.policies.writing import Prompt, before_stop
from perstep.settings import PolicySettings

GIVEN = "given_tokens"  # in a step's meta: how many ids of its reply end its context

Write: TypeAlias = Callable[[Sample], Awaitable[None]]


class Vocabulary(NamedTuple):
    """What a policy must know of a model: its tokenizer, its longest sequence, and its ends."""

    tokenizer: Any
    room: int
    ends: Sequence[int | None]
    vision: Vision | None = None


class TokenPolicy(ABC):
    """Samples from the plain softmax. Of the model's generation defaults, only stops are used."""

    prefills = True

    def __init__(self, vocabulary: Vocabulary, settings: PolicySettings) -> None:
        self._settings = settings
        self._template = Template(vocabulary.tokenizer, vocabulary.vision)
        self._spell = lru_cache(maxsize=1024)(self._spell_choices)
        self.max_context = min(vocabulary.room, settings.max_context or vocabulary.room)
        ends = self._template.end_of_turn, vocabulary.tokenizer.eos_token_id, *vocabulary.ends
        self.stop_ids = {end for end in ends if end is not None}
        self._model: Hashable = None  # by which a budget knows the prefixes that were paid for

    @property
    @abstractmethod
    def version(self) -> int:
        """That of the weights that write."""

    @abstractmethod
    def _seat(self) -> AbstractContextManager[Write]:
        """Announce a caller, and yield what writes its samples."""

    def but(self, **changes: Any) -> Self:
        """Return this policy with other sampling settings. The two sample in the same batches."""
        twin = copy(self)
        twin._settings = self._settings.model_copy(update=changes)
        return twin

    def conversation(self, seed: int) -> AbstractContextManager[Act]:
        return self.resume(seed, ())

    @contextmanager
    def resume(self, seed: int, past: Sequence[Turn]) -> Iterator[Act]:
        transcript, turns = self._transcript(past), count(len(past))
        with self._seat() as write:
            yield lambda *prompt: self._act(transcript, write, (seed, next(turns)), *prompt)

    async def reply(
        self,
        past: Sequence[Turn],
        messages: list[Message],
        tools: list[Tool],
        seed: tuple[int, int],
        start: str = "",
        watch: Callable[[str], None] | None = None,
    ) -> Step:
        """Take one turn outside a conversation. It begins with `start`, which counts as context.

        `watch` is called on the model's thread with the text so far, after each token.
        """
        transcript, given = self._transcript(past), self._template.encode(start)
        with self._seat() as write:
            return await self._act(transcript, write, seed, messages, tools, None, given, watch)

    async def write(self, prompt: Prompt) -> Step:
        """Go on from the very ids of the pieces that have begun, within one `max_tokens`."""
        given, written = self._begun(prompt.begun)
        given += self._template.encode(prompt.start)
        policy = self.but(max_tokens=max(1, self._settings.max_tokens - written))
        asked = prompt.messages, list(prompt.tools), prompt.choices
        transcript, seed = self._transcript(prompt.past), (prompt.seed, len(prompt.past))
        with self._seat() as write:
            return await policy._act(transcript, write, seed, *asked, given, prompt.pause)

    def _begun(self, pieces: Sequence[Step]) -> tuple[Ids, int]:
        """Return the ids of a reply so far, and how many of them were sampled."""
        given, written = Ids(), 0
        for piece in pieces:
            if tokens := piece.tokens:
                before = tokens.context[len(tokens.context) - piece.meta.get(GIVEN, 0) :]
                given, written = (*before, *tokens.action), written + len(tokens.action)
            else:
                given += self._template.encode(piece.text)
        return given, written

    def _transcript(self, past: Sequence[Turn]) -> Transcript:
        """Return the transcript that these turns left, from the ids that they recorded."""
        transcript = Transcript(self._template)
        for messages, tools, step in past:
            if step.tokens and isinstance(step.action, dict):
                context = step.tokens.keyed()[0]
                cut = len(context) - step.meta.get(GIVEN, 0)
                transcript.recall(messages, tools, context[:cut])
                body = self._body(tuple(step.tokens.action))
                transcript.add_reply(step.action, context[cut:] + body)
        return transcript

    def _body(self, action: Ids) -> Ids:
        return action[:-1] if action[-1] in self.stop_ids else action

    async def _act(
        self,
        transcript: Transcript,
        write: Write,
        seed: tuple[int, int],
        messages: list[Message],
        tools: list[Tool],
        choices: Sequence[str] | None,
        given: Ids = (),
        watch: Callable[[str], bool | None] | None = None,
    ) -> Step:
        context = transcript.context(messages, tools) + given
        spelled = self._spell(tuple(choices)) if choices else {}
        room = self.max_context - len(context)
        if room < max(map(len, spelled), default=1):
            raise ContextOverflowError(f"{len(context)} tokens, of at most {self.max_context}")
        sample = Sample(
            context,
            seed,
            max_tokens=min(self._settings.max_tokens, room),
            temperature=self._settings.temperature,
            ends=lambda action: call.is_late or self._ends(given + action, watch),
            choices=list(spelled) or None,
        )
        async with budget.writing(self._model, context, sample.max_tokens) as call:
            await write(sample)
            call.wrote = sample.action
        body = given + self._body(sample.action)
        text = spelled[sample.action] if spelled else self._before_stop(self._template.decode(body))
        message = {"role": "assistant", "content": text}
        if tools:
            message = tool_text.parse(text, f"call_{seed[1]}_")
        transcript.add_reply(message, body)
        step = Step(tokens=self._tokens(sample), meta={GIVEN: len(given)} if given else {})
        step.action = message  # validating would copy it, and the transcript knows it by identity
        return step

    def _tokens(self, sample: Sample) -> Tokens:
        return Tokens.of(
            sample.context,
            sample.action,
            logprobs=sample.logprobs,
            allowed=[list(ids) for ids in sample.allowed] or None,
            temperature=sample.temperature,
            version=self.version,
            cut=sample.cut,
        )

    def _ends(self, action: Ids, watch: Callable[[str], bool | None] | None) -> bool:
        if action[-1] in self.stop_ids:
            return True
        text = self._template.decode(action) if self._settings.stop or watch else ""
        is_stopped = any(stop in text for stop in self._settings.stop)
        return bool(watch and watch(self._before_stop(text))) or is_stopped

    def _before_stop(self, text: str) -> str:
        return before_stop(text, self._settings.stop)

    def _spell_choices(self, choices: tuple[str, ...]) -> dict[Ids, str]:
        """Return the choices by their ids. One that is the start of another ends the turn."""
        spelled: dict[Ids, str] = {}
        for choice in choices:
            if (twin := spelled.setdefault(self._template.encode(choice), choice)) != choice:
                raise InputError(f"the choices {twin!r} and {choice!r} have the same tokens")
        ordered = sorted(spelled)
        open_ended = {(), *(a for a, b in pairwise(ordered) if b[: len(a)] == a)}
        end = (self._template.end_of_turn,)
        return {ids + end if ids in open_ended else ids: text for ids, text in spelled.items()}
