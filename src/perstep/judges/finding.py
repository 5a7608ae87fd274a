"""The feedback that says what went wrong, in the shape that blame reads."""

from typing import Any, TypeAlias

from perstep.core.episode import Episode, Feedback, Step, canonical

Found: TypeAlias = tuple[Episode | Step, Feedback]

FAULT = -1.0
"""The score of what is enough to fail an episode."""

DOUBT = -0.25
"""The score of what is amiss, but often does no harm."""

NOTE = 0.0
"""The score of what is probably harmless. It is blamed only if nothing else is found."""

USERS_TURN = "user's turn"

_LONGEST = 400


def finding(
    score: float, cause: str, why: str, evidence: str, tool: str | None = None, **fields: Any
) -> Feedback:
    """Return feedback whose `meta` names a `cause`, by which findings are counted."""
    meta = {"cause": cause, "evidence": evidence} | ({"tool": tool} if tool else {})
    return Feedback(source="", score=score, text=why, meta=meta, **fields)


def quote(value: Any) -> str:
    """Return a value as text for evidence. A long one ends in an ellipsis."""
    text = canonical(value)
    return text[:_LONGEST] + "…" * (len(text) > _LONGEST)
