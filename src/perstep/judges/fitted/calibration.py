"""Turning any judge's scores into probabilities."""

from collections.abc import Iterator, Sequence

from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from perstep.core.episode import Episode, Feedback, Step
from perstep.core.errors import InputError
from perstep.core.loading import Location
from perstep.core.steps import LABELS, Names, signal
from perstep.judges.finding import Found
from perstep.judges.fitted.examples import crossed, label, labelled, require_both
from perstep.judges.gaps import steps_of, unscored


def calibrated(
    episodes: list[Episode],
    *,
    calibrate: str,
    examples: Location | None = None,
    labels: Names = LABELS,
) -> Iterator[Found]:
    """Score 2 p - 1, where p = sigmoid(a x + b) is the chance that a step scored x is good.

    Platt 1999. x is the signal named by `calibrate`, and p is also kept as `meta["probability"]`.
    """
    known = labelled(episodes, examples, labels)
    if not _scored(known, calibrate):
        raise InputError(f"no labelled step has a score from {calibrate!r}: run that judge first")
    for others, members in crossed(known, episodes):
        pairs = [
            (x, y) for s, x in _scored(others, calibrate) if (y := label(s, labels)) is not None
        ]
        good = [y for _, y in pairs]
        require_both(good)
        curve = make_pipeline(StandardScaler(), LogisticRegression(C=10))
        curve.fit([[x] for x, _ in pairs], good)
        scores = [(s, x) for s in steps_of(members) if (x := signal(s, calibrate)) is not None]
        chances = curve.predict_proba([[x] for _, x in scores])[:, 1].tolist() if scores else []
        for (step, _), p in zip(scores, chances, strict=True):
            yield step, Feedback(source="", score=2 * p - 1, meta={"probability": p})
    lacking = (step for step in steps_of(episodes) if signal(step, calibrate) is None)
    yield from unscored(lacking, "calibrated", f"they have none from {calibrate}")


def _scored(episodes: Sequence[Episode], name: str) -> list[tuple[Step, float]]:
    steps = (step for episode in episodes for step in episode.own_steps)
    return [(step, x) for step in steps if (x := signal(step, name)) is not None]
