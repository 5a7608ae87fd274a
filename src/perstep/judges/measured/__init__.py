"""Judges that measure a step: by rollouts, by likelihoods, or by a rule."""

_MODULES = {
    "formal.judge": "formal",
}

JUDGES: dict[str, str] = {
    name: f"{__name__}.{module}:{name}"
    for module, names in _MODULES.items()
    for name in names.split()
}
