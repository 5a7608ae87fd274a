"""Judges that read a trained reward model."""

JUDGES: dict[str, str] = {}
