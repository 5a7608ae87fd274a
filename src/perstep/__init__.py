"""Train, steer and evaluate multi-turn LLM agents from feedback on each step."""

from perstep.api import assign_credit, judge, optimize, read, run, steer, token_loss, train, write
from perstep.core.episode import Episode, Feedback, Step, text_of
from perstep.core.errors import InputError
from perstep.core.steps import calls, contexts
from perstep.rollout.branches import Branch
from perstep.rollout.guidance import guide
from perstep.rollout.play import RefusedError

__all__ = [
    "Branch",
    "Episode",
    "Feedback",
    "InputError",
    "RefusedError",
    "Step",
    "assign_credit",
    "calls",
    "contexts",
    "guide",
    "judge",
    "optimize",
    "read",
    "run",
    "steer",
    "text_of",
    "token_loss",
    "train",
    "write",
]
