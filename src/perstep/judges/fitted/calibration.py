"""Turning any judge's scores into probabilities."""

from collections.abc import Iterator, Sequence

from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from perstep.episode import Episode, Feedback, Step
from perstep.errors import InputError, log
from perstep.judges.fitted.examples import crossed, label, labelled, require_both
from perstep.judges.writes import patterns
from perstep.parts import Location
from perstep.steps import signal


def calibrated(
    episodes: list[Episode],
    *,
    calibrate: str,
    examples: Location | None = None,
    labels: str | Sequence[str] = ("human", "label"),
) -> Iterator[tuple[Step, Feedback]]:
    """Score 2 p - 1, where p = sigmoid(a x + b) is the chance that a step scored x is good.

    Platt 1999. x is the signal named by `calibrate`, and p is also kept as `meta["probability"]`.
    """
    sources, lacking = patterns(labels), 0
    known = labelled(episodes, examples and str(examples), sources)
    if not _scored(known, calibrate):
        raise InputError(f"no labelled step has a score from {calibrate!r}: run that judge first")
    for others, members in crossed(known, episodes):
        pairs = [
            (x, y) for s, x in _scored(others, calibrate) if (y := label(s, sources)) is not None
        ]
        good = [y for _, y in pairs]
        require_both(good)
        curve = make_pipeline(StandardScaler(), LogisticRegression(C=10))
        curve.fit([[x] for x, _ in pairs], good)
        scores = [(step, signal(step, calibrate)) for e in members for step in e.steps]
        chances = iter(curve.predict_proba([[x or 0.0] for _, x in scores])[:, 1] if scores else ())
        for (step, x), p in zip(scores, map(float, chances), strict=True):
            lacking += x is None
            found = {} if x is None else {"score": 2 * p - 1, "meta": {"probability": p}}
            yield step, Feedback.model_validate({"source": ""} | found)
    if lacking:
        log.warning("calibrated: %d steps have no score from %s, and get none.", lacking, calibrate)


def _scored(episodes: Sequence[Episode], name: str) -> list[tuple[Step, float]]:
    steps = (step for episode in episodes for step in episode.own_steps)
    return [(step, x) for step in steps if (x := signal(step, name)) is not None]
