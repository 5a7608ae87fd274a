"""An episode as text for a judge to read. What was logged can neither open nor close a tag."""

import html
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from perstep.core import media
from perstep.core.episode import Episode, Message, Tool, canonical, text_of, valid_text
from perstep.core.steps import action_message, observation_messages

_CONTROL_TOKEN = re.compile(r"\[(?=/?[A-Z_]{4,}\])")  # such as [INST]; most others begin with <
_LONGEST_ATTRIBUTE = 80


class Block(NamedTuple):
    """A piece of text in a tag. `step` counts from 0, and is shown counting from 1."""

    tag: str
    text: str
    step: int | None = None
    by: str | None = None
    part: int | None = None

    def __str__(self) -> str:
        number = None if self.step is None else self.step + 1
        attributes = "".join(
            f' {name}="{html.escape(as_data(str(value)[:_LONGEST_ATTRIBUTE]))}"'
            for name, value in {"step": number, "by": self.by, "part": self.part}.items()
            if value is not None
        )
        return f"<{self.tag}{attributes}>\n{as_data(self.text)}\n</{self.tag}>\n"


def as_data(text: str) -> str:
    """Escape whatever could pass for one of our tags, or for a chat template's control token."""
    return _CONTROL_TOKEN.sub("&#91;", valid_text(text).replace("<", "&lt;"))


def opening(episode: Episode, sees: Collection[str] = ()) -> list[Block]:
    """Return what came before the first step, and the reference and outcome if the judge `sees`."""
    first = episode.steps[0] if episode.steps else None
    messages = episode.messages or (first and first.context) or []
    tools = "\n".join(map(_summary, episode.tools or (first and first.tools) or []))
    blocks = [Block("tools", tools)] if tools else []
    blocks += [Block("task", _said(message), by=message.get("role")) for message in messages]
    if "reference" in sees and episode.reference is not None:
        blocks.append(Block("reference", canonical(episode.reference)))
    if "outcome" in sees and episode.success is not None:
        score = "" if episode.outcome is None else f", with a score of {episode.outcome:g}"
        verb = "succeeded" if episode.success else "failed"
        blocks.append(Block("outcome", f"The agent {verb}{score}."))
    return blocks


def course(episode: Episode) -> Iterator[Block]:
    """Yield each step's action, and then each message that answered it."""
    for index, step in enumerate(episode.steps):
        yield Block("action", _said(action_message(step)), index, step.agent)
        for message in observation_messages(step):
            by = None if isinstance(step.observation, str) else message.get("role")
            yield Block("result", _said(message), index, by)


def has_media(episode: Episode) -> bool:
    """Say whether an episode holds what no judge is shown: files, sound, or links to images."""
    later = (m for s in episode.steps for m in (action_message(s), *observation_messages(s)))
    return any(_is_media(part) for m in (*episode.messages, *later) for part in _parts(m))


def _said(message: Message) -> str:
    shown = [
        f"[{part['type']}, not shown]" if _is_media(part) else part for part in _parts(message)
    ]
    return text_of(message | {"content": shown})


def _parts(message: Message) -> list[Message]:
    content = message.get("content")
    return content if isinstance(content, list) else [content]  # type: ignore[list-item]


def _is_media(part: object) -> bool:
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    if media.is_embedded(media.url_of(part) or ""):
        return False
    return any(word in kind for word in ("image", "audio", "video", "file", "document"))


def _summary(tool: Tool) -> str:
    function = inner if isinstance(inner := tool.get("function"), dict) else tool
    return f"{function.get('name')}: {function.get('description') or ''}"
