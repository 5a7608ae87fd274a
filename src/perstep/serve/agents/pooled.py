"""An agent that is a function, in processes that each play one episode at a time.

Environment variables belong to a process, and a client may read them when its file is imported.
So each process has one base URL for good, which leads to whichever episode it is playing.
"""

import asyncio
import os
import secrets
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from perstep.core.errors import InputError
from perstep.serve.agents.variables import pointing_at
from perstep.serve.bridge import Bridge, switchboard
from perstep.serve.interpreter import Interpreter

_INSIDE = "PERSTEP_AGENT_PROCESS"


class _Player(NamedTuple):
    name: str  # in its base URL
    process: Interpreter


_idle: defaultdict[object, list[_Player]] = defaultdict(list)


async def run(function: str, python: str | Path | None, episode: Bridge, *arguments: Any) -> Any:
    """Return what the function returns. Its requests go to `episode`.

    A process in which it did not return is ended, or calls that it had begun would go on, and
    their requests would reach the next episode.
    """
    board = switchboard()
    idle = _idle[function, python, board]
    player = idle.pop() if idle else None
    name = player.name if player else secrets.token_urlsafe(24)
    base_url = board.connect(name, episode)
    if not player or player.process.has_ended:
        player = _Player(name, Interpreter(python, pointing_at(base_url) | {_INSIDE: "1"}))
    try:
        result = await asyncio.wrap_future(player.process.submit(function, *arguments))
    except BaseException:
        player.process.kill()
        raise
    finally:
        board.disconnect(name)
    idle.append(player)
    return result


def require_outermost() -> None:
    """Refuse a run that importing the agent has started, or each process would start more."""
    if _INSIDE in os.environ:
        raise InputError(
            "the agent's file starts a run when it is imported: put that under "
            '`if __name__ == "__main__":`'
        )


def dismiss() -> None:
    """End the idle processes, so that later episodes import their agent afresh."""
    for idle in _idle.values():
        while idle:
            idle.pop().process.kill()
