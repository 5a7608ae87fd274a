"""Judges that ask a language model."""

JUDGES: dict[str, str] = {}
