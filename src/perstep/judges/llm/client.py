"""Asking a model about episodes, and keeping count of what was lost on the way."""

import asyncio
import inspect
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from functools import update_wrapper
from itertools import chain
from typing import Annotated, Any, TypeVar

from pydantic import Field

from perstep.core.episode import Episode, Message, Tool, text_of
from perstep.core.errors import InputError, log
from perstep.core.prompts import prompt_text
from perstep.core.protocols import ContextOverflowError, ModelError, Part
from perstep.core.steps import images_of, listed, strip_reasoning, with_advice
from perstep.judges.finding import Found
from perstep.judges.llm.answers import A, parse, unjudged
from perstep.judges.llm.images import UNSEEN, illustrated
from perstep.judges.llm.options import Prompt, Sees, text_or_file
from perstep.judges.llm.render import Block, has_media, opening
from perstep.judges.llm.windows import abridged, joined
from perstep.models.base import Model
from perstep.models.concurrent import WIDTH, gather_each
from perstep.models.usage import is_dry_run

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)

VOTING_TEMPERATURE = 0.7
LEAST_ROOM = 200
TRIED_FIRST = 8
_FRAME = 150  # tokens for the chat template, and for the lines that say which steps are shown


_ADVICE = (
    " The model's answers could not be read: try a stronger one, or raise judge_tokens if they "
    "are cut short."
)


@dataclass
class JudgeClient:
    """A model at a judge's service. The keyword fields are the settings of all LLM judges."""

    chat: Model
    name: str
    _: KW_ONLY
    judge_prompt: Prompt = None
    judge_sees: Sees = ()
    judge_context: Annotated[int, Field(ge=1024)] = 32768
    judge_tokens: Annotated[int, Field(ge=16)] | None = None
    judge_images: Annotated[int, Field(ge=0)] = 8

    def __post_init__(self) -> None:
        self.judge_prompt = text_or_file(self.judge_prompt)  # a recipe's values come unchecked
        self.sees = listed(self.judge_sees)
        self.context = min(self.judge_context, self.chat.max_context or self.judge_context)
        self.reply_tokens = self.judge_tokens or min(4096, self.context // 4)
        self._noted: defaultdict[str, set[Hashable]] = defaultdict(set)
        self._failures = Counter[str]()
        self.is_declined = False  # whether the judge has said why it asks this model nothing
        self._images: dict[str, str] = {}
        self._most_images = self._image_room = self._crowded = 0

    @property
    def settings(self) -> dict[str, Any]:
        """The keyword fields, for another judge that works on this one's behalf."""
        return {field.name: getattr(self, field.name) for field in fields(self) if field.kw_only}

    def look_at(self, episodes: Sequence[Episode]) -> None:
        """Show these episodes' images from now on, in at most a quarter of the context."""
        self._images = images_of(episodes)
        if each := getattr(self.chat, "image_tokens", 0):
            self._most_images = min(self.judge_images, len(self._images), self.context // 4 // each)
            self._image_room = self._most_images * each

    def question(self, usual: str, form: str = "") -> str:
        """Return the user's question or else the usual one, and then the form of the answer."""
        return f"{self.judge_prompt or usual}\n{form}".strip()

    def room(self, question: str, replies: int = 1) -> int:
        """Return how many tokens of record fit beside a question and so many replies."""
        asked = (
            self.chat.count(
                prompt_text("judge.role")
                + question
                + prompt_text("judge.reconsider") * (replies > 1)
            )
            + self._image_room
        )
        if (room := self.context - asked - replies * self.reply_tokens - _FRAME) < LEAST_ROOM:
            raise InputError(
                f"{self.name}: a context of {self.context:,} tokens leaves no room for an episode "
                "beside the question and the reply. Shorten the question or the criteria, lower "
                "judge_tokens, or raise judge_context if the model allows."
            )
        return room

    def head(self, episode: Episode, room: int, more: Sequence[Block] = ()) -> tuple[str, int]:
        """Return what every window opens with, in at most half the room, and the room left."""
        whole = [*opening(episode, self.sees), *more]
        if (shown := abridged(whole, room // 2, self.chat.count)) != whole:
            self.note("had their task shortened to fit the context", episode)
        return joined(shown), room - self.chat.count(joined(shown))

    async def each(self, ask: Callable[[T], Awaitable[Any]], items: Sequence[T]) -> list[Any]:
        """Await `ask` for all the items, many at a time."""
        return await gather_each(ask, items, f"Asking for {self.name}")

    async def over(
        self, episodes: Iterable[Episode], judge: Callable[[Episode], Awaitable[list[Found]]]
    ) -> list[Found]:
        """Return the verdicts on each episode that has steps of its own.

        A long log is not paid for in full unless its first few episodes get some verdict.
        """
        own = [episode for episode in episodes if episode.own_steps]
        tried = TRIED_FIRST if len(own) > WIDTH and not is_dry_run() else len(own)
        verdicts, rest = await self.each(judge, own[:tried]), own[tried:]
        if all(found and all("missing" in f.meta for _, f in found) for found in verdicts):
            for episode in rest:
                self.note("were not asked about, since the first ones got no verdict", episode)
            verdicts += map(unjudged, rest)
        elif rest:
            verdicts += await self.each(judge, rest)
        return list(chain.from_iterable(verdicts))

    async def reply(
        self, messages: list[Message], seed: int | None = None, tools: Sequence[Tool] = ()
    ) -> Message | None:
        """Return the likeliest reply, or with a seed a sampled one, or None if the call failed."""
        return await self._attempt(
            self.chat.reply(
                self._illustrated(messages),
                tools=tools,
                seed=seed or 0,
                temperature=0.0 if seed is None else VOTING_TEMPERATURE,
                max_tokens=self.reply_tokens,
            )
        )

    async def prose(self, prompt: str) -> str:
        """Return the reply to a prompt without its thinking, or "" if the call failed."""
        return strip_reasoning(text_of(await self.reply(judge_messages(prompt)))).strip()

    async def answers(self, prompt: str, shape: type[A]) -> list[A]:
        """Return the objects of this shape in the reply to a prompt."""
        return parse(text_of(await self.reply(judge_messages(prompt))), shape)

    async def poll(
        self,
        prompt: str,
        shape: type[A],
        subject: Callable[[A], K],
        votes: int = 1,
        meta_critique: bool = False,
        *,
        remind: bool = False,
    ) -> defaultdict[K, list[A]]:
        """Ask `votes` times, and return the ballots on each subject. A reply's last word counts.

        With `remind`, a model that answers in prose is asked once more, for the JSON alone.
        """

        async def ballots(seed: int | None) -> dict[K, A]:
            messages = judge_messages(prompt)
            said = text_of(await self.reply(messages, seed))
            found = parse(said, shape)
            is_prose = remind and strip_reasoning(said).strip() and not is_dry_run()
            if meta_critique if found else is_prose:
                messages = with_advice(
                    [*messages, {"role": "assistant", "content": said}],
                    prompt_text("judge.reconsider") if found else prompt_text("judge.remind"),
                )
                found += parse(text_of(await self.reply(messages, seed)), shape)
            return {subject(answer): answer for answer in found}

        box = defaultdict[K, list[A]](list)
        for cast in await asyncio.gather(*map(ballots, range(votes) if votes > 1 else [None])):
            for key, answer in cast.items():
                box[key].append(answer)
        return box

    async def chances(self, prompts: Sequence[str], yes: str, no: str) -> list[float | None]:
        """Return the probability of `yes` against `no` after each prompt, or None."""

        async def ask(some: Sequence[str]) -> list[float | None]:
            shown = [self._illustrated(judge_messages(prompt)) for prompt in some]
            odds = await self._attempt(self.chat.probabilities(shown, (yes, no)))
            if odds is None and len(some) > 1:  # so that one bad prompt loses only its own answer
                return [one for [one] in await asyncio.gather(*(ask([p]) for p in some))]
            return [o[0] / sum(o) if o and sum(o) > 0 else None for o in odds or [None]]

        return await ask(prompts) if prompts else []

    def note(self, what: str, episode: Episode) -> None:
        """Count an episode towards the warning that so many episodes `what`.

        A copy with fewer steps shares its `messages`, and so counts as the same episode.
        """
        self._noted[what].add((episode.id, id(episode.messages)))

    def failed(self, cause: str) -> None:
        """Count a call that failed."""
        self._failures[cause] += 1

    def report(self, episodes: Sequence[Episode], found: Sequence[Found]) -> None:
        """Warn of all that was not read in full, and of the verdicts that there are not."""
        for episode in episodes:
            if has_media(episode) or (not self._most_images and images_of([episode])):
                self.note("hold images or files, which the judge was not shown", episode)
            if "reference" in self.sees and episode.reference is None:
                self.note("have no reference to show", episode)
        for what, which in self._noted.items():
            log.warning(f"%s: %d of %d episodes {what}.", self.name, len(which), len(episodes))
        if self._crowded and self._most_images:
            told = "%s: %d prompts showed only %d of their images; see judge_images."
            log.warning(told, self.name, self._crowded, self._most_images)
        if self._failures:
            [(commonest, _)] = self._failures.most_common(1)
            log.warning("%s: %d calls failed: %s", self.name, self._failures.total(), commonest)
        if ties := sum("tie" in feedback.meta for _, feedback in found):
            log.warning("%s: %d tied votes were left without a score.", self.name, ties)
        lost = sum("missing" in feedback.meta for _, feedback in found)
        if lost and not is_dry_run() and not self.is_declined:
            advice = "" if self._failures else _ADVICE
            log.warning("%s: %d of %d verdicts are missing.%s", self.name, lost, len(found), advice)

    def _illustrated(self, messages: list[Message]) -> list[Message]:
        first, *rest = messages
        if self._images:
            first = illustrated(first, self._images, self._most_images)
            self._crowded += UNSEEN in text_of(first)
        return [first, *rest]

    async def _attempt(self, call: Awaitable[T]) -> T | None:
        try:
            return await call
        except ContextOverflowError as error:
            self.failed(f"the prompt was too long ({error}); lower judge_context")
        except ModelError as error:
            self.failed(str(error))
        return None


def judge_messages(prompt: str) -> list[Message]:
    """Return a prompt as one user's message, since some templates refuse a system message."""
    return [{"role": "user", "content": f"{prompt_text('judge.role')}\n\n{prompt}"}]


def with_client(judge: Callable[..., Awaitable[Iterable[Found]]]) -> Part:
    """Make a judge of `async def judge(episodes, client, **own)`, with the client's settings."""
    chat, _, *shared = inspect.signature(JudgeClient).parameters.values()
    episodes, _, *own = inspect.signature(judge).parameters.values()

    async def asking(episodes: list[Episode], chat: Model, **settings: Any) -> list[Found]:
        common = {p.name: settings.pop(p.name) for p in shared if p.name in settings}
        client = JudgeClient(chat, judge.__name__, **common)
        client.look_at(episodes)
        found = list(await judge(episodes, client, **settings))
        client.report(episodes, found)
        return found

    update_wrapper(asking, judge)
    vars(asking)["__signature__"] = inspect.Signature([episodes, chat, *own, *shared])
    return asking
