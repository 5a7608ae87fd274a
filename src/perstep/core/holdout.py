"""Holding tasks out."""

import hashlib

from perstep.core.episode import Episode, canonical


def held_out(episode: Episode, share: float, seed: int = 0) -> bool:
    """Say whether an episode's task is among the `share` that is held out."""
    return lot(episode, seed) < share * 2**64


def lot(episode: Episode, seed: int = 0) -> int:
    """Return a number below 2^64 that the episodes of one task share, and that looks random.

    It depends on the task's name and the seed alone, so a task stays on its side in every log
    and as a log grows. With no task the name is the group, or else the opening messages.
    """
    first = [step.context or step.action for step in episode.steps[:1]]
    opening = episode.messages or first
    name = next(key for key in (episode.task, episode.group, opening) if key is not None)
    digest = hashlib.sha256(f"{seed}:{canonical(name)}".encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8])
