"""Train, steer and evaluate multi-turn LLM agents from feedback on each step."""

from perstep.api import (
    assign_credit,
    compare,
    judge,
    optimize,
    push,
    read,
    run,
    steer,
    token_loss,
    train,
    write,
)
from perstep.core.data import Data, PreferencePair, SFTExample
from perstep.core.episode import Episode, Feedback, Step, text_of
from perstep.core.errors import InputError
from perstep.core.protocols import Action, Env, Judge
from perstep.core.steps import calls, contexts
from perstep.judges.llm.template import llm_judge
from perstep.models.base import Model, Policy, Request
from perstep.rollout.branches import Branch
from perstep.rollout.guidance import guide
from perstep.rollout.play import RefusedError

__all__ = [
    "Action",
    "Branch",
    "Data",
    "Env",
    "Episode",
    "Feedback",
    "InputError",
    "Judge",
    "Model",
    "Policy",
    "PreferencePair",
    "RefusedError",
    "Request",
    "SFTExample",
    "Step",
    "assign_credit",
    "calls",
    "compare",
    "contexts",
    "guide",
    "judge",
    "llm_judge",
    "optimize",
    "push",
    "read",
    "run",
    "steer",
    "text_of",
    "token_loss",
    "train",
    "write",
]
