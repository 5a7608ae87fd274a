"""An episode as a head and a row for each step, so that a new step rewrites no old one."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field

from perstep.core.episode import Episode, Message, Step
from perstep.core.files import parse_json
from perstep.formats import attachments, native


def head_of(episode: Episode) -> str:
    return native.encode(episode.model_copy(update={"steps": []}))


def row_of(steps: Sequence[Step], place: int) -> bytes:
    """Return a step as a log's line has it: as a difference from at most two earlier steps."""
    step, earlier = steps[place], range(place)[::-1]
    with_context = (
        i for i in earlier if steps[i].context is not None and steps[i].agent == step.agent
    )
    with_tokens = (i for i in earlier if steps[i].tokens)
    bases = {
        next(with_context, place) if step.context is not None else place,
        next(with_tokens, place) if step.tokens else place,
    }
    line = native.encode(Episode(steps=[steps[i] for i in sorted(bases | {place})]))
    stored = attachments.restored(parse_json(line.encode()))["steps"][-1]
    return json.dumps(stored, ensure_ascii=False, separators=(",", ":")).encode()


def joined(head: str, rows: Sequence[bytes]) -> Episode:
    """Undo `head_of` and `row_of`. A head that has no rows may hold its steps itself."""
    record = parse_json(head.encode())
    record["steps"] += map(parse_json, rows)
    return native.from_record(record)


@dataclass
class _Held:
    episode: Episode
    size: int = 0
    messages: dict[bytes, Message] = field(default_factory=dict)


class Recent:
    """The episodes that were last saved, up to about `most_bytes`, so that they are read once."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._bytes = most_bytes, 0
        self._held: dict[str, _Held] = {}

    def get(self, name: str) -> Episode | None:
        return self._held[name].episode if name in self._held else None

    def keep(self, episode: Episode, changed: Sequence[Step], stored_bytes: int) -> None:
        """Each request brings its own copy of the history, so equal messages are made one."""
        name = str(episode.id)
        held = self._held.get(name) or _Held(episode)
        self.drop(name)
        for step in changed:
            if step.context:
                step.context = [held.messages.setdefault(_digest(m), m) for m in step.context]
        last = episode.steps[-1].tokens if episode.steps else None
        held.episode = episode
        held.size = stored_bytes + (8 * len(episode.steps) * len(last.context) if last else 0)
        self._held[name] = held
        self._bytes += held.size
        while self._bytes > self._most_bytes:
            self.drop(next(iter(self._held)))

    def drop(self, name: str) -> None:
        if held := self._held.pop(name, None):
            self._bytes -= held.size


def _digest(message: Message) -> bytes:
    return hashlib.sha256(json.dumps(message).encode()).digest()
