"""A model states each step in logic, and a solver decides it."""

from typing import Annotated

from pydantic import Field

from perstep.core.episode import Episode, Feedback, text_of
from perstep.core.prompts import prompt_text
from perstep.judges.finding import FAULT, NOTE, Found
from perstep.judges.llm.answers import enclosed, undecided, verdict
from perstep.judges.llm.client import JudgeClient, judge_messages, with_client
from perstep.judges.llm.long_episodes import up_to
from perstep.judges.llm.rubric import episode_record


@with_client
async def autoformal(
    episodes: list[Episode], client: JudgeClient, *, formal_retries: Annotated[int, Field(ge=0)] = 3
) -> list[Found]:
    """Call a step proved (1) or not (-1), and an episode proved if all that it concludes is.

    Leang et al. 2025, TP-as-a-Judge. A script that does not run is sent back with the error.
    """
    from perstep.judges.measured.formal.solver import Facts, new_context  # which needs Z3

    facts, question = (
        Facts(new_context()),
        client.question(prompt_text("autoformal.question"), prompt_text("autoformal.form")),
    )

    async def decided(so_far: Episode) -> Feedback:
        if (record := await episode_record(client, so_far, question, replies=2)) is None:
            return undecided()
        messages = judge_messages(f"{record}\n{question}")
        for tries in range(1, formal_retries + 2):
            if not (reply := await client.reply(messages)):
                break
            script = enclosed(text_of(reply), "smt")
            if script is not None and not script.strip():
                return verdict(NOTE, tries=tries)
            try:
                if facts.follows(script or ""):
                    return verdict(1.0, script=script, tries=tries)
                return verdict(FAULT, "This does not follow.", script=script, tries=tries)
            except ValueError as error:
                messages = [
                    messages[0],
                    reply,
                    {"role": "user", "content": prompt_text("autoformal.again").format(error)},
                ]
        return undecided()

    async def judge(episode: Episode) -> list[Found]:
        found: list[Found] = []
        for place, step in enumerate(episode.own_steps, episode.shared):
            found.append((step, await decided(up_to(episode, place))))
        scores = [said.score for _, said in found]
        whole = FAULT if FAULT in scores else float(any(scores))
        return [*found, (episode, undecided() if whole >= 0 and None in scores else verdict(whole))]

    return await client.over(episodes, judge)
