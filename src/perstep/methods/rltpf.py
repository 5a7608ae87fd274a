"""RLTPF: pairs and SFT examples from a prover's grades."""

from perstep import Data, Episode, SFTExample
from perstep.core import excerpt, played, signal
from perstep.transforms import make_pairs


def graded_pairs(episodes: list[Episode], *, graded_by: str = "rubric") -> Data:
    """Prefer each task's best episode to its worst, and imitate all that are graded above 0."""
    good = [SFTExample(excerpt(e)) for e in played(episodes) if (signal(e, graded_by) or 0) > 0]
    return Data(episodes, good, make_pairs(episodes, score=graded_by).pairs)
