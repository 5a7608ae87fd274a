"""Feedback on steps."""

RULES = ("reference", "trials", "errors", "loops")
"""The judges that need no model, the most telling first."""

JUDGES: dict[str, str] = {name: f"perstep.judges.{name}:{name}" for name in RULES}
