"""The judge that turns what was said of a step into a corrected step."""

import asyncio
from collections.abc import Sequence

from perstep.core.episode import Episode, Feedback, Message, Step, canonical, text_of
from perstep.core.prompts import prompt_text
from perstep.core.ratings import Rater
from perstep.core.steps import action_key, action_message, calls
from perstep.judges.finding import Found
from perstep.judges.llm.answers import enclosed, undecided
from perstep.judges.llm.client import JudgeClient, judge_messages, with_client
from perstep.judges.llm.long_episodes import up_to
from perstep.judges.llm.render import Block
from perstep.judges.llm.rubric import episode_record
from perstep.models import tools as tool_text


@with_client
async def rewrite(episodes: list[Episode], client: JudgeClient) -> list[Found]:
    """Give an `edit` to each step that was faulted in words, and that has no correction yet."""
    return await client.over(episodes, lambda episode: rewrites(client, episode))


def complaints(step: Step) -> list[Feedback]:
    """Return the words against an action that is rated wrong, or the comments on an unrated one."""
    verdict = Rater().own(step)
    if not step.train or (verdict and (verdict.good or verdict.edits)):
        return []
    said = (f for f in step.feedback if f.text and f.target == "action" and f.kind != "value")
    return [f for f in said if f.score is None or f.score < 0]


async def rewrites(client: JudgeClient, episode: Episode) -> list[Found]:
    """Rewrite each own step that has `complaints`. One that comes back the same gets no edit."""
    own = enumerate(episode.own_steps, episode.shared)
    faulted = [(place, said) for place, step in own if (said := complaints(step))]
    written = await asyncio.gather(*(rewritten(client, episode, *one) for one in faulted))
    found: list[Found] = []
    for (place, _), edit in zip(faulted, written, strict=True):
        step = episode.steps[place]
        if edit is None:
            found.append((step, undecided()))
        elif action_key(edit) == action_key(action_message(step)):
            client.note("have a step that was rewritten with no change", episode)
        else:
            found.append((step, Feedback(source="", edit=edit if calls(edit) else text_of(edit))))
    return found


async def rewritten(
    client: JudgeClient, episode: Episode, place: int, said: Sequence[Feedback]
) -> Message | None:
    """Return a better action for a step, or None if the reply held none or was cut short.

    The writer is shown nothing that came after the action, which the agent could not have known.
    """
    step, so_far = episode.steps[place], up_to(episode, place)
    tools = episode.tools if step.tools is None else step.tools
    has_tools = bool(tools) or any(map(calls, so_far.steps))
    question = client.question(
        prompt_text("rewrite.question"),
        prompt_text("rewrite.form") + prompt_text("rewrite.calling") * has_tools,
    )
    after = [Block("schemas", canonical(tools))] * bool(tools)
    after += [Block("comment", _comment(feedback, step), place) for feedback in said]
    if (record := await episode_record(client, so_far, question, after=after)) is None:
        return None
    reply = text_of(await client.reply(judge_messages(f"{record}\n{question}")))
    if not (text := (enclosed(reply, "rewrite") or "").strip()):
        return None
    if "&lt;" not in step.text:
        text = text.replace("&lt;", "<")
    return (
        tool_text.parse(text, f"edit_{place}_") if has_tools else action_message(Step(action=text))
    )


def _comment(feedback: Feedback, step: Step) -> str:
    about = f"On the words {step.text[slice(*feedback.span)]!r}: " if feedback.span else ""
    return f"{about}{feedback.text}\n{feedback.meta.get('evidence', '')}".strip()
