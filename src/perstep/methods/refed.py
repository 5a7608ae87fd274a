"""Reference-Level Feedback: new SFT examples after the pattern of good ones."""

import asyncio
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from perstep import Data, Episode, Model, SFTExample, text_of
from perstep.core import Decision, Message, Metrics, decisions, exchange, prompt_text
from perstep.envs import words
from perstep.judges import Block, JudgeClient
from perstep.models import wait_for


def like_the_seeds(
    data: Data, chat: Model, *, variants: Annotated[int, Field(ge=1)] = 10
) -> tuple[Data, Metrics]:
    """Write `variants` new exchanges for each imitated first turn. Reference-Level Feedback.

    What makes a seed's request and reply good is asked once. The first answer guides each new
    request, and the second the revision of its reply. Neither is in an example.
    """
    client = JudgeClient(chat, "like_the_seeds")
    firsts = (next(decisions(e.episode)) for e in data.examples if any(e.step_weights[:1]))
    seeds = [seed for seed in firsts if seed.ends_turn]
    written = wait_for(client.each(lambda seed: _variants(client, seed, variants), seeds))
    examples = [SFTExample(made) for some in written for made in some]
    client.report(data.episodes, [])
    return replace(data, examples=data.examples + examples), {
        "seeds": len(seeds),
        "lost": len(seeds) * variants - len(examples),
    }


async def _variants(client: JudgeClient, seed: Decision, count: int) -> list[Episode]:
    """A request that repeats another, or whose reply could not be had, is left out."""
    system = [message for message in seed.prompt if message.get("role") == "system"]
    asked = text_of([message for message in seed.prompt if message not in system])

    async def ask(question: str, draw: int | None = None, **shown: str) -> str:
        blocks = "".join(str(Block(tag, text)) for tag, text in shown.items())
        return words(await client.reply([_user(blocks + question)], draw) or {})

    async def answered(request: str) -> list[Episode]:
        prompt = [*system, _user(request)]
        draft = words(await client.reply(prompt) or {})
        reply = draft and await ask(
            prompt_text("refed.improve"), request=request, reply=draft, advice=on_reply
        )
        return [exchange(seed.episode, prompt, reply)] if reply else []

    on_request, on_reply = await asyncio.gather(
        ask(prompt_text("refed.merits").format("request"), request=asked),
        ask(prompt_text("refed.merits").format("reply"), request=asked, reply=seed.step.text),
    )
    if not (on_request and on_reply):
        return []
    requests = await asyncio.gather(
        *(
            ask(prompt_text("refed.request").format(n + 1), n, example=asked, advice=on_request)
            for n in range(count)
        )
    )
    new = (request for request in dict.fromkeys(requests) if request not in ("", asked))
    return [made for some in await asyncio.gather(*map(answered, new)) for made in some]


def _user(text: str) -> Message:
    return {"role": "user", "content": text}
