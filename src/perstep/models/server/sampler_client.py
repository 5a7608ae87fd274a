"""Requests to a server that samples for training. They wait while it restarts."""

import asyncio
import time
from contextlib import suppress
from typing import Self

import httpx2

from perstep.core.errors import log
from perstep.core.protocols import ModelError
from perstep.models.server import address
from perstep.models.server.client import Body, S, Server, on_loop
from perstep.models.server.errors import LONGEST_WAIT, RejectedError, RetryableError
from perstep.models.server.vllm_process import VllmProcess
from perstep.models.server.wire import Listing, Receipt
from perstep.models.usage import StopError, note_stop

POLL_SECONDS = 1.0
_OWN_URL = "http://localhost/v1#key_env=,concurrency=512,timeout=3600"


class SamplerClient(Server):
    """`faults` counts the requests that failed in a way that a restart would explain."""

    def __init__(self, name: str, process: VllmProcess | None = None) -> None:
        super().__init__(*address.parse(name))
        self.faults, self.is_closed = 0, False
        self._process, self._reviving = process, asyncio.Lock()
        self._stop: StopError | None = None

    @classmethod
    def of_process(cls, process: VllmProcess) -> Self:
        client = cls(_OWN_URL, process)
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=100)
        transport = httpx2.AsyncHTTPTransport(uds=str(process.socket), limits=limits)
        client._http = httpx2.AsyncClient(transport=transport, timeout=None)
        return client

    async def ask(self, url: str, body: Body | None, shape: type[S]) -> S:
        """Send a request until its answer has this shape. With no body, it is a GET."""
        try:
            return await on_loop(self._retrying(lambda: self._patiently(url, body, shape)))
        except StopError as error:
            if not self.is_closed:
                note_stop(error)
            raise

    async def command(self, url: str, body: Body) -> None:
        """Have the server do something. It may answer in plain text, or with nothing."""
        if not (answer := await self.ask(url, body, Receipt)).success:
            raise ModelError(f"{url} answered {self._masked(answer.model_dump_json()):.200}")

    def note_success(self) -> None:
        """Something was sampled, which ends any row of failures."""
        self._given_up = 0
        if self._process:
            self._process.note_success()

    def close(self) -> None:
        """From now on, wait for no server that is gone."""
        self.is_closed = True

    async def _patiently(self, url: str, body: Body | None, shape: type[S]) -> S:
        try:
            async with self._room:
                await self._turn(0)
                return await self._send(url, body, shape)
        except RetryableError:
            self.faults += 1
            await self._await_return()
            raise

    async def _await_return(self) -> None:
        async with self._reviving:
            if self._stop:
                raise self._stop
            try:
                if self._process:
                    await asyncio.to_thread(self._process.revive)
                    if self.is_closed:
                        raise StopError("the run has ended")
                else:
                    await self._await_answer()
            except StopError as error:
                self._stop = None if self.is_closed else error
                raise

    async def _await_answer(self) -> None:
        deadline, has_warned = time.monotonic() + LONGEST_WAIT, False
        while not await self._answers_now():
            if self.is_closed:
                raise StopError(f"{self.url} does not answer")
            if time.monotonic() > deadline:
                raise StopError(
                    f"{self.url} has not answered for {LONGEST_WAIT // 60} minutes. "
                    "Start it again, and continue with --resume"
                )
            if not has_warned:
                log.warning("%s does not answer, so training waits for it.", self.url)
                has_warned = True
            await asyncio.sleep(POLL_SECONDS)

    async def _answers_now(self) -> bool:
        with suppress(RetryableError, ModelError):
            return bool(await self._send(f"{self.url}/models", None, Listing))
        return False

    def _is_misaddressed(self, fault: RejectedError) -> bool:
        """It has listed its model, so a 404 is about an adapter that it has lost, or a route."""
        return False
