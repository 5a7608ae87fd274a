"""Text to ids and back. Marks in the text stand for images, and keep quoted tokens inert."""

import re
from collections.abc import Collection
from itertools import groupby
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from perstep.core import media
from perstep.core.episode import Message, text_of
from perstep.core.errors import InputError
from perstep.engine.shortening import shortened

if TYPE_CHECKING:
    from perstep.engine.tree import Ids
    from perstep.engine.vision import Vision

_IMAGE = f"<{uuid4().hex}>"  # around an image's URL in a prompt; no user's text can have it
BREAK = "\ufdd0"  # a noncharacter, which Unicode keeps for such uses; no token reaches across it


class Codec:
    """A tokenizer's control tokens are its special ones, and the added ones in `template`."""

    def __init__(self, tokenizer: Any, template: str, vision: "Vision | None") -> None:
        if tokenizer.eos_token_id is None:
            raise InputError("the model's tokenizer has no end-of-sequence token")
        self._tokenizer, self._vision = tokenizer, vision
        added = tokenizer.added_tokens_decoder
        self.added: dict[str, int] = {token.content: number for number, token in added.items()}
        self.control = {
            token.content
            for token in added.values()
            if token.special or (token.content in template and not token.content.isspace())
        }
        self._patterns: dict[Collection[str], re.Pattern[str]] = {}

    def inert(self, value: Any, but: tuple[str, ...] = ()) -> Any:
        """Break each control token in a JSON value's strings, so that it is encoded as text."""
        if isinstance(value, str):
            return self._starts(but).sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, dict):
            return {self.inert(key, but): self.inert(item, but) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.inert(item, but) for item in value]
        return value

    def encode(self, text: str, room: int, *, start: bool = False) -> "Ids":
        """Return the ids of text that follows other text, or with `start` of a whole prompt.

        Of a text that has several times `room` tokens, only the two ends are encoded.
        """
        ids: list[int] = []
        for place, part in enumerate(text.split(_IMAGE)):
            if self._vision and place % 2:
                ids += self._vision.patches(part)
            else:
                ids += self._words(shortened(part, self._words, room), start and not ids)
        return tuple(ids)

    def decode(self, ids: "Ids") -> str:
        """Return the exact text of ids that follow other ids."""
        if min(ids, default=0) < 0:
            runs = groupby(ids, lambda token: getattr(token, "url", None))
            return "".join(_marked(url) if url else self.decode(tuple(run)) for url, run in runs)
        led = [self._tokenizer.eos_token_id, *ids]
        text: str = self._tokenizer.decode(led, clean_up_tokenization_spaces=False)
        return text.removeprefix(self._tokenizer.eos_token)

    def content_of(self, message: Message) -> str:
        """Return a message's content as one text, with each image between marks."""
        content = message.get("content")
        if not isinstance(content, list):
            return text_of({"content": content})
        runs = groupby(content, lambda part: isinstance(part, dict) and "text" not in part)
        return "".join(
            "".join(map(self._image, run)) if is_other else text_of({"content": list(run)})
            for is_other, run in runs
        )

    def with_parts(self, message: Message) -> Message:
        """Have the template place its own token before each marked image."""
        if _IMAGE not in (text := message["content"]):
            return message
        parts: list[Message] = []
        for piece in filter(None, re.split(f"({_IMAGE}.*?{_IMAGE})", text)):
            if piece.startswith(_IMAGE):
                parts.append({"type": "image"})
            parts.append({"type": "text", "text": piece})
        return message | {"content": parts}

    def without_placeholders(self, text: str) -> str:
        """Drop the template's token before each image, since the image's own ids have it."""
        return text.replace(self._vision.token + _IMAGE, _IMAGE) if self._vision else text

    def _words(self, text: str, is_first: bool = False) -> list[int]:
        ids: list[int] = []
        for piece in filter(None, text.split(BREAK)):
            ids += self._piece(piece, is_first and not ids)
        return ids

    def _piece(self, text: str, is_first: bool) -> list[int]:
        """Some tokenizers put a space before whatever comes first, so a special token leads."""
        tokenizer = self._tokenizer
        if not is_first:
            led: list[int] = tokenizer.encode(tokenizer.eos_token + text, add_special_tokens=False)
            if led[0] == tokenizer.eos_token_id:
                return led[1:]
        return list(tokenizer.encode(text, add_special_tokens=False))

    def _starts(self, but: tuple[str, ...]) -> re.Pattern[str]:
        """Return what matches the first character of each control token, even where two overlap."""
        if but not in self._patterns:
            rests: dict[str, list[str]] = {}
            for token in sorted(self.control.difference(but)):
                rests.setdefault(token[0], []).append(re.escape(token[1:]))
            starts = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
            self._patterns[but] = re.compile("|".join(starts) or "(?!)")
        return self._patterns[but]

    def _image(self, part: Message) -> str:
        if not (url := media.url_of(part)):
            raise InputError("a message has a part that is not text, which this model cannot read")
        if not self._vision:
            raise InputError(
                "a message has an image, which this model cannot read here: use a server's "
                "model, or a local one such as HuggingFaceTB/SmolVLM-256M-Instruct"
            )
        self._vision.patches(url)  # one that cannot be read is refused now
        return _marked(url)


def _marked(url: str) -> str:
    return f"{_IMAGE}{url}{_IMAGE}"
