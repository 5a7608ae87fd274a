"""The backend that stands before another server, and relays its answers byte for byte."""

import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress

import httpx2
from fastapi import Response
from fastapi.responses import StreamingResponse

from perstep.episode import Step
from perstep.errors import InputError, log
from perstep.files import parse_json
from perstep.formats.records import Object
from perstep.formats.values import usage
from perstep.parts import describe
from perstep.policies.server import address
from perstep.policies.spending import Tally, Usage, step_meta
from perstep.serve.ask import DONE, Ask, RequestError, event
from perstep.serve.notes import Note
from perstep.serve.recorder import Recorder

_RELAYED = ("content-type", "retry-after", "x-ratelimit-", "x-request-id", "x-should-retry")
_OPTIONS = {"key_env", "timeout", "input_price", "output_price"}


class Proxy:
    """Only the key is replaced, and the model if the URL names one. Retries are the client's."""

    def __init__(self, name: str, recorder: Recorder) -> None:
        self._url, self._model, options = address.parse(name)
        if unused := options.model_fields_set - _OPTIONS:
            raise InputError(f"serve relays each request as it comes, so {min(unused)} has no use")
        self._key, self._options, self._recorder = options.key(), options, recorder
        self.tally = Tally()
        self._client = httpx2.AsyncClient(
            base_url=self._url,
            headers={"authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(options.timeout, connect=10),
            limits=httpx2.Limits(max_connections=None),
        )

    async def answer(self, ask: Ask) -> Response:
        if not self._recorder.recall(ask):
            log.warning("A request follows a response that is not open here: it lacks its history.")
        body = json.dumps(ask.body | ({"model": self._model} if self._model else {}))
        request = self._client.build_request(
            "POST", ask.dialect.PATH, content=body, headers={"content-type": "application/json"}
        )
        with self._reaching():
            answer = await self._client.send(request, stream=True)
            if answer.is_success and "event-stream" in answer.headers.get("content-type", ""):
                return StreamingResponse(self._relay(ask, answer), headers=_headers(answer))
            try:
                await answer.aread()
            finally:
                await answer.aclose()
        if answer.is_success:
            self._record(ask, lambda: parse_json(answer.content))
        return self._whole(answer)

    async def models(self) -> Response:
        with self._reaching():
            return self._whole(await self._client.get("models"))

    def note(self, episode: str | None, note: Note) -> Object:
        return self._recorder.note(episode, note)

    async def _relay(self, ask: Ask, answer: httpx2.Response) -> AsyncIterator[bytes | str]:
        """Record before the last event is passed on, so that feedback may follow at once."""
        events: list[Object] = []
        line, is_recorded = b"", False
        try:
            with self._reaching():
                async for chunk in answer.aiter_bytes():
                    *lines, line = (line + chunk).split(b"\n")
                    events.extend(new := list(_events(lines)))
                    if not is_recorded and any(map(ask.dialect.is_last, new)):
                        is_recorded = True
                        self._record(ask, lambda: ask.dialect.gathered(events))
                    yield chunk
        except RequestError as error:
            yield "\n\n" + event({"error": error.error})
        finally:
            if not is_recorded:
                self._record(ask, lambda: ask.dialect.gathered(events))
            await answer.aclose()

    def _record(self, ask: Ask, read: Callable[[], Object | None]) -> None:
        """The client gets its answer even if we can make nothing of it."""
        prices, used = self._options.prices, None
        try:
            if not (answer := read()) or not (choices := ask.dialect.said(answer)):
                raise ValueError("it stops short of a whole reply")
            if counts := usage(answer.get("usage")):
                used = Usage(**counts["usage"])
            steps = [
                Step(action=message, meta=step_meta(None if number else used, prices, ending))
                for number, (message, ending) in enumerate(choices)
            ]
            self._recorder.add(ask, steps, str(answer.get("id") or ask.id))
        except Exception as error:
            log.warning("An answer was relayed but not recorded: %s", describe(error))
        self.tally.count(used, prices)

    def _whole(self, answer: httpx2.Response) -> Response:
        if answer.status_code == 401:  # its text may quote part of the key
            variable = self._options.key_variable or "key_env"
            raise RequestError(f"{self._url} wants another key in serve's {variable}", 401)
        content = answer.content
        if self._key and not answer.is_success:
            content = content.replace(self._key.encode(), b"[key]")
        return Response(content, answer.status_code, _headers(answer))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx2.HTTPError as error:
            raise RequestError(f"no answer from {self._url}: {type(error).__name__}", 502) from None


def _headers(answer: httpx2.Response) -> dict[str, str]:
    return {name: value for name, value in answer.headers.items() if name.startswith(_RELAYED)}


def _events(lines: list[bytes]) -> Iterator[Object]:
    for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
        with suppress(ValueError):
            if isinstance(value := DONE if data == b"[DONE]" else parse_json(data), dict):
                yield value
