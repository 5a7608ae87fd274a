"""The backend whose replies are made here: by the local engine, or by a search."""

import asyncio
import random
import secrets
from collections.abc import Sequence
from functools import partial

from fastapi import Response

from perstep.core.episode import Message, Step
from perstep.core.steps import REASONING, STOP, action_message, is_cut, reasoning_of
from perstep.formats.records import Object
from perstep.models.base import Model, Request
from perstep.models.concurrent import gather_or_cancel
from perstep.models.reply_format import LOGPROBS, FormatError
from perstep.rollout.echoes import as_sampled
from perstep.rollout.play import action_of, past
from perstep.serve.ask import Ask, Envelope, Reply, RequestError
from perstep.serve.delivery import Show, deliver
from perstep.serve.endpoint import model_list, token_count
from perstep.serve.notes import Note
from perstep.serve.options import Options, Warnings
from perstep.serve.recorder import Recorder


class Local:
    """Requests join the engine's batch between any two tokens."""

    def __init__(self, policy: Model, model: str, recorder: Recorder, stop: Sequence[str]):
        self._policy, self._model, self._recorder, self._stop = policy, model, recorder, stop
        self._warnings = Warnings("perstep's sampling does not offer it")

    async def answer(self, ask: Ask) -> Response:
        self._recorder.require_writable()
        options = Options.of(ask)
        if not self._recorder.recall(ask):
            raise RequestError("previous_response_id is not of an open episode", 404)
        await asyncio.to_thread(options.shape, ask)  # a large schema takes a while to check
        ignored = self._warnings.ignoring(options)
        return await deliver(ask, self._model, ignored, partial(self._replies, ask, options))

    async def count(self, ask: Ask) -> Response:
        Options.of(ask).shape(ask)
        return token_count(self._policy.count_prompt(ask.messages, ask.tools, ask.start))

    async def models(self, envelope: Envelope) -> Response:
        return model_list(self._model)

    def note(self, episode: str | None, note: Note) -> Object:
        return self._recorder.note(episode, note)

    async def _replies(self, ask: Ask, options: Options, show: Show) -> list[Reply]:
        stop, loop = (*self._stop, *options.stop), asyncio.get_running_loop()
        given = options.model_dump(
            include={"temperature", "top_p", "max_tokens"}, exclude_none=True
        )
        policy = self._policy.with_sampling(**given, stop=stop)
        seed = random.getrandbits(63) if options.seed is None else options.seed % 2**64
        episode = self._recorder.episode_of(ask)
        shown = as_sampled(ask.messages, episode.steps)
        in_view = set(map(id, shown))
        turns = [turn for turn in past(episode) if id(turn.step.action) in in_view]

        def watch(choice: int, so_far: Message) -> None:
            thought, words = _certain(reasoning_of(so_far), ()), _certain(so_far["content"], stop)
            entries = so_far.get(LOGPROBS) if words == so_far["content"] else None
            certain = {REASONING: thought, "content": words, LOGPROBS: entries}
            loop.call_soon_threadsafe(show, choice, certain)

        request = Request(shown, ask.tools, seed=seed, past=turns, format=options.reply_format(ask))
        draws = [
            policy.generate(
                request._replace(draw=n, watch=partial(watch, n) if ask.streams else None)
            )
            for n in range(options.n)
        ]
        try:
            with self._recorder.watching_ledger():
                steps = await gather_or_cancel(draws)
        except FormatError as error:
            raise RequestError(str(error), code="invalid_json_schema") from error
        replies = list(map(_reply, steps))
        self._recorder.add(ask, steps, ask.id)
        return replies


def _reply(step: Step) -> Reply:
    """Return a step as a reply, having given its calls ids that no other request's calls have."""
    for call in action_message(step).get("tool_calls", ()):
        call["id"] = f"call_{secrets.token_hex(8)}"
    logprobs = step.meta.pop(LOGPROBS, None)  # the log has the tokens' own
    usage, stop = action_of(step).usage, step.meta.get(STOP)
    return Reply(action_message(step), usage, is_cut(step), stop, logprobs)


def _certain(text: str, stop: Sequence[str]) -> str:
    """Leave out what may yet turn into a stop string or a whole character."""
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    begun = [
        size
        for ending in stop
        for size in range(1, min(len(ending), len(text) + 1))
        if text.endswith(ending[:size])
    ]
    return text[: len(text) - max(begun, default=0)]
