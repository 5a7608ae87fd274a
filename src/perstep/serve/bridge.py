"""A program as an environment: each request is an observation, and the action is its answer."""

import asyncio
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, ClassVar

from fastapi import Response
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from perstep.core.episode import WEIGHT, Feedback, Message, canonical
from perstep.core.errors import explain
from perstep.core.protocols import Action
from perstep.core.steps import REASONING
from perstep.envs.base import Start
from perstep.formats.records import Object
from perstep.models.base import before_stop
from perstep.models.usage import rough_tokens
from perstep.rollout.echoes import news
from perstep.rollout.environment import EnvError, Sampled, plain
from perstep.rollout.remarks import Remark, entries
from perstep.serve import hosts
from perstep.serve.ask import Ask, Envelope, Reply, RequestError
from perstep.serve.delivery import Show, deliver
from perstep.serve.endpoint import Server, model_list, token_count
from perstep.serve.notes import Note, reply_key
from perstep.serve.options import Options, Warnings

MODEL = "perstep"
_OVER = "this episode has reached a limit of the run, or has ended"


@dataclass(eq=False)
class _Call:
    """A request that waits for its replies. It has no `listener` while its client is away."""

    ask: Ask
    options: Options
    listener: Ask | None
    replies: list[Reply] = field(default_factory=list)
    steps: list[int] = field(default_factory=list)
    ready: asyncio.Event = field(default_factory=asyncio.Event)


class Bridge(ABC):
    """The base of an environment whose program owns the loop, and calls the policy over HTTP."""

    defaults: ClassVar[dict[str, Any]] = {"step_timeout": 120.0}

    def __init__(self) -> None:
        self.seed = self.sample = 0
        self.transcript: list[Message] = []  # the latest request that was answered, with its reply
        self.is_over = False  # whether requests are refused, since a limit has ended play
        self._name = secrets.token_urlsafe(24)
        self._program: asyncio.Task[Any] | None = None
        self._calls: list[_Call] = []  # those that have not been delivered
        self._present: _Call | None = None
        self._changed = asyncio.Event()
        self._steps = self._blanks = 0  # blank replies follow the steps, and are not recorded
        self._step_of: dict[str | None, int] = {}
        self._remarks: list[Remark] = []

    @abstractmethod
    async def play(self, task: Any, base_url: str) -> Any:
        """Play one task, and return a number or a dict of outcome, success, feedback, reference."""

    async def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        self.seed, self.sample = seed, options.get("sample", 0)
        task = {"seed": seed} if options["task"] is None else options["task"]
        url = switchboard().connect(self._name, self)
        self._program = asyncio.create_task(self.play(task, url))
        self._program.add_done_callback(lambda _: self._changed.set())
        if not (call := await self._next()):
            self._ending()
            raise EnvError("the agent returned without calling the model at its base_url")
        return call.ask.messages, self._info(call)

    async def step(self, action: Action) -> tuple[list[Message], None, bool, bool, Object]:
        call = self._present
        assert call
        call.replies.append(_reply(action, call.options.stop))
        call.steps.append(self._steps)
        self.transcript = [*call.ask.messages, call.replies[-1].message]
        self._steps += 1
        if len(call.replies) == call.options.n:
            call.ready.set()
        if following := await self._next():
            return news(following.ask.messages), None, False, False, self._info(following)
        return [], None, True, False, self._ending()

    async def wrap_up(self) -> Object:
        """Answer the last request with no text and later ones with errors, and await a score."""
        assert self._program
        call = self._present
        assert call
        self._blanks = call.options.n - len(call.replies)
        call.replies += [Reply({"role": "assistant", "content": ""})] * self._blanks
        call.steps += [self._steps] * self._blanks
        self._refuse_more()
        await asyncio.wait([self._program])
        return self._said() if self._program.exception() else self._ending()

    async def close(self) -> None:
        self._refuse_more()
        switchboard().disconnect(self._name)
        if self._program:
            self._program.cancel()
            await asyncio.gather(self._program, return_exceptions=True)

    async def answer(self, ask: Ask, options: Options) -> list[Reply]:
        """Wait for the policy. A client that gave up and asks again gets the same replies."""
        if self.is_over:
            raise RequestError(_OVER)
        same = (c for c in self._calls if (c.ask.body, c.ask.role) == (ask.body, ask.role))
        if not (call := next((call for call in same if not call.listener), None)):
            self._calls.append(call := _Call(ask, options, ask))
        call.listener = ask
        self._changed.set()
        try:
            await call.ready.wait()
        finally:
            call.listener = None
        self._calls.remove(call)
        if len(call.replies) < options.n:
            raise RequestError(_OVER)
        keys = (reply_key(ask.id, choice) for choice in range(options.n))
        self._step_of.update(zip(keys, call.steps, strict=True))
        return call.replies

    def note(self, note: Note) -> Object:
        if note.task or note.group:
            raise RequestError("task and group are set by the run")
        remark = note.remark(self._steps + self._blanks, self._step_of.get(note.key))
        if remark.step is not None and remark.step >= self._steps:
            remark = Remark(outcome=remark.outcome, success=remark.success)
        self._remarks.append(remark)
        return {"step": remark.step}

    async def _next(self) -> _Call | None:
        """Wait for the oldest request that needs a reply, or for the agent's end."""
        assert self._program
        while not self._program.done():
            for call in self._calls:
                if call.listener and not call.ready.is_set():
                    self._present = call
                    return call
            self._changed.clear()
            await self._changed.wait()
        return None

    def _refuse_more(self) -> None:
        self.is_over = True
        for call in self._calls:
            call.ready.set()

    def _info(self, call: _Call) -> Object:
        ask = call.ask
        shown = {"context": ask.messages, "tools": ask.tools, "agent": ask.role}
        wanted = call.options.reply_format(ask).model_dump()
        asked = {"reply_limit": call.options.max_tokens, "reply_format": wanted}
        return self._said() | shown | asked

    def _said(self) -> Object:
        """Return what was posted since the last answer. No reward stands in for an outcome."""
        remarks, self._remarks = self._remarks, []
        return {"outcome": None, "remarks": [remark.model_dump() for remark in remarks]}

    def _ending(self) -> Object:
        assert self._program
        try:
            verdict = _Verdict.of(self._program.result())
        except EnvError as error:
            error.remarks = self._remarks
            raise
        if verdict.success is None and any(WEIGHT in part.meta for part in verdict.feedback):
            self._remarks.append(Remark(feedback=verdict.feedback))  # a sum implies no success
            return self._said() | {"outcome": verdict.outcome, "reference": verdict.reference}
        self._remarks.append(Remark(**verdict.model_dump(exclude={"reference"})))
        return self._said() | {"reference": verdict.reference}


def _unknown_if_nan(value: Any) -> Any:
    return None if isinstance(value, float) and math.isnan(value) else value


class _Verdict(BaseModel):
    """What an agent returns."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    outcome: Annotated[float | None, BeforeValidator(_unknown_if_nan)] = None
    success: bool | None = None
    feedback: Annotated[list[Feedback], BeforeValidator(lambda said: entries(said, "agent"))] = []
    reference: Any = None

    @classmethod
    def of(cls, returned: Any) -> "_Verdict":
        try:
            value = plain(returned)
            if not isinstance(value, dict | int | float | None):
                raise ValueError(f"got {returned!r:.60}")
            return cls.model_validate(value if isinstance(value, dict) else {"outcome": value})
        except ValueError as error:
            cause = explain(error) if isinstance(error, ValidationError) else error
            raise EnvError(
                "the agent must return a number, a bool, None, or a dict with outcome, success, "
                f"feedback or reference: {cause}"
            ) from error


def _reply(action: Action, stop: Sequence[str]) -> Reply:
    text = before_stop(str(action), stop)
    calls = {"tool_calls": action.tool_calls} if action.tool_calls else {}
    thought = {REASONING: action.reasoning} if action.reasoning else {}
    message = {"role": "assistant", "content": text} | thought | calls
    ending = next((one for one in stop if action.startswith(text + one)), None)
    if not isinstance(action, Sampled):
        return Reply(message, stop=ending)
    cut = action.is_cut and text == action
    return Reply(message, action.usage, cut, ending, action.logprobs)


class _Switchboard:
    """The one loopback endpoint of all running episodes, which finds each by its secret name."""

    def __init__(self) -> None:
        self._episodes: dict[str | None, tuple[Bridge, Context]] = {}
        self._warnings = Warnings("the run's own settings decide how the policy samples")
        self._server = Server(self, hosts.listen("127.0.0.1", 0), "127.0.0.1")
        self._listening = asyncio.create_task(self._server.listen())

    def connect(self, name: str, episode: Bridge) -> str:
        """Return an episode's base URL. It answers in the present context, where its run is."""
        self._episodes[name] = episode, copy_context()
        return f"{self._server.url}episodes/{name}/v1"

    def disconnect(self, name: str) -> None:
        self._episodes.pop(name, None)

    async def answer(self, ask: Ask) -> Response:
        (episode, context), options = self._find(ask.episode), Options.of(ask)
        if options.previous_response_id:
            raise RequestError("previous_response_id is not kept in a run: send the whole input")
        options.shape(ask)
        overridden = options.model_fields_set & {"temperature", "top_p", "seed", "stop"}
        ignored = self._warnings.ignoring(options, overridden)

        async def replies(_: Show) -> list[Reply]:
            return await asyncio.create_task(episode.answer(ask, options), context=context.copy())

        return await deliver(ask, MODEL, ignored, replies)

    async def count(self, ask: Ask) -> Response:
        """An estimate, since the episode does not hold the policy's tokenizer."""
        self._find(ask.episode)
        return token_count(rough_tokens(canonical([ask.messages, ask.tools, ask.start])))

    async def models(self, envelope: Envelope) -> Response:
        return model_list(MODEL)

    def note(self, episode: str | None, note: Note) -> Object:
        return self._find(episode)[0].note(note)

    def _find(self, name: str | None) -> tuple[Bridge, Context]:
        if name not in self._episodes:
            raise RequestError("no episode is being played at this URL", 404)
        return self._episodes[name]


def switchboard() -> _Switchboard:
    """Return the endpoint of the running event loop."""
    return _switchboard(asyncio.get_running_loop())


@cache
def _switchboard(loop: asyncio.AbstractEventLoop) -> _Switchboard:
    return _Switchboard()
