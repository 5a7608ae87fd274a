"""RLRF: improving the best of several actions from a judge's words."""

from typing import Annotated

from pydantic import Field

from perstep import Episode, Feedback, Step
from perstep.core import (
    Decision,
    Message,
    Metrics,
    Names,
    Parent,
    action_key,
    action_message,
    feedback_on,
    listed,
)
from perstep.engine import Engine
from perstep.judges import JudgeClient, rewritten
from perstep.models import LocalModel, wait_for
from perstep.transforms import families


def refined(
    episodes: list[Episode],
    engine: Engine,
    *,
    sibling_value: Names = "principles",
    refine_below: float = 1.0,
    refine_tokens: Annotated[int, Field(ge=16)] | None = None,
) -> tuple[list[Episode], Metrics]:
    """Where the best action at a prompt falls short, let the policy rewrite it from its critique.

    Each rewrite is added as a branch of one step that was never executed, for a judge to rate.
    """
    client = JudgeClient(LocalModel(engine), "refined", judge_tokens=refine_tokens)
    best = [family[0] for family in families(episodes, sibling_value)]
    weak = [sibling.decision for sibling in best if sibling.value < refine_below]

    async def refine(decision: Decision) -> Message | None:
        words = _words(decision, sibling_value)
        return await rewritten(client, decision.episode, decision.place, words) if words else None

    made = [
        _branch(decision, action)
        for decision, action in zip(weak, wait_for(client.each(refine, weak)), strict=True)
        if action and action_key(action) != action_key(action_message(decision.step))
    ]
    client.report(episodes, [])
    return episodes + made, {"rewrites": len(made), "unwritten": len(weak) - len(made)}


def _words(decision: Decision, sources: Names) -> list[Feedback]:
    return [f for f in feedback_on(decision) if f.text and f.source in listed(sources)]


def _branch(decision: Decision, action: Message) -> Episode:
    """One that replaces a last step has ended as its parent did, with no known outcome."""
    episode, place = decision.episode, decision.place
    asked = decision.step.model_dump(include={"state", "agent", "context", "tools", "continues"})
    changes = {
        "id": f"{episode.id}/refined/{place}",
        "parent": Parent(episode=str(episode.id), shared=place),
        "steps": [*episode.steps[:place], Step(action=action, **asked)],
        "status": episode.status if place + 1 == len(episode.steps) else "open",
        "feedback": [],
    }
    return episode.model_copy(update=changes | dict.fromkeys(["outcome", "success", "reason"]))
