"""An MCP server for the tests: `mcp_server.py FOLDER [http]`. It notes its process id there."""

import os
import socket
import sys
import time
from importlib.metadata import version
from pathlib import Path

import uvicorn
from mcp.types import ToolAnnotations

if version("mcp").startswith("1."):
    from mcp.server.fastmcp import Context, Image
    from mcp.server.fastmcp import FastMCP as MCPServer
    from mcp.server.fastmcp.exceptions import ToolError
else:
    from mcp.server.mcpserver import Context, Image, MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("counter", log_level="ERROR")
total = 0


@server.tool()
def add(n: int, times: int = 1) -> int:
    """Add to the total."""
    global total
    if n < 0:
        raise ToolError("it only counts up")
    total += n * times
    return total


@server.tool(annotations=ToolAnnotations(readOnlyHint=True))
def look() -> int:
    return total


@server.tool()
def picture() -> Image:
    return Image(data=b"pixels", format="png")


@server.tool()
def variables() -> str:
    return " ".join(name for name in os.environ if name.startswith("TRIAL_"))


@server.tool()
def header(context: Context) -> str:
    return context.request_context.request.headers["authorization"]


@server.tool()
def die() -> None:
    print("out of luck", file=sys.stderr, flush=True)
    os._exit(1)


@server.tool()
def hang() -> None:
    Path(sys.argv[1], "hanging").touch()
    time.sleep(600)


Path(sys.argv[1], f"{os.getpid()}.pid").touch()
if sys.argv[2:]:
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1], flush=True)
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="error")).run([listener])
else:
    server.run()
