"""Local web pages, worked with a mouse and a keyboard, and seen as screenshots."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar

from playwright.async_api import Error
from pydantic import Field

from perstep.core import media
from perstep.core.errors import InputError
from perstep.core.loading import Location
from perstep.envs.base import Result, Start, TaskRow, Texts, digest
from perstep.envs.commands import CommandError, last_command, menu
from perstep.envs.visual import chromium, pictures
from perstep.envs.visual.chromium import call
from perstep.envs.visual.look import Lens

Side = Annotated[int, Field(ge=64, le=4096)]

MOST_LOOKS = 20

_COMMANDS = ("click", "type", "press", "scroll", "zoom", "annotate", "done")
_SEEDED = "{ let s = %d; Math.random = () => (s = s * 48271 %% 2147483647) / 2147483647; }"
_TWO_FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


class _Task(TaskRow):
    prompt: str = Field(min_length=1)
    check: str = Field(min_length=1)
    page: str = "index.html"
    choices: Texts | None = None


class Browser(Lens):
    """A task's `check` is JavaScript that scores the page. At 1 the episode ends, as a success.

    Args:
        site: The folder of the pages. Nothing else can be loaded.
    """

    defaults: ClassVar[dict[str, Any]] = {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "max_steps": 12,
        "history": 2,
        "concurrency": 8,
    }
    side_effects = False

    def __init__(self, site: Location, width: Side = 512, height: Side = 384) -> None:
        self._site, self._size = chromium.files_in(Path(site)), (width, height)
        self._page: Any = None
        self._clicked: tuple[float, float] | None = None
        self._inputs: list[Any] = []

    def preflight(self, tasks: list[Any]) -> None:
        for task in _Task.all(tasks):
            if not self._site(task.page.partition("?")[0].partition("#")[0]):
                raise InputError(f"env.site has no page {task.page}")
        try:
            self.reset(seed=0, options={"task": tasks[0]})
        finally:
            self.close()

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        self._task = task = _Task.of(options["task"])
        self._page = chromium.open_page(self._site, self._size, scripts=True)
        self._loading: set[Any] = set()
        call(self._watch())
        call(self._page.add_init_script(_SEEDED % (1 + (seed + 1) * 2654435761 % 2147483646)))
        call(self._page.goto(chromium.HOME + task.page))
        self._commands = {name: getattr(self, name) for name in _COMMANDS}
        system = (
            "{}\nThe screen is {} by {} pixels, and a ring marks your last click. Reply with one "
            "command:\n{}".format(task.prompt, *self._size, menu(self._commands))
        )
        info = self._look() | {"system": system, "choices": task.choices}
        return [self.picture], info

    def step(self, action: str) -> Result:
        try:
            if not (command := last_command(action, self._commands)):
                raise CommandError(f"reply with one of {', '.join(_COMMANDS)}, and its arguments")
            function = self._commands[command.name]
            arguments = command.checked(function)
            seen = function(**arguments)
        except (CommandError, Error) as error:
            cause = str(error).partition("\n")[0]
            refused = {"valid": False, "state": self._state}
            return [f"Error: {cause}.", self.picture], 0.0, False, False, refused
        if seen:
            closer = f"{self._state} {media.mention(media.embedded(seen))}"
            return [seen], 0.0, False, False, {"state": closer}
        self._inputs.append([command.name, arguments])
        info = self._look()
        return [self.picture], 0.0, command.name == "done" or info["outcome"] >= 1, False, info

    def close(self) -> None:
        if self._page:
            call(self._page.context.close())

    def click(self, x: float, y: float) -> None:
        """Click there."""
        if not (0 <= x < self._size[0] and 0 <= y < self._size[1]):
            raise CommandError("that point is off the screen")
        call(self._page.mouse.click(x, y))
        self._clicked = x, y

    def type(self, text: Annotated[str, Field(max_length=2000)]) -> None:
        """Type into the field that has the focus."""
        call(self._page.keyboard.type(text))

    def press(self, key: str) -> None:
        """Press a key, such as "Enter" or "Tab"."""
        call(self._page.keyboard.press(key))

    def scroll(self, down: int) -> None:
        """Scroll by so many pixels."""
        call(self._page.mouse.wheel(0, down))
        self._clicked = None

    def done(self) -> None:
        """Stop."""

    def _look(self) -> dict[str, Any]:
        """The state has every input, since a check may count what the screen does not show."""
        screen = media.opened(call(self._settled()))
        self.picture = pictures.marked(screen, *self._clicked) if self._clicked else screen
        self._state = f"{media.mention(media.embedded(screen))} {digest(self._inputs)}"
        return {"state": self._state, "outcome": self._score()}

    async def _watch(self) -> None:
        self._page.on("request", lambda request: self._loading.add(request))
        for ending in ("requestfinished", "requestfailed"):
            self._page.on(ending, lambda request: self._loading.discard(request))

    async def _settled(self) -> bytes:
        """Wait until nothing loads and the screen stands still, for at most `MOST_LOOKS`."""
        shot = b""
        for _ in range(MOST_LOOKS):
            with suppress(Error):  # a click has led to another page meanwhile
                await self._page.evaluate(_TWO_FRAMES)
                before, shot = shot, await chromium.screenshot(self._page)
                if shot == before and not self._loading:
                    return shot
        return await chromium.screenshot(self._page)

    def _score(self) -> float:
        try:
            score = call(self._page.evaluate(self._task.check)) or 0
        except Error as error:
            cause = error.message.partition("\n")[0]
            raise InputError(f"a task's check must work on every page, but: {cause}") from error
        if not isinstance(score, int | float) or not math.isfinite(score):
            raise InputError(f"a task's check must give a number or a boolean, not {score!r:.60}")
        return float(score)
