"""The critic of PPO: a judge that reads the value head on the policy's own hidden states."""

from collections.abc import Iterator
from itertools import islice

from perstep.core.episode import Episode, Feedback, Step
from perstep.engine.core import Engine
from perstep.models.reward_inputs import VALUE_SOURCE, ValueLevel, value_request


def value(
    episodes: list[Episode], engine: Engine, *, value_level: ValueLevel = "turn"
) -> Iterator[tuple[Episode | Step, Feedback]]:
    """Give the value at the end of each step's context, as the value after what came before it.

    At the level of tokens, each step also gets the value before each of its own.
    """
    asked = [
        (episode.steps[t - 1] if t else episode, step, value_request(step.tokens, value_level))
        for episode in episodes
        if episode.status != "failed"
        for t, step in enumerate(episode.steps)
        if step.tokens
    ]
    values = iter(engine.scorer.values([request for *_, request in asked]).tolist())
    for before, step, request in asked:
        row = list(islice(values, len(request.action)))
        yield before, Feedback(source=VALUE_SOURCE, kind="value", score=row[0])
        if value_level == "token":
            yield step, Feedback(source=VALUE_SOURCE, kind="value", meta={"values": row})
