"""What a person changed in a step's rating, merged with what others have written since."""

from pydantic import BaseModel

from perstep.core.episode import Feedback, Message, Step, text_of
from perstep.core.errors import InputError
from perstep.core.steps import with_reasoning
from perstep.formats.ratings import SOURCE, Rating, is_rating


class ConflictError(InputError):
    """Two people edited one step, and only a person can say which edit stays."""


class Seen(BaseModel):
    """The comment and the edit that a person started from. One that is not set is replaced."""

    text: str | None = None
    edit: str | Message | None = None


class Change(Rating):
    """The fields of a rating that a person set. Making a change twice equals making it once."""

    was: Seen = Seen()

    def merged(self, step: Step) -> Rating | None:
        """Return the step's whole rating after this change, or None if it stays as it is."""
        now = next(filter(is_rating, reversed(step.feedback)), Feedback(source=SOURCE))
        given = self.model_fields_set
        score = self.score if "score" in given else now.score
        text = self._text(now.text) if "text" in given else now.text
        edit = self._edit(now.edit, step) if "edit" in given else now.edit
        if (score, text, edit) == (now.score, now.text, now.edit):
            return None
        return Rating(step=self.step, score=score, text=text, edit=edit)

    def _text(self, now: str | None) -> str | None:
        """A comment that the person has not seen stays, with theirs below it."""
        if "text" not in self.was.model_fields_set or not now or now == self.was.text:
            return self.text
        if not self.text or f"\n\n{self.text}\n\n" in f"\n\n{now}\n\n":
            return now
        return f"{now}\n\n{self.text}"

    def _edit(self, now: str | Message | None, step: Step) -> str | Message | None:
        known = [text_of(edit) for edit in (self.was.edit, self.edit) if edit is not None]
        if "edit" in self.was.model_fields_set and now is not None and text_of(now) not in known:
            if self.edit is None:
                return now
            raise ConflictError("Someone else has edited this step since you began.")
        return None if self.edit is None else with_reasoning(self.edit, step)
