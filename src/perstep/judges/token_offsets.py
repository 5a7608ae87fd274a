"""Where an action's tokens lie in its text, and which of them surprise a model."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from perstep.core.decision import decisions
from perstep.core.episode import Episode, Step
from perstep.core.errors import InputError
from perstep.core.pieces import spaced, words_of
from perstep.core.steps import is_choice
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.engine.tree import Ids
from perstep.models.rendering.renderer import Renderer, renderer_of


def spelled(step: Step, engine: Engine) -> tuple[str, list[int]]:
    """Return the text of a step's recorded ids, and where in it each of them ends."""
    assert step.tokens
    ids = tuple(step.tokens.action)
    known = max(ids, default=0) < len(engine.tokenizer)
    text, ends = _ends(ids, renderer_of(engine)) if known else ("", [])
    if not all(word in text for word in words_of(step).split()[:8]):
        raise InputError("a step's token ids do not spell its text: give the --model that wrote it")
    return text, ends


def surprises(
    episodes: Sequence[Episode], engine: Engine, by_entropy: bool, share: float
) -> tuple[dict[int, list[int]], int]:
    """Return, by each step's `id`, where its most surprising tokens begin; and how many steps were
    too long for the model to read."""
    renderer = renderer_of(engine)
    room = engine.room()
    asked: list[tuple[Step, ScoreRequest]] = []
    for decision in (d for episode in episodes for d in decisions(episode)):
        before = words_of(Step(action=decision.opening))
        asking = decision.prompt or [_NOTHING], decision.tools
        context = renderer.encode(renderer.render(*asking), start=True)
        context += renderer.encode(renderer.answer_lead(*asking)) + renderer.encode_words(before)
        action = renderer.encode_words(words_of(decision.step))
        if action and not is_choice(decision.step):
            asked.append((decision.step, ScoreRequest(context, action)))
    read = [(step, r) for step, r in asked if len(r.context) + len(r.action) <= room]
    distinct = list(dict.fromkeys(request for _, request in read))  # so copies are cut alike
    scorer = engine.scorer
    flat = (scorer.entropies(distinct) if by_entropy else -scorer.logprobs(distinct)).tolist()
    level, values = np.quantile(flat, 1 - share) if flat else 0.0, iter(flat)
    rows = {request: list(islice(values, len(request.action))) for request in distinct}
    places = {}
    for step, request in read:
        starts = [0, *_ends(request.action, renderer)[1]]
        high = (start for start, x in zip(starts, rows[request], strict=False) if x >= level)
        places[id(step)] = spaced(words_of(step), high)
    return places, len(asked) - len(read)


_NOTHING = {"role": "user", "content": ""}


def _ends(ids: Ids, renderer: Renderer) -> tuple[str, list[int]]:
    """Tokens that share a character, as bytes of one do, end together."""
    text, ends = "", list[int]()
    for stop in range(1, len(ids) + 1):
        waiting = ids[len(ends) : stop]
        piece = renderer.decode(waiting)
        if not piece.endswith("\ufffd") or len(waiting) > 8 or stop == len(ids):
            text += piece
            ends += [len(text)] * len(waiting)
    return text, ends
