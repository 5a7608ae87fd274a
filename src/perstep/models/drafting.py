"""The starting policy's answers to prompts, for methods that make their own data from them."""

from collections.abc import Iterable, Sequence

from perstep.core.decision import decisions
from perstep.core.episode import Episode, Message, Step, Tool, canonical
from perstep.core.errors import log
from perstep.core.protocols import ContextOverflowError
from perstep.core.seeds import prompt_seed
from perstep.core.settings import PolicySettings
from perstep.engine.core import Engine
from perstep.models.base import Policy
from perstep.models.concurrent import ask_each
from perstep.models.local import LocalModel


def openings(episodes: Iterable[Episode]) -> list[Episode]:
    """Return each distinct first prompt, as an open episode with no steps."""
    found: dict[str, Episode] = {}
    for episode in episodes:
        first = next(decisions(episode), None)
        prompt, tools = (first.prompt, first.tools) if first else (episode.messages, episode.tools)
        if prompt:
            named = episode.model_dump(include={"id", "task", "group"})
            opening = Episode(**named, messages=prompt, tools=tools, steps=[], status="open")
            found.setdefault(canonical([prompt, tools]), opening)
    return list(found.values())


def drafts(engine: Engine, prompts: Sequence[Episode], draw: int = 0) -> list[Episode | None]:
    """Return each prompt with one step, sampled as the run samples, or None if it has no room."""
    chosen = engine.settings.model_dump(include=set(PolicySettings.model_fields))
    policy = LocalModel(engine, PolicySettings(**chosen))

    async def answer(prompt: Episode) -> Step | None:
        return await sample_reply(policy, prompt_seed(prompt, draw), prompt.messages, prompt.tools)

    engine.sampler.reset()  # what it has cached is of other weights, both before and after
    with engine.at_start():
        steps = ask_each(answer, prompts, "Answering prompts")
    engine.sampler.reset()
    if lost := steps.count(None):
        log.warning("%d prompts were left out: they leave the model no room to answer.", lost)
    answered = zip(prompts, steps, strict=True)
    return [p.model_copy(update={"steps": [step]}) if step else None for p, step in answered]


async def sample_reply(
    policy: Policy, seed: int, prompt: list[Message], tools: list[Tool]
) -> Step | None:
    """Return one reply to a prompt, or None if the prompt leaves the policy no room."""
    try:
        with policy.conversation(seed) as act:
            return await act(prompt, tools, None)
    except ContextOverflowError:
        return None
