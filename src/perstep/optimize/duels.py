"""Choosing among prompts from pairwise choices alone, with no score."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from perstep.core.episode import Episode, text_of
from perstep.core.errors import InputError
from perstep.core.loading import PartName, describe, load
from perstep.core.protocols import Part
from perstep.core.settings import Count
from perstep.core.steps import observation_messages
from perstep.evaluate.intervals import Floats
from perstep.judges.llm.evidence import traces
from perstep.optimize.notebook import digest
from perstep.optimize.person import pick
from perstep.optimize.study import Study
from perstep.optimize.wording import likenesses, wording

RIDGE = 0.1
_WON = {"a": 1.0, "b": 0.0, "t": 0.5}


def duel(
    study: Study, *, drafts: Count = 12, rounds: Count = 30, chooser: PartName | None = None
) -> None:
    """Show the likely best prompt's episode beside a challenger's. APOHF."""
    choose = partial(_ask_function, load(chooser, "chooser")) if chooser else _ask_person
    played, prompts = study.play(study.original, study.batch()), [study.original]
    for _ in range(drafts):
        draft = study.rewriter.rewrite(study.original, played, traces(played))
        prompts += [draft] if draft and draft not in prompts else []
    texts, results = list(map(wording, prompts)), list[tuple[int, int, float]]()
    values, vectors = np.linalg.eigh(likenesses(texts, texts))
    features = vectors * np.sqrt(values.clip(min=0))  # whose inner products are the likenesses
    for number in range(rounds if len(prompts) > 1 else 0):
        a, b = study.rng.permutation(next_pair(features, results)).tolist()  # sides are blind
        task = study.batch()[:1]
        first, second = (study.play(prompts[arm], task)[0] for arm in (a, b))
        key = digest(number, first.id, second.id)
        if (answer := study.notebook.answer(key, partial(choose, first, second))) not in _WON:
            break
        results.append((a, b, _WON[answer]))
        study.chosen = prompts[next_pair(features, results)[0]]


def next_pair(features: Floats, results: Sequence[tuple[int, int, float]]) -> tuple[int, int]:
    """Return a = argmax f, and the other b that maximises f(b) + |x_b - x_a| in the norm of V⁻¹.

    f = x w is the ridge logistic fit to the results (a, b, a's share of the win), and V is
    RIDGE I + Σ (x_a - x_b)(x_a - x_b)ᵀ over them. Ties go to the earlier prompt.
    """
    from scipy.optimize import minimize

    size = features.shape[1]
    gaps = np.array([features[a] - features[b] for a, b, _ in results]).reshape(-1, size)
    won = np.array([share for *_, share in results])

    def loss(w: Floats) -> float:
        return float((np.logaddexp(0, gaps @ w) - won * (gaps @ w)).sum() + RIDGE * w @ w / 2)

    worth = (features @ minimize(loss, np.zeros(size)).x).round(3)
    away = features - features[best := int(worth.argmax())]
    spread = np.linalg.solve(RIDGE * np.eye(size) + gaps.T @ gaps, away.T).T
    hope = worth + np.sqrt((away * spread).sum(axis=1).clip(min=0))
    hope[best] = -np.inf
    return best, int(hope.argmax())


def _ask_person(first: Episode, second: Episode) -> str:
    def told(episode: Episode) -> str:
        turns = (f"agent: {s.text}\n  {text_of(observation_messages(s))}" for s in episode.steps)
        return "\n".join(turns).rstrip()

    task = text_of([message for message in first.messages if message.get("role") != "system"])
    shown = f"{task}\n\n--- a ---\n{told(first)}\n\n--- b ---\n{told(second)}"
    return pick(shown, "Which is better? t is a tie, and q ends the search.", "abtq")


def _ask_function(chooser: Part, first: Episode, second: Episode) -> str:
    try:
        better = chooser(first, second)
    except Exception as error:
        raise InputError(f"the chooser raised {describe(error)}") from error
    if not any(better is one for one in (first, second, None)):
        raise InputError("the chooser must return one of its two episodes, or None for a tie")
    return "t" if better is None else "a" if better is first else "b"
