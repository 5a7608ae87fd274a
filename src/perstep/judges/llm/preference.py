"""The judge that compares two attempts at one task."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Annotated

from pydantic import Field

from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.core.prompts import prompt_text
from perstep.judges.finding import Found
from perstep.judges.llm.answers import undecided, verdict
from perstep.judges.llm.client import JudgeClient, with_client
from perstep.judges.llm.long_episodes import digest


@with_client
async def preference(
    episodes: list[Episode], client: JudgeClient, *, opponents: Annotated[int, Field(ge=2)] = 4
) -> list[Found]:
    """Give one episode of each pair its share of the win: (P(A | it is A) + P(B | it is B)) / 2.

    Asking in both orders cancels a liking for either place. Both orders must be answered.
    """
    if "outcome" in client.sees:
        raise InputError("preference cannot be shown outcomes, which would decide it")
    question = client.question(prompt_text("preference.question"), prompt_text("preference.form"))
    pairs = list(_pairs(client, episodes, opponents))
    paired = {id(episode): episode for pair in pairs for episode in pair}

    async def attempt(episode: Episode) -> tuple[str, str | None]:
        head, room = client.head(episode, client.room(question, replies=0) // 2)
        return head, await digest(client, episode, room, question)

    shown = dict(zip(paired, await client.each(attempt, list(paired.values())), strict=True))

    async def compare(pair: tuple[Episode, Episode]) -> Found:
        (head, ours), (other_head, theirs) = (shown[id(episode)] for episode in pair)
        if ours is not None and theirs is not None:
            if head != other_head:  # as when a simulated user opens each in other words
                head, ours, theirs = "", head + ours, other_head + theirs
            both = [
                f"{head}<attempt_A>\n{a}</attempt_A>\n<attempt_B>\n{b}</attempt_B>\n\n{question}"
                for a, b in ((ours, theirs), (theirs, ours))
            ]
            as_a, as_b = await client.chances(both, "A", "B")
            if as_a is not None and as_b is not None:
                return pair[0], verdict((as_a + 1 - as_b) / 2, against=pair[1].id)
        return pair[0], undecided(against=pair[1].id)

    return await client.each(compare, pairs)


def _pairs(
    client: JudgeClient, episodes: Sequence[Episode], opponents: int
) -> Iterator[tuple[Episode, Episode]]:
    """Seat each group in a ring, and pair every episode with its nearest neighbours."""
    groups = defaultdict[object, list[Episode]](list)
    for episode in episodes:
        if episode.steps and episode.status != "failed":
            groups[id(episode) if episode.group is None else episode.group].append(episode)
    for group in groups.values():
        if len(group) == 1:
            client.note("have no other in their group to be compared with", group[0])
        elif len({episode.id for episode in group} - {None}) < len(group):
            raise InputError(
                f"preference needs an id of its own on each episode of {group[0].group}"
            )
        for (i, first), (j, second) in combinations(enumerate(group), 2):
            if len(group) <= opponents + 1 or min(j - i, len(group) - j + i) <= opponents // 2:
                yield first, second
