"""What is said of a step after later steps were taken, or of the whole episode."""

from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict

from perstep.core.episode import Episode, Feedback, Step


def entries(value: Any, source: str = "env") -> Any:
    """Return text, an entry of feedback or several as a list of entries that have a source."""
    given = [] if value is None else value if isinstance(value, list) else [value]
    items = [{"text": item} if isinstance(item, str) else item for item in given]
    return [{"source": source} | item if isinstance(item, dict) else item for item in items]


Entries: TypeAlias = Annotated[list[Feedback], BeforeValidator(lambda value: entries(value))]


class Remark(BaseModel):
    """Scores and feedback for the step of this index, or with none for the episode."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    step: int | None = None
    reward: float | None = None
    feedback: Entries = []
    outcome: float | None = None
    success: bool | None = None

    def apply(self, episode: Episode) -> None:
        """Write it into the record, in place of what its source said of the same thing before."""
        subject = episode if self.step is None else episode.steps[self.step]
        said = {(new.source, new.target, new.span) for new in self.feedback}
        kept = [old for old in subject.feedback if (old.source, old.target, old.span) not in said]
        subject.feedback = kept + self.feedback
        if isinstance(subject, Step) and self.reward is not None:
            subject.reward = self.reward
        if self.outcome is not None or self.success is not None:
            episode.outcome = float(bool(self.success)) if self.outcome is None else self.outcome
            episode.success = episode.outcome >= 1 if self.success is None else self.success
