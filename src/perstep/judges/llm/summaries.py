"""A running summary of an episode, which a judge reads in place of all its earlier steps."""

from collections.abc import Sequence

from perstep.core.data import Data, SFTExample
from perstep.core.episode import Episode, Message, Step, text_of
from perstep.core.excerpts import exchange
from perstep.core.prompts import prompt_text
from perstep.core.steps import seen_messages, strip_reasoning
from perstep.judges.llm.client import JudgeClient, judge_messages
from perstep.judges.llm.render import Block, opening
from perstep.judges.llm.windows import abridged, joined
from perstep.models.base import Model
from perstep.models.concurrent import wait_for

SUMMARY = "running_summary"  # in a step's meta: its `prompt` and its `text`


SUMMARISER = "summariser"  # the recipe's model


def summarised(episodes: Sequence[Episode], client: JudgeClient) -> list[Episode]:
    """Return copies whose steps have as their context the task, a summary and the latest result.

    Lee et al. 2025, PRInTS. From a summary that could not be had, the steps keep their history.
    """

    async def one(episode: Episode) -> Episode:
        steps, summary = list(episode.steps), ""
        task = episode.messages or next((step.context or [] for step in steps), [])
        for place, (before, step) in enumerate(zip(episode.steps, episode.steps[1:], strict=False)):
            prompt = _prompt(client, episode, summary, before)
            said = text_of(await client.reply(prompt))
            if not (summary := strip_reasoning(said).strip()):
                client.note("were left without a summary of some steps", episode)
                break
            told = {"role": "user", "content": f"So far: {summary}"}
            changes = {
                "context": [*task, told, *seen_messages(before)],
                "meta": step.meta | {SUMMARY: {"prompt": prompt, "text": summary}},
            }
            steps[place + 1] = step.model_copy(update=changes)
        return episode.model_copy(update={"steps": steps})

    made = wait_for(client.each(one, episodes))
    client.report(episodes, [])
    return made


def _prompt(client: JudgeClient, episode: Episode, summary: str, step: Step) -> list[Message]:
    news = [Block("action", step.text), Block("result", text_of(seen_messages(step)))]
    whole = [*opening(episode), Block("summary", summary), *news]
    if (
        shown := abridged(whole, client.room(prompt_text("summaries.question")), client.chat.count)
    ) != whole:
        client.note("had a step shortened to be summarised", episode)
    return judge_messages(f"{joined(shown)}\n{prompt_text('summaries.question')}")


def summaries(episodes: list[Episode], chat: Model) -> Data:
    """Put a teacher's running summary in place of each step's history, and teach writing those."""
    made, examples = summarised(episodes, JudgeClient(chat, "summaries", judge_tokens=128)), []
    for episode in made:
        for said in (step.meta.pop(SUMMARY) for step in episode.steps if SUMMARY in step.meta):
            example = exchange(episode, said["prompt"], said["text"])
            examples.append(SFTExample(example, model=SUMMARISER))
    return Data(made, examples)
