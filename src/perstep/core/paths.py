"""Following a branch's copied steps back to the originals, which carry the feedback."""

from collections.abc import Sequence

from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError


def paths(episodes: Sequence[Episode], log: Sequence[Episode]) -> list[list[Step]]:
    """Return each episode's steps, such that a step that several share is one object.

    Where a parent is not in the log, the first copy of each of its steps stands in for it.
    """
    named = {(e.group, e.id): e for e in log if e.id is not None}
    stand_ins: dict[tuple[str | None, str, int], Step] = {}
    known: dict[int, list[Step]] = {}

    def parent_of(episode: Episode) -> Episode | None:
        return named.get((episode.group, episode.parent.episode)) if episode.parent else None

    def trunk(episode: Episode) -> list[Step]:
        if not episode.parent:
            return []
        name, shared = episode.parent.episode, episode.shared
        if (parent := parent_of(episode)) is None:
            copies = enumerate(episode.steps[:shared])
            return [stand_ins.setdefault((episode.group, name, t), step) for t, step in copies]
        if shared > len(parent.steps):
            raise InputError(f"a branch shares {shared} steps of {name}, which has fewer")
        return known[id(parent)][:shared]

    for episode in episodes:
        line: dict[int, Episode] = {}
        ancestor: Episode | None = episode
        while ancestor is not None and id(ancestor) not in known:
            if id(ancestor) in line:
                raise InputError(f"episode {ancestor.id} is its own ancestor")
            line[id(ancestor)] = ancestor
            ancestor = parent_of(ancestor)
        for key, member in reversed(line.items()):
            known[key] = trunk(member) + member.own_steps
    return [known[id(episode)] for episode in episodes]
