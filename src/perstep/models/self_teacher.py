"""One action under two contexts: the student's, and a teacher's that also holds a note."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby, pairwise
from typing import Literal, NamedTuple, TypeAlias

from perstep.core.comments import Note
from perstep.core.episode import Tokens, content_of
from perstep.core.steps import action_message
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.models.rendering.renderer import Renderer, renderer_of
from perstep.models.reward_inputs import ModelInputs

Teacher: TypeAlias = Literal["current", "start", "average"]


class DistillationExample(NamedTuple):
    """Two requests for the same ids. `mask` says which of their decisions the note is about."""

    note: Note
    tokens: Tokens
    student: ScoreRequest
    teacher: ScoreRequest
    mask: list[bool]


def distillation_examples(
    notes: Iterable[Note], inputs: ModelInputs, engine: Engine
) -> Iterator[DistillationExample]:
    """A step that this model wrote keeps its ids, its allowed ids and its temperature."""
    renderer = renderer_of(engine)
    for _, alike in groupby(notes, lambda note: id(note.decision.episode)):
        of_episode = list(alike)
        steps = inputs.of_steps(of_episode[0].decision.episode)
        for note in of_episode:
            if not (encoded := steps[note.decision.place]):
                continue
            tokens = inputs.as_sampled(note.decision.step, encoded)
            student = ScoreRequest.of(*tokens.keyed(), tokens.allowed, tokens.temperature)
            shown = inputs.after(note.decision, note.prompt, student.action)
            if shown and (decided := student.decisions()):
                within = _within(note, student.action, renderer)
                teacher = student._replace(context=shown.keyed()[0])
                yield DistillationExample(
                    note, tokens, student, teacher, [within[i] for i in decided]
                )


def told(example: DistillationExample, text: str, inputs: ModelInputs) -> ScoreRequest:
    """Return the teacher's request with other words in the note."""
    note = example.note._replace(text=text)
    tokens = inputs.after(note.decision, note.prompt, example.student.action)
    return example.student._replace(context=tokens.keyed()[0]) if tokens else example.student


def teacher_weights(engine: Engine, teacher: Teacher) -> AbstractContextManager[None]:
    """Within this block, the engine scores with the teacher's weights."""
    if teacher == "current":
        return nullcontext()
    return engine.at_start() if teacher == "start" else engine.on_average()


def _within(note: Note, action: Sequence[int], renderer: Renderer) -> list[bool]:
    """Say which tokens a span touches. Tool calls are spelt otherwise, so they count whole."""
    if not note.spans:
        return [True] * len(action)
    content = content_of(action_message(note.decision.step))
    lead = max(0, renderer.decode(tuple(action)).rfind(content))
    ends = [len(renderer.decode(tuple(action[:n]))) - lead for n in range(len(action) + 1)]
    spans = [
        (min(a, len(content)), b if b <= len(content) else ends[-1] + 1) for a, b in note.spans
    ]
    return [
        any(start < b and max(end, start + 1) > a for a, b in spans)
        for start, end in pairwise(ends)
    ]
