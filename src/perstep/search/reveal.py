"""Keeping the environment's verdicts from a search, and putting the two records together again."""

from collections.abc import Collection
from typing import TypeVar

from perstep.core.episode import Episode, Step
from perstep.rollout.branches import copy_of
from perstep.rollout.play import ADVICE
from perstep.search.core import Reveal

_Judged = TypeVar("_Judged", Episode, Step)

WRITTEN_BY = "written_by"  # in a step's meta, if the policy did not write it
_POLICY_META = {ADVICE, WRITTEN_BY, "given_tokens", "usage", "finish_reason"}  # none is a verdict


def blind(episode: Episode, reveal: Reveal) -> Episode:
    """Return a copy with only what the policy saw and did, and what may be revealed."""
    hidden = {} if reveal == "outcome" else {"outcome": None, "success": None, "reference": None}
    said = {"feedback": list(episode.feedback) * (reveal != "nothing")}
    meta = {"meta": dict(episode.meta) if reveal == "outcome" else {}}
    steps = {"steps": [blind_step(step, reveal) for step in episode.steps]}
    return episode.model_copy(update=hidden | said | meta | steps)


def blind_step(step: Step, reveal: Reveal, notes: Collection[str] = ()) -> Step:
    """`notes` are further keys of `meta` that did not come from the environment."""
    if reveal != "nothing":
        return copy_of(step)
    meta = {key: value for key, value in step.meta.items() if key in _POLICY_META or key in notes}
    return step.model_copy(update={"reward": 0.0, "feedback": [], "meta": meta})


def annotated(record: _Judged, seen: _Judged) -> _Judged:
    """Return a copy of `record` with the feedback and `meta` that were added to `seen`."""
    added = [entry for entry in seen.feedback if entry not in record.feedback]
    changes = {"feedback": record.feedback + added, "meta": record.meta | seen.meta}
    return record.model_copy(update=changes)
