"""SWE-World: a model that learns what the environment will do."""

from collections.abc import Iterator, Sequence

from perstep import Data, Episode, SFTExample, text_of
from perstep.core import Message, exchange, played, seen_messages
from perstep.envs import CONTINUES, FAILED, SUCCEEDED, Story

WORLD = "world"  # the recipe's model


def world_lessons(episodes: list[Episode]) -> Data:
    """Make SFT examples for the model `world`: whether an action ends the task, or its result."""
    examples = [
        SFTExample(exchange(episode, prompt, reply), model=WORLD)
        for episode in played(episodes)
        for prompt, reply in _happenings(episode)
    ]
    return Data(episodes, examples)


def _happenings(episode: Episode) -> Iterator[tuple[Sequence[Message], str]]:
    for step, story in list(zip(episode.steps, Story.of(episode), strict=True))[episode.shared :]:
        if step is not episode.steps[-1] or episode.status != "done":
            if result := text_of(seen_messages(step)):
                yield from ((story.asking_status, CONTINUES), (story.asking_result, result))
        elif episode.success is not None:
            yield story.asking_status, SUCCEEDED if episode.success else FAILED
