"""The judge that asks a world model how an episode would be scored."""

from collections.abc import Iterator

from perstep.core.episode import Episode, Feedback
from perstep.core.errors import log
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.envs.simulated import FAILED, SUCCEEDED, Story
from perstep.judges.finding import Found
from perstep.models.base import Model
from perstep.models.concurrent import gather_each


async def world_outcome(episodes: list[Episode], chat: Model) -> Iterator[Found]:
    """Score an episode by P(succeeded) - P(failed) after its last action. SWE-World's selection."""

    async def ask(episode: Episode) -> Feedback:
        *_, story = Story.of(episode)
        try:
            [odds] = await chat.probabilities([story.asking_status], (SUCCEEDED, FAILED))
        except (ContextOverflowError, ModelError) as error:
            return Feedback(source="", meta={"missing": str(error)})
        if not odds or not sum(odds):
            return Feedback(source="", meta={"missing": "the model gave neither answer"})
        return Feedback(source="", score=(odds[0] - odds[1]) / sum(odds))

    played = [episode for episode in episodes if episode.steps]
    verdicts = await gather_each(ask, played, "Forecasting outcomes")
    if lost := [said.meta["missing"] for said in verdicts if said.score is None]:
        log.warning("world_outcome gave no score to %d episodes: %s.", len(lost), lost[0])
    return zip(played, verdicts, strict=True)
