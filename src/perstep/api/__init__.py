"""The functions that `import perstep` offers. Torch is imported only once a model is needed."""

from perstep.api.comparing import compare
from perstep.api.judging import judge_log as judge
from perstep.api.logs import assign_credit, read, write
from perstep.api.losses import token_loss
from perstep.api.optimizing import optimize
from perstep.api.publishing import push
from perstep.api.running import run
from perstep.api.steering import steer
from perstep.api.training import train

__all__ = [
    "assign_credit",
    "compare",
    "judge",
    "optimize",
    "push",
    "read",
    "run",
    "steer",
    "token_loss",
    "train",
    "write",
]
