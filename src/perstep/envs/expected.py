"""A task's reference calls, and which of an episode's calls are among them."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import AliasChoices, BaseModel, Field, field_validator, model_validator

from perstep.core.episode import canonical
from perstep.core.errors import InputError, unknown
from perstep.envs.toolbox import Made, RefusalError, Toolbox


class Expected(BaseModel):
    """A call that solves the task. With `compare_args`, only those arguments matter."""

    name: str
    arguments: dict[str, Any] = Field({}, validation_alias=AliasChoices("arguments", "kwargs"))
    compare_args: list[str] | None = None
    requestor: Literal["assistant"] = Field("assistant", exclude=True)  # the user has no tools

    @model_validator(mode="before")
    @classmethod
    def _from_openai(cls, given: Any) -> Any:
        return given.get("function", given) if isinstance(given, dict) else given

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, given: Any) -> Any:
        return json.loads(given) if isinstance(given, str) else given

    def completed(self, box: Toolbox) -> "Expected":
        """Return the call as its tool will read it, or say why the tool would not take it."""
        if self.name not in box.schemas:
            raise InputError(f"its actions call an {unknown('tool', self.name, box.schemas)}")
        try:
            arguments = box.completed(self.name, self.arguments)
        except RefusalError as error:
            if self.compare_args is not None:  # it may leave out what does not matter
                return self
            raise InputError(f"its actions have {error}") from error
        return self.model_copy(update={"arguments": arguments})

    def __str__(self) -> str:
        return f"{self.name}({canonical(self.arguments)})"

    def fits(self, call: Made) -> bool:
        if not call.ok or call.name != self.name:
            return False
        keys = self.arguments | call.arguments if self.compare_args is None else self.compare_args
        return all(self.arguments.get(key, ...) == call.arguments.get(key, ...) for key in keys)


class Tally(NamedTuple):
    """The reference calls that were not made, and the successful calls that are not among them."""

    missing: list[Expected]
    extra: list[Made]


def tally(expected: Sequence[Expected], made: Sequence[Made]) -> Tally:
    """Pair calls in any order, each at most once. The most exacting reference call picks first."""
    missing, extra = [], [call for call in made if call.ok]
    for wanted in sorted(expected, key=_laxity):
        if found := next(filter(wanted.fits, extra), None):
            extra.remove(found)
        else:
            missing.append(wanted)
    return Tally(missing, extra)


async def objections(
    box: Toolbox,
    opened_with: tuple[Any, int, int],
    expected: Sequence[Expected],
    made: Sequence[Made],
    reads: Callable[[str], bool],
) -> list[str]:
    """Say how an episode's calls fall short of the reference's.

    Tools with a state must end where the reference leaves them, by any road, as in tau-bench. If
    the reference changes nothing its calls must be made too, or doing nothing would pass. Other
    tools must get the reference's calls, and beyond those only calls that read.
    """
    missing, extra = tally([wanted.completed(box) for wanted in expected], made)
    unmade = [f"It never called {wanted}." for wanted in missing]
    if not box.has_state:
        stray = [Expected(name=c.name, arguments=c.arguments) for c in extra if not reads(c.name)]
        return unmade + [f"{call} is not in the reference, nor in env.read_only." for call in stray]
    start, goal = await _states(box.blank(), opened_with, expected)
    if await box.state() != goal:
        return ["The final state is not the reference's.", *unmade]
    return unmade if start == goal else []


async def _states(
    box: Toolbox, opened_with: tuple[Any, int, int], expected: Sequence[Expected]
) -> tuple[Any, Any]:
    """Return the state of new tools, before and after the reference's calls."""
    try:
        await box.open(*opened_with)
        start = await box.state()
        for wanted in expected:
            try:
                await box.run(wanted.name, wanted.arguments)
            except RefusalError as error:
                raise InputError(f"the reference's call {wanted} was refused: {error}") from error
        return start, await box.state()
    finally:
        await box.close()


def _laxity(wanted: Expected) -> tuple[bool, int]:
    return wanted.compare_args is not None, -len(wanted.compare_args or ())
