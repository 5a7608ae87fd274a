"""Judges that ask a language model."""

_MODULES = {
    "hindsight": "hindsight principles",
    "first_error": "first_error root_cause",
    "stepwise": "stepwise stand_in critique",
    "rubric": "rubric aftermath",
    "preference": "preference",
    "investigator": "investigator",
    "induced": "induced",
    "rewriting": "rewrite",
    "panel": "panel",
    "qualifying": "qualified_rubric",
    "formalising": "autoformal",
}

JUDGES: dict[str, str] = {
    name: f"perstep.judges.llm.{module}:{name}"
    for module, names in _MODULES.items()
    for name in names.split()
}
