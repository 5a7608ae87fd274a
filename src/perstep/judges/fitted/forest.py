"""A step classifier that needs no language model: a random forest over cheap features."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.linear_model import Ridge

from perstep.core.console import progress
from perstep.core.episode import Episode, Feedback, Step
from perstep.core.errors import InputError, log
from perstep.core.holdout import lot
from perstep.core.loading import Location
from perstep.core.registry import JUDGES
from perstep.core.steps import LABELS, Names, listed
from perstep.judges.fitted import features
from perstep.judges.fitted.examples import FOLDS, crossed, label, labelled, require_both


class _Row(NamedTuple):
    step: Step
    fold: int
    features: dict[str, float]


def forest(
    episodes: list[Episode],
    *,
    examples: Location | None = None,
    labels: Names = LABELS,
    inputs: Names = (),
    in_hindsight: bool = True,
) -> Iterator[tuple[Step, Feedback]]:
    """Score 2 P(good) - 1, from a step's words, shape, novelty and the signals named in `inputs`.

    With `in_hindsight`, a step of an ended episode also shows the steps left, and the outcome.
    """
    signals = listed(inputs)
    known = labelled(episodes, examples, labels)
    sets = list(crossed(known, episodes))
    with progress("Fitting", len(sets)) as advance:
        for others, members in sets:
            rows = [
                r for r in _rows(others, signals, own=True) if label(r.step, labels) is not None
            ]
            good = [bool(label(row.step, labels)) for row in rows]
            require_both(good)
            _require_signals(rows, signals)
            asked = list(_rows(members, signals, in_hindsight=in_hindsight))
            for row, chance in _predicted(rows, np.array(good), asked):
                yield row.step, Feedback(source="", score=2 * chance - 1)
            advance()


def _rows(
    episodes: Sequence[Episode],
    signals: Sequence[str],
    own: bool = False,
    in_hindsight: bool = True,
) -> Iterator[_Row]:
    for episode in episodes:
        fold = lot(episode, seed=1) % FOLDS
        for index, early in enumerate(features.so_far(episode, signals)):
            if not own or index >= episode.shared:
                late = features.in_hindsight(episode, index) if in_hindsight else {}
                yield _Row(episode.steps[index], fold, early | late)


def _predicted(
    rows: Sequence[_Row], good: NDArray[np.bool_], asked: Sequence[_Row]
) -> Iterator[tuple[_Row, float]]:
    """Fit one forest for each set of features that is asked about, so none leans on a gap."""
    if not asked:
        return
    known_words, asked_words = _word_scores(rows, good, asked)
    alike = defaultdict[tuple[str, ...], list[int]](list)
    for place, row in enumerate(asked):
        alike[tuple(row.features)].append(place)
    for names, places in alike.items():
        trees = RandomForestClassifier(200, min_samples_leaf=5, random_state=0)
        trees.fit(np.c_[_table(rows, names), known_words], good)
        some = [asked[place] for place in places]
        chances = trees.predict_proba(np.c_[_table(some, names), asked_words[places]])[:, 1]
        yield from zip(some, chances.tolist(), strict=True)


def _word_scores(
    rows: Sequence[_Row], good: NDArray[np.bool_], asked: Sequence[_Row]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Regress the label on words and pairs of words. An example's score comes from other tasks."""
    hashed = HashingVectorizer(
        token_pattern=features.WORD.pattern,
        ngram_range=(1, 2),
        n_features=2**16,
        alternate_sign=False,
        norm=None,
    )
    weighted = TfidfTransformer(sublinear_tf=True)
    known = weighted.fit_transform(hashed.transform([row.step.text for row in rows]))
    new = weighted.transform(hashed.transform([row.step.text for row in asked]))
    folds = np.array([row.fold for row in rows])

    def scores(fitted: NDArray[np.bool_], texts: Any) -> Any:
        centred = good[fitted] - good[fitted].mean()  # or else the fold's mean would give it away
        return Ridge(2.0).fit(known[fitted], centred).predict(texts)

    own = np.zeros(len(rows))
    if len(distinct := np.unique(folds)) > 1:
        for fold in distinct:
            own[folds == fold] = scores(folds != fold, known[folds == fold])
    return own, scores(folds >= 0, new)


def _table(rows: Sequence[_Row], names: Sequence[str]) -> NDArray[np.float64]:
    table = np.array([[row.features.get(name, math.nan) for name in names] for row in rows])
    return np.asarray(np.clip(table, -1e30, 1e30))  # trees work in float32


def _require_signals(rows: Sequence[_Row], signals: Sequence[str]) -> None:
    for name in signals:
        if all(math.isnan(row.features[f"signal:{name}"]) for row in rows):
            lack = f"no labelled step has the input {name!r}: judge the examples first"
            if name not in JUDGES:
                raise InputError(lack)
            log.warning("forest: %s, unless it had nothing to say.", lack)
