"""A question about a picture, with tools to look closer."""

from copy import copy
from typing import Annotated, Any, ClassVar, Self

from PIL.Image import Image
from pydantic import Field

from perstep.core.loading import Location
from perstep.envs.base import Result, Start
from perstep.envs.commands import CommandError, last_command, menu
from perstep.envs.questions import Question, normalised
from perstep.envs.replies import said
from perstep.envs.visual import pictures

Label = Annotated[str, Field(max_length=80)]


class Lens:
    """Tools on `picture`. Boxes are always in its own pixels."""

    picture: Image
    zoom_size = 512

    def zoom(self, left: int, top: int, right: int, bottom: int) -> Image:
        """See this box enlarged."""
        return pictures.zoomed(self.picture, (left, top, right, bottom), self.zoom_size)

    def annotate(self, left: int, top: int, right: int, bottom: int, label: Label = "") -> Image:
        """Frame this box, and see the whole picture again."""
        self.picture = pictures.annotated(self.picture, (left, top, right, bottom), label)
        return self.picture


class _Task(Question):
    image: str = Field(min_length=1)


class Look(Lens):
    """A reply that calls no tool is the answer, which must match but for case and punctuation.

    Args:
        folder: Where the tasks' pictures are.
    """

    defaults: ClassVar[dict[str, Any]] = {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "max_steps": 6,
    }

    def __init__(self, folder: Location = ".") -> None:
        self._folder = folder

    def preflight(self, tasks: list[Any]) -> None:
        for image in dict.fromkeys(task.image for task in _Task.all(tasks)):
            pictures.named(image, self._folder)

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        self._task = _Task.of(options["task"])
        self.picture = pictures.named(self._task.image, self._folder)
        system = (
            "Answer in a word or two. The picture is {} by {} pixels. Before you answer, you may "
            "reply with one of these:\n".format(*self.picture.size)
            + menu(self._tools)
        )
        info = {"system": system, "reference": self._task.answer, "outcome": 0.0}
        return [self.picture, self._task.question], info

    def step(self, action: str) -> Result:
        try:
            if command := last_command(action, self._tools):
                tool = self._tools[command.name]
                return [tool(**command.checked(tool))], 0.0, False, False, {}
        except CommandError as error:
            return f"Error: {error}.", 0.0, False, False, {"valid": False}
        is_right = normalised(said(action).text) in map(normalised, self._task.answers)
        return None, 0.0, True, False, {"outcome": float(is_right)}

    def fork(self) -> Self:
        return copy(self)

    @property
    def _tools(self) -> dict[str, Any]:
        return {"zoom": self.zoom, "annotate": self.annotate}
