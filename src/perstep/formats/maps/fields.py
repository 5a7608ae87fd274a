"""A field map: where a log of any layout keeps its task, outcome, messages and labels."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from perstep.core.errors import InputError, unknown
from perstep.core.files import read_toml
from perstep.core.settings import Settings

_Path = Annotated[str, Field(min_length=1)] | None

OF_EPISODE = ("id", "task", "group", "outcome", "success", "reference")
OF_TURN = tuple("role content user action observation agent reward score label order".split())


class FieldMap(Settings):
    """Each value is a path into a record, but for the last two."""

    records: _Path = None
    id: _Path = None
    task: _Path = None
    group: _Path = None
    outcome: _Path = None
    success: _Path = None
    reference: _Path = None
    answer: _Path = None
    error: _Path = None
    tools: _Path = None
    prompt: _Path = None
    messages: _Path = None
    role: _Path = None
    content: _Path = None
    user: _Path = None
    action: _Path = None
    observation: _Path = None
    order: _Path = None
    agent: _Path = None
    reward: _Path = None
    score: _Path = None
    label: _Path = None
    first_error: _Path = None
    reason: _Path = None
    label_range: tuple[float, float] | None = None
    continues: bool = False

    @model_validator(mode="before")
    @classmethod
    def _load(cls, given: Any) -> Any:
        if isinstance(given, str | Path):
            table = read_toml(Path(given).expanduser())
            given = table.get("fields", table)
        if isinstance(given, dict) and (strange := given.keys() - cls.model_fields.keys()):
            raise unknown("field", str(min(strange)), cls.model_fields)
        return given

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if sum(path is not None for path in (self.messages, self.content, self.action)) > 1:
            raise InputError("give only one of messages, content and action")
        if self.content and not (self.role or self.agent):
            raise InputError("content needs role or agent, to say who speaks")
        if self.role and not self.content:
            raise InputError("role needs content")
        if (self.user or self.observation) and not self.action:
            raise InputError("user and observation need action")
        if self.reward and self.score:
            raise InputError("give reward (of each step) or score (so far), not both")
        if self.answer and not self.reference:
            raise InputError("answer needs reference, to be compared with")
        if self.reason and not (self.label or self.first_error):
            raise InputError("reason needs label or first_error")
        if self.label_range and not self.label:
            raise InputError("label_range needs label")
        if self.label_range and self.label_range[0] == self.label_range[1]:
            raise InputError("label_range needs two different ends")
        return self

    @cached_property
    def paths(self) -> dict[str, str]:
        return {name: path for name, path in self.model_dump().items() if isinstance(path, str)}

    @property
    def only_names(self) -> bool:
        """Whether it leaves the steps to a format that is detected."""
        return not self.continues and self.paths.keys() <= {"records", "error", *OF_EPISODE}


LABELLED = {
    "agentprocessbench": FieldMap(
        id="{data_source}/{query_index}/{sample_index}",
        task="{data_source}/{query_index}",
        success="final_label",
        messages="messages",
        label="step_labels",
    ),
    "big-bench-mistake": FieldMap(
        task="input",
        prompt="input",
        action="steps",
        continues=True,
        answer="answer",
        reference="target",
        first_error="mistake_index",
    ),
    "processbench": FieldMap(
        id="id",
        task="problem",
        prompt="problem",
        action="steps",
        continues=True,
        success="final_answer_correct",
        first_error="label",
    ),
    "stepverify": FieldMap(
        task="problem",
        prompt="problem",
        action="student_incorrect_solution",
        continues=True,
        reference="reference_solution",
        first_error="incorrect_index",
        reason="error_description",
    ),
    "trl-stepwise": FieldMap(
        task="prompt",
        prompt="prompt",
        action="completions",
        continues=True,
        label="labels",
        label_range=(0, 1),
    ),
    "who-and-when": FieldMap(
        task="question_ID",
        prompt="question",
        content="history.*.content",
        agent="history.*.name|history.*.role",
        success="is_correct|is_corrected",
        reference="ground_truth",
        first_error="mistake_step",
        reason="mistake_reason",
    ),
}
"""Well-known sets with step labels. Each is told by having its turns and its labels."""
