"""Feedback on steps."""

from perstep.judges import fitted, learned, llm, measured

RULES = ("reference", "trials", "errors", "loops")
"""The judges that `blame` always asks, the most telling first. They need no model."""

STEERING = ("syntax", "remedies")
"""Rules whose words tell a model how to do better."""

JUDGES: dict[str, str] = (
    {name: f"perstep.judges.{name}:{name}" for name in (*RULES, *STEERING)}
    | llm.JUDGES
    | measured.JUDGES
    | learned.JUDGES
    | fitted.JUDGES
    | {"coped": "perstep.search.routing:coped"}
)
