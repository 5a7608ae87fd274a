"""The functions that `import perstep` offers. Torch is imported only once a model is needed."""

from perstep.api.live import run, train
from perstep.api.logs import assign_credit, read, write

__all__ = ["assign_credit", "read", "run", "train", "write"]
