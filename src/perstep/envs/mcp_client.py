"""An MCP server's tools: a command that is started for each episode, or a URL."""

import asyncio
import atexit
import json
import os
import shlex
import tempfile
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack, suppress
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from threading import Event
from typing import IO, Annotated, Any, TypeAlias, TypeVar
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel

from perstep.core.errors import InputError, needs_extras
from perstep.envs.base import schema
from perstep.envs.toolbox import RefusalError, Toolbox

T = TypeVar("T")

TOKEN = "PERSTEP_MCP_TOKEN"
STARTUP = 60.0
PING = 5.0
GRACE = 6.0  # the client closes a server's input, and then signals it twice, 2 s apart

_running: set["Server"] = set()


def is_command(address: str | list[str]) -> bool:
    return not (isinstance(address, str) and address.startswith(("http://", "https://")))


def _address(given: str | list[str]) -> str | list[str]:
    """Return a URL as it is, and a command as words whose files are found from any folder."""
    if not is_command(given):
        if "@" in urlsplit(str(given)).netloc:
            raise ValueError(f"a URL is saved with the run, so put the key in {TOKEN}")
        return given
    if not (words := shlex.split(given) if isinstance(given, str) else given):
        raise ValueError("give a command or a URL")
    return [str(Path(word).absolute()) if os.path.isfile(word) else word for word in words]  # noqa: PTH113


Address: TypeAlias = Annotated[str | list[str], AfterValidator(_address)]


class Server(Toolbox):
    """One session with a server.

    The client's cancel scopes must be left by the task that entered them, and an environment may
    be closed from another. So a task of its own holds the connection, and does nothing else.
    """

    def __init__(self, address: str | list[str], variables: Sequence[str] = ()) -> None:
        super().__init__()
        with needs_extras():
            import mcp  # noqa: F401  (here, where a second's wait blocks no other episode)
        if unset := [name for name in variables if name not in os.environ]:
            raise InputError(f"env.mcp_variables names {unset[0]}, which is not set")
        self._address, self._variables = _address(address), variables
        self._holder: asyncio.Task[None] | None = None
        self._closing, self._closed = asyncio.Event(), Event()
        self._last_words = ""

    async def survey(self) -> None:
        try:
            await asyncio.wait_for(self.open(None, 0, 0), STARTUP)
        except TimeoutError as error:
            raise InputError(f"the MCP server did not answer in {STARTUP:g} s") from error
        except ConnectionError as error:
            raise InputError(str(error)) from error
        finally:
            await self.close()

    async def open(self, task: Any, seed: int, sample: int) -> None:
        from mcp.types import PaginatedRequestParams

        connected = asyncio.Event()
        self._holder = asyncio.create_task(self._hold(connected))
        _running.add(self)
        await self._ask(connected.wait())
        await self._ask(self.subject.initialize())
        params = None
        while True:
            page = _as_sent(await self._ask(self.subject.list_tools(params=params)))
            for tool in page["tools"]:
                name = tool["name"]
                self.schemas[name] = schema(name, tool["description"] or "", tool["inputSchema"])
                if tool["annotations"] and tool["annotations"]["readOnlyHint"]:
                    self.read_only.add(name)
            if not page["nextCursor"]:
                return
            params = PaginatedRequestParams(cursor=page["nextCursor"])

    def completed(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        properties = self.schemas[name]["function"]["parameters"].get("properties", {})
        described = {key: one for key, one in properties.items() if isinstance(one, dict)}
        return {
            key: one["default"] for key, one in described.items() if "default" in one
        } | arguments

    async def run(self, name: str, arguments: dict[str, Any]) -> str:
        result = _as_sent(await self._ask(self._call(name, arguments)))
        text = "\n".join(map(_text, result["content"]))
        if not text and result["structuredContent"] is not None:
            text = json.dumps(result["structuredContent"], ensure_ascii=False)
        if result["isError"]:
            raise RefusalError(text)
        return text or "Done."

    async def close(self) -> None:
        await self.caller.finish()
        if self._holder:
            self._closing.set()
            await asyncio.wait([self._holder])  # which goes on, should this wait be cancelled

    async def _call(self, name: str, arguments: dict[str, Any]) -> Any:
        from mcp.types import INVALID_PARAMS

        pinging = asyncio.create_task(self._ping())
        try:
            return await self.subject.call_tool(name, arguments)
        except Exception as error:  # an McpError, which mcp 2 spells MCPError
            if getattr(getattr(error, "error", None), "code", None) == INVALID_PARAMS:
                raise RefusalError(str(error)) from error
            raise
        finally:
            pinging.cancel()

    async def _ping(self) -> None:
        """Over HTTP the client does not notice a death in mid-call, until it next sends."""
        with suppress(Exception):  # the holder reports it
            while isinstance(self._address, str):
                await asyncio.sleep(PING)
                await self.subject.send_ping()

    async def _ask(self, request: Awaitable[T]) -> T:
        """Await a request, which would wait for ever if the connection broke beneath it."""
        assert self._holder
        asking, cause = asyncio.ensure_future(request), ""
        try:
            await asyncio.wait([asking, self._holder], return_when=asyncio.FIRST_COMPLETED)
            if asking.done():
                return asking.result()
        except RefusalError:
            raise
        except Exception as error:
            cause = _first(error)
        finally:
            asking.cancel()
        await self.close()
        why = "; ".join(filter(None, [cause, self._last_words]))
        raise ConnectionError(f"the MCP server failed: {why}")

    async def _hold(self, connected: asyncio.Event) -> None:
        from mcp import ClientSession

        with tempfile.TemporaryFile("w+", errors="replace") as errors:
            try:
                async with AsyncExitStack() as stack:
                    read, write, *_ = await self._connect(stack, errors)
                    self.subject = await stack.enter_async_context(ClientSession(read, write))
                    connected.set()
                    await self._closing.wait()
            except Exception as error:
                self._last_words = _first(error)
            finally:
                self._last_words = _last_line(errors) or self._last_words
                _running.discard(self)
                self._closed.set()

    async def _connect(self, stack: AsyncExitStack, errors: Any) -> Any:
        from mcp import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        if isinstance(self._address, str):
            httpx = import_module("httpx" if version("mcp").startswith("1.") else "httpx2")
            key = os.environ.get(TOKEN)
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            client = httpx.AsyncClient(headers=headers, timeout=httpx.Timeout(30, read=None))
            await stack.enter_async_context(client)
            transport = streamable_http_client(self._address, http_client=client)
            return await stack.enter_async_context(transport)
        command, *arguments = self._address
        passed = {name: os.environ[name] for name in self._variables}
        server = StdioServerParameters(command=command, args=arguments, env=passed)
        return await stack.enter_async_context(stdio_client(server, errors))


@atexit.register
def _stop_all() -> None:
    """After Ctrl-C the event loop would die with the process, before it has stopped the servers."""
    left = list(_running)
    for server in left:
        with suppress(RuntimeError):  # its loop is closed
            assert server._holder
            server._holder.get_loop().call_soon_threadsafe(server._closing.set)
    all(server._closed.wait(GRACE) for server in left)


def _as_sent(answer: BaseModel) -> dict[str, Any]:
    """Return an answer under the protocol's names, which only mcp 1 gives to its attributes."""
    return answer.model_dump(by_alias=True)


def _text(block: dict[str, Any]) -> str:
    """Return a result's block as text. One that has none is named, not dropped."""
    text = block.get("resource", block).get("text")
    return text if isinstance(text, str) else f"[{block.get('uri', block['type'])}: not text]"


def _first(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error).partition("\n")[0] or type(error).__name__


def _last_line(errors: IO[str]) -> str:
    errors.seek(max(0, errors.seek(0, os.SEEK_END) - 2000))
    lines = errors.read().strip().splitlines()
    return f"it last wrote {lines[-1].strip()!r:.300}" if lines else ""
