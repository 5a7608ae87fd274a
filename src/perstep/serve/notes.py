"""Scores and feedback, as a program posts or returns them."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from perstep.core.episode import Feedback, Message
from perstep.core.errors import explain
from perstep.rollout.remarks import Remark
from perstep.serve.ask import RequestError

_FEEDBACK = {"source", "score", "text", "edit", "span", "target", "kind"}


class Note(BaseModel):
    """The body of a POST to `/feedback`. With no `completion` or `step`, it is on the episode."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    completion: str | None = None
    choice: int = Field(0, ge=0)
    step: int | None = None

    reward: float | None = None
    source: str = "agent"
    score: float | None = None
    text: str | None = None
    edit: str | Message | None = None
    span: tuple[int, int] | None = None
    target: Literal["action", "observation"] = "action"
    kind: Literal["reward", "value", "label"] = "reward"

    outcome: float | None = None
    success: bool | None = None
    task: str | None = None
    group: str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.completion is not None and self.step is not None:
            raise ValueError("give completion or step, not both")
        if self.reward is not None and self.completion is None and self.step is None:
            raise ValueError("a reward needs a completion or a step; an episode has an outcome")
        said = self.reward, self.outcome, self.success, self.task, self.group
        if not self.feedback and all(value is None for value in said):
            raise ValueError("give a reward, score, text, edit, outcome, success, task or group")
        return self

    @classmethod
    def of(cls, body: Any) -> Self:
        try:
            return cls.model_validate(body)
        except ValidationError as error:
            raise RequestError(explain(error)) from error

    @property
    def feedback(self) -> list[Feedback]:
        if self.score is None and self.text is None and self.edit is None:
            return []
        return [Feedback(**self.model_dump(include=_FEEDBACK))]

    @property
    def key(self) -> str | None:
        """Names the reply that it is about."""
        return self.completion and reply_key(self.completion, self.choice)

    def remark(self, steps: int, found: int | None) -> Remark:
        """Return it as a remark on an episode of so many steps, where `key` is the step `found`."""
        step = found
        if self.completion is not None and found is None:
            raise RequestError(f"no open episode has the completion {self.completion!r:.80}", 404)
        if self.step is not None:
            if not -steps <= self.step < steps:
                raise RequestError(f"there is no step {self.step}: the episode has {steps}", 404)
            step = self.step % steps
        return Remark(
            step=step,
            reward=self.reward,
            feedback=self.feedback,
            outcome=self.outcome,
            success=self.success,
        )


def reply_key(completion: str, choice: int) -> str:
    return f"{completion}/{choice}"
