"""What a teacher is told about a step, and the student is not. This needs no torch."""

from perstep.core.comments import notes
from perstep.core.episode import Episode
from perstep.core.steps import Names


def commented(episodes: list[Episode], *, comments: Names = ()) -> list[Episode]:
    """Keep the episodes that have words on some step."""
    return [episode for episode in episodes if any(notes(episode, comments))]
