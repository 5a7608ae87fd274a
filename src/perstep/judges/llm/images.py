"""Putting an episode's images back into a prompt, where its text only mentions them."""

from collections.abc import Mapping

from perstep.core import media
from perstep.core.episode import Message

UNSEEN = "[image, not shown]"


def illustrated(message: Message, images: Mapping[str, str], most: int) -> Message:
    """Show at most so many: the latest, and if there is room the first, which sets the task."""
    if not isinstance(text := message.get("content"), str):
        return message
    found = [match for match in media.MENTION.finditer(text) if match[0] in images]
    shown = [*found[: most > 1], *found[::-1]][:most]
    parts, words, done = list[Message](), "", 0
    for match in found:
        words, done = words + text[done : match.start()], match.end()
        if match in shown:
            parts += [{"type": "text", "text": words}, media.part_of(images[match[0]])]
        words = "" if match in shown else words + UNSEEN
    words += text[done:]
    return message | {"content": [*parts, {"type": "text", "text": words}] if parts else words}
