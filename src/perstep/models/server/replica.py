"""One server's copy of the weights in training, which it gets again after a restart."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar
from uuid import uuid4

from perstep.core.errors import log
from perstep.core.protocols import ModelError
from perstep.models.server.client import on_loop
from perstep.models.server.errors import RejectedError
from perstep.models.server.sampling import LABEL, Vllm
from perstep.models.usage import StopError

T = TypeVar("T")

ATTEMPTS = 4  # at one request, each spoilt by a restart
_BASE_LABEL = "default"  # both servers start with it


@dataclass(frozen=True, eq=False)
class Published:
    """Weights in a folder that the servers can read. With no folder, their model as it is."""

    version: int
    folder: Path | None = None
    is_adapter: bool = False

    @property
    def adapter(self) -> str | None:
        return self.folder.name if self.folder and self.is_adapter else None


class Replica:
    """A restarted server refuses an adapter's name, but answers in silence from its base weights.

    So whole weights get a new label at each loading, and an answer counts only if the server has
    the same label after it as before.
    """

    def __init__(self, server: Vllm) -> None:
        self.server, self.client = server, server.server
        self._label: str | None = ""  # the last that was seen; None if the server keeps none
        self._base: str | None = None  # where its own weights are, while it holds others
        self._loading = asyncio.Lock()

    async def sample(self, weights: Published, request: Callable[[], Awaitable[T]]) -> T:
        """Return the answer to a request, which is certain to come from these weights."""
        if self.client.is_closed:
            raise StopError("the run has ended")
        if weights.folder and not weights.is_adapter:
            answer = await self._from_whole(weights.folder, request)
        elif weights.folder:
            answer = await self._from_adapter(weights.folder, request)
        else:
            answer = await request()
        self.client.note_success()
        return answer

    async def take(self, weights: Published) -> None:
        """Load new weights."""
        if weights.folder and weights.is_adapter:
            await self._load(weights.folder)
        elif weights.folder:
            before = self._base
            self._base = before or await self.server.source()
            try:
                await on_loop(self._take_whole(weights.folder))
            except RejectedError:  # it has taken nothing
                self._base = before
                raise

    async def unload(self, adapter: str) -> None:
        with suppress(RejectedError):  # it was lost in a restart
            await self.server.unload(adapter)

    async def clear(self) -> None:
        """Remove the weights of a run that was killed before it could."""
        if (await self.server.label() or "").startswith(LABEL):
            log.warning("%s held another run's weights, and gets its own back.", self.client.url)
            await self.server.reload(await self.server.source(), _BASE_LABEL)

    async def close(self) -> None:
        """End all sampling, and give the server its own weights back."""
        self.client.close()
        if self._base:
            await on_loop(self._put_back(self._base))

    async def _from_adapter(self, folder: Path, request: Callable[[], Awaitable[T]]) -> T:
        for _ in range(ATTEMPTS - 1):
            with suppress(RejectedError):
                return await request()
            await on_loop(self._recover_adapter(folder))
        return await request()

    async def _from_whole(self, folder: Path, request: Callable[[], Awaitable[T]]) -> T:
        for _ in range(ATTEMPTS):
            if (before := self._label) is None:
                return await request()
            if before.startswith(f"{folder.name}/"):
                answer = await request()
                if await self.server.label() == before:
                    return answer
            await on_loop(self._recover_whole(folder))
        raise ModelError(f"{self.client.url} keeps losing the weights. Is another run using it?")

    async def _recover_adapter(self, folder: Path) -> None:
        async with self._loading:
            if not await self.server.lists(folder.name):
                self._note_loss()
                await self._load(folder)

    async def _recover_whole(self, folder: Path) -> None:
        async with self._loading:
            self._label = label = await self.server.label()
            if label is not None and not label.startswith(f"{folder.name}/"):
                self._note_loss()
                await self._reload(folder)

    def _note_loss(self) -> None:
        if self.client.is_closed:
            raise StopError("the run has ended")
        log.warning("The sampler has lost the weights in training, and gets them again.")

    async def _load(self, folder: Path) -> None:
        try:
            await self.server.load(folder.name, folder)
        except RejectedError as error:
            if "already" not in error.cause:  # another worker was quicker
                raise

    async def _take_whole(self, folder: Path) -> None:
        async with self._loading:
            await self._reload(folder)
            if await self.server.label() is None:
                self._label = None
                log.warning(
                    "%s does not report which weights it has, so a restart would go unnoticed. "
                    "Update it.",
                    self.client.url,
                )

    async def _reload(self, folder: Path) -> None:
        """A reload takes several requests, and a restart among them would mislabel the base."""
        for _ in range(ATTEMPTS):
            faults, label = self.client.faults, f"{folder.name}/{uuid4().hex[:8]}"
            await self.server.reload(str(folder), label)
            if self.client.faults == faults:
                self._label = label
                return
        raise ModelError(f"{self.client.url} keeps failing while it loads the weights")

    async def _put_back(self, base: str) -> None:
        async with self._loading:
            await self.server.reload(base, _BASE_LABEL)
