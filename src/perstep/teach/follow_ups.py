"""Learning from what users said next, with nobody asked for a rating. ReSpect."""

from collections.abc import Iterator

from perstep.core.episode import Episode
from perstep.core.protocols import Chat
from perstep.core.steps import LABELS, Names, rating
from perstep.judges.finding import Found
from perstep.judges.measured.users import reaction
from perstep.transforms.lessons import imitated


def retrospection(episodes: list[Episode], chat: Chat) -> Iterator[Found]:
    """`reaction`, rounded to 1, 0 or -1, so that a faint lean is neither praise nor blame."""
    for step, found in reaction(episodes, chat):
        score = None if found.score is None else float(round(found.score))
        yield step, found.model_copy(update={"score": score})


def approved(episodes: list[Episode], *, labels: Names = LABELS) -> list[Episode]:
    """Imitate the steps that are rated above 0, and no others, however their episode ended."""
    return [
        imitated(episode, [float((rating(step, labels) or 0) > 0) for step in episode.steps])
        if episode.status != "failed"
        else episode
        for episode in episodes
    ]
