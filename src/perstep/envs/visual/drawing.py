"""Copying a picture in code, over several turns, each of which shows how far off it is."""

import math
from collections.abc import Callable, Collection, Sequence
from copy import copy
from random import Random
from typing import Annotated, Any, ClassVar, Literal, Self

from PIL import Image, ImageOps
from pydantic import Field, model_validator

from perstep.core import media
from perstep.core.errors import InputError
from perstep.core.loading import Location
from perstep.envs.base import Result, Start, TaskRow, digest, in_task
from perstep.envs.replies import said
from perstep.envs.visual import markup, pictures, renderers

GAINS = "render"  # the source of the feedback on each element
MOST_PREFIXES = 64  # past this many elements in a reply, neighbours are scored together

_COLOURS = "red green blue orange purple black".split()


class _Task(TaskRow):
    image: str | None = None
    code: str | None = None
    prompt: str = "Copy this picture."

    @model_validator(mode="after")
    def _has_a_target(self) -> Self:
        if bool(self.image) == bool(self.code):
            raise ValueError("give either an image, or the code that draws it")
        return self


class _Drawing:
    """The outcome is the last picture's closeness. Each element gets the change that it made.

    Args:
        size: The side of the canvas, in pixels.
        turns: The most replies.
        each_turn: Whether a reply replaces the picture, or adds to it.
        target: The closeness that ends an episode as a success.
        folder: Where the tasks' pictures are.
    """

    defaults: ClassVar[dict[str, Any]] = {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "method": "ir4rl",
        "step_timeout": 600,
    }
    language: ClassVar[str]
    void: ClassVar[Collection[str]] = ()
    render: ClassVar[Callable[[Sequence[str], int], list[Image.Image | None]]]

    def __init__(
        self,
        size: Annotated[int, Field(ge=16, le=2048)] = 128,
        turns: Annotated[int, Field(ge=1)] = 2,
        each_turn: Literal["replace", "add"] = "replace",
        target: Annotated[float, Field(le=1)] = 0.9,
        folder: Location = ".",
    ) -> None:
        self._size, self._left, self._adds = size, turns, each_turn == "add"
        self._enough, self._folder = target, folder

    def made_up(self, random: Random) -> str:
        """Return the code of a task, for a run that brings none."""
        raise NotImplementedError

    def preflight(self, tasks: list[Any]) -> None:
        self._target_of(_Task(code=self.made_up(Random(0))))
        for number, task in enumerate(_Task.all(tasks) if tasks else (), 1):
            with in_task(number):
                self._target_of(task)

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        task = _Task.of(options.get("task") or {"code": self.made_up(Random(seed))})
        self._target, self._code = self._target_of(task), ""
        self._picture = Image.new("RGB", self._target.size, "white")
        later = "Later replies add to it." if self._adds else "Each reply replaces the last."
        system = f"Reply with {self.language}, for {self._size} by {self._size} pixels. {later}"
        return [self._target, task.prompt], {"system": system, "reference": task.code}

    def step(self, action: str) -> Result:
        gains = self._draw(action)
        score = pictures.closeness(self._picture, self._target)
        self._left -= 1
        info: dict[str, Any] = {
            "outcome": score,
            "success": score >= self._enough,
            "valid": bool(gains),
        }
        state = f"{self._left} {media.mention(media.embedded(self._picture))}"
        if self._adds:  # code that draws nothing, such as a style, shapes what is added later
            state += f" {digest(self._code)}"
        info |= {"state": state}
        nothing = [{"source": GAINS, "score": 0.0, "text": "Nothing could be rendered."}]
        info |= {"feedback": [{"score": score}, *(gains or nothing)]}
        seen = [
            "You drew:" if gains else f"No {self.language} could be rendered. You still have:",
            self._picture,
            "Red marks what is missing, and blue what is extra:",
            pictures.difference(self._picture, self._target),
        ]
        return seen, 0.0, score >= self._enough or not self._left, False, info

    def fork(self) -> Self:
        return copy(self)

    def _draw(self, reply: str) -> list[dict[str, Any]]:
        """Take up the last prefix that renders, and return each one's gain on the one before."""
        spoken = said(reply)
        first, last = markup.extent(reply[: spoken.start + len(spoken.text)], spoken.start)
        cuts = list(markup.prefixes(reply[first:last], self.void))
        cuts = cuts[:: -max(1, math.ceil(len(cuts) / MOST_PREFIXES))][::-1]
        base = self._code * self._adds
        before = pictures.closeness(self._picture, self._target) * self._adds
        drawn = type(self).render([base + cut.code for cut in cuts], self._size) if cuts else []
        gains, start = [], first
        for cut, picture in zip(cuts, drawn, strict=True):
            if picture:
                score, end = pictures.closeness(picture, self._target), first + cut.end
                gains.append({"source": GAINS, "score": score - before, "span": (start, end)})
                self._code, self._picture, before, start = base + cut.code, picture, score, end
        return gains

    def _target_of(self, task: _Task) -> Image.Image:
        if task.image:
            picture = pictures.named(task.image, self._folder)
            return ImageOps.pad(picture, (self._size, self._size), color="white")
        code = task.code or ""
        [drawn] = type(self).render([code[markup.extent(code)[0] :]], self._size)
        if not drawn or drawn.getextrema() == ((255, 255),) * 3:
            raise InputError(f"its code draws nothing as {self.language}")
        return drawn


class Svg(_Drawing):
    """Rendered by resvg."""

    language, render = "SVG", renderers.svg

    def made_up(self, random: Random) -> str:
        shapes = []
        for colour in random.sample(_COLOURS, random.randint(2, 3)):
            x, y, r = (self._size * random.randint(*ends) // 8 for ends in ((2, 6), (2, 6), (1, 2)))
            square = f'rect x="{x - r}" y="{y - r}" width="{2 * r}" height="{2 * r}"'
            shape = random.choice([square, f'circle cx="{x}" cy="{y}" r="{r}"'])
            shapes.append(f'<{shape} fill="{colour}"/>')
        return "\n".join(shapes)


class WebPage(_Drawing):
    """Rendered by Chromium, with scripts off."""

    defaults: ClassVar[dict[str, Any]] = _Drawing.defaults | {"concurrency": 8}
    language, render, void = "HTML", renderers.html, markup.VOID

    def made_up(self, random: Random) -> str:
        return "\n".join(
            f'<div style="background:{colour};width:{random.choice([50, 75, 100])}%;'
            f'height:{self._size * random.randint(1, 2) // 8}px"></div>'
            for colour in random.sample(_COLOURS, 3)
        )
