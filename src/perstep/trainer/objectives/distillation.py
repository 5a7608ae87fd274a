"""Learning from a teacher: the same model, told what was said of a step before it takes it."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field
from torch import Tensor

from perstep.core.comments import notes
from perstep.core.data import Data
from perstep.core.steps import Names
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.engine.scoring import Scores
from perstep.models.self_teacher import (
    DistillationExample,
    Teacher,
    distillation_examples,
    teacher_weights,
    told,
)
from perstep.trainer.objectives import divergences
from perstep.trainer.objectives.base import Loss, Measured
from perstep.trainer.objectives.encoded import EncodedBatch


def distill(
    data: Data,
    engine: Engine,
    *,
    comments: Names = (),
    teacher: Teacher = "average",
    teacher_rate: Annotated[float, Field(gt=0, le=1)] = 0.05,
    reverse_kl: Annotated[float, Field(ge=0, le=1)] = 0.5,
    top_k: Annotated[int, Field(ge=0)] = 100,
    control_comment: str = "",
    amplify: Annotated[float, Field(gt=0)] = 1.0,
) -> Loss:
    """The mean `divergence` from the teacher, over the tokens that words are about.

    It is over the student's `top_k` ids and one bucket for the rest, or with 0 the sampled token.
    With a `control_comment` or `amplify`, the teacher is `amplified`.
    """
    encoded = EncodedBatch(engine)
    said = (note for episode in data.episodes for note in notes(episode, comments))
    examples = list(distillation_examples(said, encoded.inputs, engine))
    requests = _with_likeliest([t.student for t in examples], engine, top_k)
    views = [[t.teacher for t in examples]]
    if control_comment:
        views += [[told(t, control_comment, encoded.inputs) for t in examples], requests]
    elif amplify != 1:
        views += [requests]
    with teacher_weights(engine, teacher):
        taken, among = _targets(views, requests, engine, amplify)
    mask = encoded.column(within for t in examples for within in t.mask)
    old = encoded.column(logprob for t in examples for logprob in _sampled(t, engine))

    def share(scores: Scores) -> Measured:
        places = scores.places
        if not len(places):
            return scores.logprobs.sum(), {}
        if top_k:
            student = divergences.with_rest(scores.among[:, : among.shape[1] - 1])
            apart = divergences.divergence(student, among[places], reverse_kl)
        else:
            apart = divergences.sampled_divergence(scores.logprobs, taken[places])
        weights = mask[places] / mask.sum().clamp(min=1)
        gap = weights * (taken[places] - scores.logprobs).abs()
        factor = divergences.off_policy(scores.logprobs, old[places])
        return (weights * factor * apart).sum(), {"teacher_gap": gap.sum()}

    def stepped() -> None:
        if teacher == "average":
            engine.follow(teacher_rate)

    return encoded.counted(Loss(requests, share, stepped=stepped), len(examples))


def gated_distill(
    data: Data,
    engine: Engine,
    *,
    comments: Names = (),
    gate_sharpness: Annotated[float, Field(gt=0)] = 5.0,
) -> Loss:
    """The mean over steps of their tokens' mean `gated` loss, by the sign of the words' score."""
    encoded = EncodedBatch(engine)
    said = (note for episode in data.episodes for note in notes(episode, comments) if note.score)
    examples = list(distillation_examples(said, encoded.inputs, engine))
    wanted = engine.scorer.logprobs([t.teacher for t in examples])
    direction = encoded.column(np.sign(t.note.score or 0) for t in examples for _ in t.mask)
    weights = encoded.column(
        m / max(1, sum(t.mask)) / len(examples) for t in examples for m in t.mask
    )

    def share(scores: Scores) -> Measured:
        places = scores.places
        each = divergences.gated(scores.logprobs, wanted[places], direction[places], gate_sharpness)
        return (weights[places] * each).sum(), {}

    return encoded.counted(Loss([t.student for t in examples], share), len(examples))


def _targets(
    views: Sequence[Sequence[ScoreRequest]],
    students: Sequence[ScoreRequest],
    engine: Engine,
    power: float,
) -> tuple[Tensor, Tensor]:
    """Return the teacher's log-probs of the tokens, and of the students' `among` and the rest."""
    asked = [
        r._replace(among=s.among) for view in views for r, s in zip(view, students, strict=True)
    ]
    scores = engine.scorer.whole(asked)
    if not students:
        return scores.logprobs, scores.among
    taken, among = (
        x.chunk(len(views)) for x in (scores.logprobs, divergences.with_rest(scores.among))
    )
    if len(views) == 1:
        return taken[0], among[0]
    one, row = (divergences.amplified(x[0], x[1], x[-1], power) for x in (taken, among))
    return one - row.logsumexp(-1), row.log_softmax(-1)


def _with_likeliest(requests: Sequence[ScoreRequest], engine: Engine, k: int) -> list[ScoreRequest]:
    """Ask for the `k` likeliest ids at each decision. Few allowed ids need no pass to find them."""
    if not k:
        return list(requests)
    is_few = [all(0 < len(ids) <= k for ids in r.allowed or [()]) for r in requests]
    free = [request for request, few in zip(requests, is_few, strict=True) if not few]
    found = iter(engine.scorer.likeliest(free, k))
    return [
        r._replace(
            among=tuple(r.allowed[i] if few and r.allowed else next(found) for i in r.decisions())
        )
        for r, few in zip(requests, is_few, strict=True)
    ]


def _sampled(example: DistillationExample, engine: Engine) -> list[float]:
    """Return the log-probs of a step that the present weights wrote. A log is taken as it is."""
    tokens, decided = example.tokens, example.student.decisions()
    logprobs = tokens.logprobs if tokens.version == engine.version else None
    return [logprobs[i] if logprobs else math.nan for i in decided]
