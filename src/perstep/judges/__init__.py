"""Feedback on steps."""

JUDGES: dict[str, str] = {}
