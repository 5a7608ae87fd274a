"""A memory of lessons, each recalled in states like the one in which it was learned."""

from typing import Annotated

from pydantic import Field

from perstep.core.prompts import prompt_text
from perstep.core.settings import Count, Lesson
from perstep.core.steps import contexts
from perstep.judges.llm.evidence import failures, faults, traces
from perstep.optimize.study import Study, helps
from perstep.rollout.guidance import situation


def remember(
    study: Study, *, recalled: Count = 2, likeness: Annotated[float, Field(ge=0, le=1)] = 0.5
) -> None:
    """Write a lesson on each failure's first fault, or else on its last step.

    A lesson is admitted only if it improves the batch that it came from, and then `helps` on the
    validation tasks, compared with the memory without it.
    """
    memory = study.validate(study.original)
    while True:
        played = study.play(memory.guidance, tasks := study.batch())
        for episode in failures(played):
            place = min(faults(episode), default=len(episode.steps) - 1)
            until = episode.model_copy(update={"steps": episode.steps[: place + 1]})
            if not (text := study.rewriter.ask(prompt_text("remember.lesson"), traces([until]))):
                continue
            lesson = Lesson(state=situation(list(contexts(episode))[place]), text=text)
            if lesson in memory.guidance.lessons:
                continue
            lessons = (*memory.guidance.lessons, lesson)
            changes = {"lessons": lessons, "recalled": recalled, "likeness": likeness}
            if study.improves(trial := memory.guidance.model_copy(update=changes), tasks, played):
                candidate = study.validate(trial, memory)
                if helps(candidate.scores - memory.scores):
                    memory = candidate
                    break
                study.pool.remove(candidate)
