"""Asking a person about a reply: at the terminal, or through a user's function."""

import asyncio
import inspect
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Awaitable
from copy import deepcopy
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import StrictBool, ValidationError

from perstep.core.console import paused, printable, stderr, typed
from perstep.core.episode import Feedback, Message, Step, text_of
from perstep.core.errors import InputError, explain
from perstep.core.loading import describe
from perstep.core.protocols import Part
from perstep.core.settings import Settings
from perstep.core.threads import Worker

_MENU = "[a]pprove, [c]omment, [e]dit or [s]top the episode? "

_desk = cache(Worker)  # one thread asks, so questions come one at a time


class Review(Settings):
    """A person's answer. With no field set, the reply is turned down without a reason."""

    approve: StrictBool = False
    comment: str | None = None
    edit: str | Message | None = None
    stop: StrictBool = False

    @property
    def is_approval(self) -> bool:
        return self.approve and self.edit is None and not self.stop

    @property
    def feedback(self) -> Feedback:
        score = 1 if self.is_approval else -1
        return Feedback(source="human", score=score, text=self.comment, edit=self.edit)


async def reviewed(reviewer: Part, messages: list[Message], reply: Message) -> Review:
    """Return what `reviewer(messages, reply)` says: True, False, a comment or a review's fields."""
    loop = asyncio.get_running_loop()

    def ask() -> Any:
        said = reviewer(*deepcopy((messages, reply)))
        if inspect.isawaitable(said):
            return asyncio.run_coroutine_threadsafe(_awaited(said), loop).result()
        return said

    try:
        said = await _desk().call(ask)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the reviewer raised {describe(error)}") from error
    if isinstance(said, bool | str):
        said = {"approve" if isinstance(said, bool) else "comment": said}
    try:
        review = Review.model_validate(said)
        _ = review.feedback  # which checks the edit
    except ValidationError as error:
        raise InputError(
            f"the reviewer must return True, False, a comment or a dict: {explain(error)}"
        ) from error
    return review


def require_terminal() -> None:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise InputError(
            "a review needs a terminal. Without one, name a function that asks the person: "
            "--set reviewer=file.py:name"
        )


def at_terminal(messages: list[Message], reply: Message) -> bool | dict[str, Any]:
    """Show the task, what came since the last reply, and this one; and wait for an answer."""
    turns = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    with paused():
        stderr.rule()
        for place, message in enumerate(messages):
            if not turns or not turns[0] <= place < turns[-1]:
                stderr.print(printable(f"{message['role']}: {text_of(message)}"), style="dim")
        stderr.print(printable(f"Not yet sent: {text_of(reply)}"), style="bold")
        while True:
            match typed(_MENU).lower():
                case "a":
                    return True
                case "c":
                    return {"comment": typed("What should change? ")}
                case "e" if (edit := _edited(reply)) is not None:
                    return {"edit": edit}
                case "s":
                    return {"stop": True}


async def _awaited(answer: Awaitable[Any]) -> Any:
    return await answer


def _edited(reply: Message) -> str | Message | None:
    """Return the reply as changed in the person's editor. One that calls tools is shown as JSON."""
    is_json = bool(reply.get("tool_calls"))
    text = json.dumps(reply, indent=2) if is_json else text_of(reply)
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    with TemporaryDirectory(prefix="perstep-") as folder:
        path = Path(folder, "reply.json" if is_json else "reply.txt")
        try:
            path.write_text(text, encoding="utf-8")
            subprocess.run([*shlex.split(editor), path], check=True)
            new = path.read_text(encoding="utf-8").rstrip("\n")
            if new == text.rstrip("\n"):
                raise ValueError("nothing was changed")
            return Step(action=json.loads(new)).action if is_json else new
        except (OSError, ValueError, subprocess.CalledProcessError) as error:
            stderr.print(f"No edit was made: {error}")
            return None
