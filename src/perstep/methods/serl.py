"""SERL and TurnSight: hindsight scales the advantage of a token or a turn, but not its sign."""

from collections.abc import Iterator, Sequence
from typing import Annotated, TypeAlias

import numpy as np
from pydantic import Field

from perstep import Episode, Step, text_of
from perstep.core import Floats, Note, decisions, groups, notes, seen_messages
from perstep.engine import Engine
from perstep.models import ModelInputs, distillation_examples

_Strength: TypeAlias = Annotated[float, Field(ge=0, lt=1)]


def factor(advantage: float, agreement: Floats, strength: float) -> Floats:
    """Return 1 + strength tanh(sign(A) u): more where hindsight agrees with A, and always > 0."""
    return np.asarray(1 + strength * np.tanh(np.sign(advantage) * agreement))


def by_token(
    episodes: list[Episode], engine: Engine, *, hindsight_strength: _Strength = 0.5
) -> list[Episode]:
    """Scale each token's advantage by `factor` of u = log T - log S. SERL.

    The teacher is told what was said of the step, or else what came of it.
    """
    episodes = _copies(episodes)
    told = [note for episode in episodes for note in _telling(episode)]
    for note, gaps in _gaps(told, engine):
        step = note.decision.step
        if step.tokens and step.advantage and len(gaps) == len(step.tokens.action):
            given = np.array(step.tokens.advantages or step.advantage)
            scaled = given * factor(step.advantage, gaps, hindsight_strength)
            step.tokens = step.tokens.model_copy(update={"advantages": scaled.tolist()})
    return episodes


def by_turn(
    episodes: list[Episode],
    engine: Engine,
    *,
    horizons: Annotated[int, Field(ge=1)] = 3,
    hindsight_strength: _Strength = 0.5,
) -> list[Episode]:
    """Scale each step's advantage by `factor` of a z-score among its group's steps. TurnSight.

    A teacher is told the next 1, 2, ... `horizons` results. A step's u is the mean of their
    log T - log S where all have one sign. The other steps keep their advantage.
    """
    episodes, views = _copies(episodes), dict[int, list[float]]()
    told = [n for e in episodes for ahead in range(1, horizons + 1) for n in _foreseen(e, ahead)]
    for note, gaps in _gaps(told, engine):
        views.setdefault(id(note.decision.step), []).append(float(gaps.mean()))
    for group in groups(episodes):
        seen = ((s, views.get(id(s), [0.0])) for episode in group for s in episode.own_steps)
        if agreed := [(step, np.mean(u)) for step, u in seen if min(u) > 0 or max(u) < 0]:
            u = np.array([mean for _, mean in agreed])
            for (step, _), z in zip(agreed, (u - u.mean()) / (u.std() + 1e-6), strict=True):
                if step.advantage:
                    step.advantage *= float(factor(step.advantage, z, hindsight_strength))
    return episodes


def _copies(episodes: Sequence[Episode]) -> list[Episode]:
    return [e.model_copy(update={"steps": list(map(Step.model_copy, e.steps))}) for e in episodes]


def _telling(episode: Episode) -> Iterator[Note]:
    results = {note.decision.place: note for note in _foreseen(episode, 1)}
    said = (note for note in notes(episode) if note.decision.step.advantage)
    yield from (results | {note.decision.place: note for note in said}).values()


def _foreseen(episode: Episode, ahead: int) -> Iterator[Note]:
    """Yield, for each step that has credit, the results of it and of those that follow it."""
    for decision in decisions(episode):
        steps = episode.steps[decision.place : decision.place + ahead]
        results = "\n".join(text_of(seen_messages(step)) for step in steps).strip()
        if results and decision.step.advantage and decision.step.train and not decision.is_copy:
            yield Note(decision, f"What followed an earlier attempt:\n{results}", [], None)


def _gaps(told: Sequence[Note], engine: Engine) -> Iterator[tuple[Note, Floats]]:
    """Yield log T - log S for each token. It is 0 where there was no choice."""
    inputs = ModelInputs(engine)
    examples = list(distillation_examples(told, inputs, engine))
    inputs.warn()
    requests = [request for t in examples for request in (t.student, t.teacher)]
    scored = engine.scorer.logprobs(requests).cpu().split([len(r.decisions()) for r in requests])
    for example, student, teacher in zip(examples, scored[::2], scored[1::2], strict=True):
        gaps = np.zeros(len(example.student.action))
        gaps[example.student.decisions()] = (teacher - student).numpy() * example.mask
        yield example.note, gaps
