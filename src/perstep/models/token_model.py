"""A model that works in ids: it writes the context by the template, and records each draw."""

import asyncio
import sys
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from itertools import count, pairwise
from typing import TypeAlias

from perstep.core.episode import Message, Step, Tokens, Tool
from perstep.core.errors import InputError, warn_once
from perstep.core.protocols import ContextOverflowError
from perstep.core.settings import THINKING_TOKENS, PolicySettings
from perstep.core.steps import GRAMMAR, STOP, UNREADABLE_CALL
from perstep.engine import budget
from perstep.engine.grammar import Matcher
from perstep.engine.sampling import Sample
from perstep.engine.tree import Ids
from perstep.models.base import Act, Model, Request, Turn, before_stop
from perstep.models.limits import requested_tokens
from perstep.models.logprobs import Logprobs
from perstep.models.rendering.grammar import grammar
from perstep.models.rendering.parsing import Parsed
from perstep.models.rendering.renderer import Renderer
from perstep.models.rendering.transcript import Transcript
from perstep.models.reply_format import (
    FREE,
    LOGPROBS,
    Entry,
    FormatError,
    ReplyFormat,
    brief,
    requested_format,
)

GIVEN = "given_tokens"  # in a step's meta: how many ids of its reply end its context

Write: TypeAlias = Callable[[Sample], Awaitable[None]]
Watch: TypeAlias = Callable[[Message], bool | None]
"""Takes as much of a reply as is certain. It may end the reply there, by returning True."""


class TokenModel(Model):
    """Samples as its settings say. Of the model's generation defaults, only stops are used."""

    prefills = True
    max_context: int

    def __init__(self, renderer: Renderer, room: int, settings: PolicySettings) -> None:
        """`room` is the model's longest sequence."""
        self.renderer, self._settings = renderer, settings
        if renderer.room == sys.maxsize:  # no engine has told it, as where a server samples
            renderer.room = room
        self._spell = lru_cache(maxsize=1024)(self._spell_choices)
        self.max_context = min(room, settings.max_context or room)
        self.stop_ids = renderer.stop_ids
        self._model: Hashable = None  # by which a budget knows the prefixes that were paid for

    @property
    @abstractmethod
    def version(self) -> int:
        """That of the weights that write."""

    @abstractmethod
    def _seat(self) -> AbstractContextManager[Write]:
        """Announce a caller, and yield what writes its samples."""

    @property
    def max_tokens(self) -> int:
        usual = requested_tokens() or self._settings.reply_tokens(self.renderer.thinks)
        return self._settings.max_tokens or budget.reply_share(usual)

    def count_prompt(self, messages: list[Message], tools: Sequence[Tool], start: str = "") -> int:
        prompt = self.renderer.render(messages, tools)
        return len(self.renderer.encode(prompt + start, start=True))

    @property
    def thinking_room(self) -> int:
        return THINKING_TOKENS if self.renderer.thinks else 0

    @contextmanager
    def conversation(self, seed: int, past: Sequence[Turn] = ()) -> Iterator[Act]:
        """The episode keeps its transcript, so that no turn encodes the earlier ones again."""
        transcript, turns = self._transcript(past), count(len(past))
        with self._seat() as write:
            yield lambda messages, tools, choices: self._act(
                transcript,
                write,
                Request(
                    messages, tools, choices, seed, draw=next(turns), format=requested_format()
                ),
            )

    async def generate(self, request: Request) -> Step:
        """Go on from the very ids of the pieces that have begun, within one `max_tokens`."""
        given, written = self._begun(request.begun)
        given += self.renderer.encode(request.start)
        if given and not written and not request.tools:  # words that were put in its mouth
            given = self.renderer.encode(self.renderer.answer_lead(request.messages)) + given
        model = self.with_sampling(max_tokens=max(1, self.max_tokens - written))
        transcript = self._transcript(request.past)
        with self._seat() as write:
            step = await model._act(transcript, write, request, given)
        if self._settings.stop and not request.choices:
            whole = self.renderer.decode(self._begun([step])[0])
            kept = self._before_stop(whole, transcript.prompt)
            if found := [stop for stop in self._settings.stop if whole.startswith(kept + stop)]:
                step.meta[STOP] = found[0]
        return step

    def _begun(self, pieces: Sequence[Step]) -> tuple[Ids, int]:
        """Return the ids of a reply so far, and how many of them were sampled."""
        given, written = Ids(), 0
        for piece in pieces:
            if tokens := piece.tokens:
                before = tokens.context[len(tokens.context) - piece.meta.get(GIVEN, 0) :]
                given, written = (*before, *tokens.action), written + len(tokens.action)
            else:
                given += self.renderer.encode(piece.text)
        return given, written

    def _transcript(self, past: Sequence[Turn]) -> Transcript:
        """Return the transcript that these turns left, from the ids that they recorded."""
        transcript = Transcript(self.renderer)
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
        self, transcript: Transcript, write: Write, request: Request, given: Ids = ()
    ) -> Step:
        messages, tools, choices = request.messages, list(request.tools), request.choices
        context, wanted = transcript.context(messages, tools), FREE if choices else request.format
        prompt, spelled = transcript.prompt, self._spell(tuple(choices)) if choices else {}
        if (choices or wanted.start) and not given:
            given = self.renderer.encode(self.renderer.answer_lead(messages, tools))
            given += self.renderer.encode_words(wanted.start)
        elif not (wanted.may_think or given):
            lead = self.renderer.answer_lead(messages, tools)
            of_words = self.renderer.words_lead if tools else ""  # it would rule out a call
            given = self.renderer.encode(lead.removesuffix(of_words))
        context += given
        room = self.max_context - len(context)
        if room < max(map(len, spelled), default=1):
            most = 2 * self.renderer.room  # past that, a text is not encoded whole
            size = f"over {most}" if len(context) > most else len(context)
            raise ContextOverflowError(f"{size} tokens, of at most {self.max_context}")
        matcher = await self._matcher(wanted, prompt, tools, given) if wanted.constrains else None
        logprobs, most_tokens = Logprobs(self.renderer, prompt), min(self.max_tokens, room)

        def asked(reply: Message) -> dict[str, list[Entry]]:
            return {} if wanted.top_logprobs is None else {LOGPROBS: logprobs.of(reply["content"])}

        def watch(so_far: Message) -> bool | None:
            if request.pause:
                return request.pause(so_far["content"])
            return request.watch(so_far | asked(so_far)) if request.watch else None

        watching = watch if request.pause or request.watch else None
        longest = max(map(len, spelled), default=most_tokens)
        async with budget.writing(self._model, context, longest) as call:
            sample = Sample(
                context,
                request.seeds,
                max_tokens=most_tokens,
                temperature=self._settings.temperature,
                top_p=self._settings.top_p,
                ends=lambda ids: call.is_late or self._ends(given + ids, prompt, tools, watching),
                choices=list(spelled) or None,
                grammar=matcher,
                top=wanted.top_logprobs,
                odds=logprobs.odds,
            )
            await write(sample)
            call.wrote = sample.action
        _require_sound(matcher)
        body, id_prefix = given + self._body(sample.action), f"call_{request.seeds[1]}_"
        if not spelled:
            text = self._before_stop(self.renderer.decode(body), prompt)
            parsed = self.renderer.parse(text, prompt, tools, id_prefix)
        elif tools:
            parsed = self.renderer.parse(spelled[sample.action], "", tools, id_prefix)
        else:
            parsed = Parsed({"role": "assistant", "content": spelled[sample.action]})
        transcript.add_reply(parsed.message, body)
        notes = {GIVEN: len(given), UNREADABLE_CALL: parsed.has_unreadable_call}
        notes |= {GRAMMAR: bool(matcher)}
        step = Step(tokens=self._tokens(sample), meta={k: v for k, v in notes.items() if v})
        step.meta |= asked(parsed.message)
        step.action = parsed.message  # validating would copy it, and it is known by identity
        return step

    async def _matcher(
        self, wanted: ReplyFormat, prompt: str, tools: list[Tool], given: Ids
    ) -> Matcher | None:
        """A large grammar takes a while to compile, which must not hold up the batch."""
        try:
            lark = grammar(self.renderer, wanted, prompt, tools)
        except InputError as error:
            if wanted.tool_choice == "required":
                raise
            warn_once(f"Replies are not held to their format: {error}")
            return None
        matcher = await asyncio.to_thread(self.renderer.vocabulary.matcher, lark)
        if given:
            matcher.advance(given)
        _require_sound(matcher)
        return matcher

    def _tokens(self, sample: Sample) -> Tokens:
        return Tokens.of(
            sample.context,
            sample.action,
            logprobs=sample.logprobs,
            allowed=[list(ids) for ids in sample.allowed] if any(sample.allowed) else None,
            temperature=sample.temperature,
            version=self.version,
            cut=sample.cut,
        )

    def _ends(self, reply: Ids, prompt: str, tools: list[Tool], watch: Watch | None) -> bool:
        if reply[-1] in self.stop_ids:
            return True
        if not self._settings.stop and not watch:
            return False
        text = self.renderer.decode(reply)
        kept = self._before_stop(text, prompt)
        is_paused = watch and watch(self.renderer.abilities.parser.so_far(kept, prompt, tools))
        return bool(is_paused) or kept != text

    def _before_stop(self, text: str, prompt: str) -> str:
        """A stop string ends an answer, and not the thought before it."""
        start = self.renderer.abilities.parser.answer_start(text, prompt)
        if start is None:
            return text
        if start:
            start = len(text) - len(text[start:].lstrip())
        return text[:start] + before_stop(text[start:], self._settings.stop)

    def _spell_choices(self, choices: tuple[str, ...]) -> dict[Ids, str]:
        """Return the choices by their ids. One that is the start of another ends the turn."""
        spelled: dict[Ids, str] = {}
        for choice in choices:
            if (twin := spelled.setdefault(self.renderer.encode_words(choice), choice)) != choice:
                raise InputError(f"the choices {twin!r} and {choice!r} have the same tokens")
        ordered = sorted(spelled)
        open_ended = {(), *(a for a, b in pairwise(ordered) if b[: len(a)] == a)}
        end = (self.renderer.end_of_turn,)
        return {ids + end if ids in open_ended else ids: text for ids, text in spelled.items()}


def _require_sound(matcher: Matcher | None) -> None:
    if matcher and matcher.error:
        raise FormatError(f"the reply's format cannot be enforced: {brief(matcher.error)}")
