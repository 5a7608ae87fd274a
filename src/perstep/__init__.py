"""Train, steer and evaluate multi-turn LLM agents from feedback on each step."""

from perstep.api import assign_credit, judge, optimize, read, run, steer, train, write
from perstep.episode import Episode, Feedback, Step
from perstep.errors import InputError
from perstep.rollout.guidance import guide
from perstep.rollout.play import RefusedError

__all__ = [
    "Episode",
    "Feedback",
    "InputError",
    "RefusedError",
    "Step",
    "assign_credit",
    "guide",
    "judge",
    "optimize",
    "read",
    "run",
    "steer",
    "train",
    "write",
]
