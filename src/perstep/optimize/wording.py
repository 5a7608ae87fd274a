"""Guidance as one text, to compare candidates by or to show to the rewriter."""

from collections.abc import Iterable, Sequence

import numpy as np

from perstep.core.settings import Guidance
from perstep.evaluate.intervals import Floats
from perstep.judges.llm.render import Block
from perstep.optimize.study import Candidate
from perstep.rollout.guidance import likeness


def wording(guidance: Guidance) -> str:
    """Return the prompt, and then each tool's description."""
    tools = (f"{name}: {text}" for name, text in guidance.tools.items())
    return "\n".join([guidance.instructions, *tools])


def likenesses(rows: Sequence[str], columns: Sequence[str]) -> Floats:
    """Return the `likeness` of each row's text to each column's."""
    return np.array([[likeness(a, b) for b in columns] for a in rows]).reshape(len(rows), -1)


def history(candidates: Iterable[Candidate]) -> list[Block]:
    """Return earlier prompts, each with its score."""
    return [
        Block("earlier_prompt", f"{wording(c.guidance)}\n(It scored {c.score:.3g}.)")
        for c in candidates
    ]
