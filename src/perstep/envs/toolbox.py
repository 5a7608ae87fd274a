"""What the `tools` environment needs of a set of tools, wherever they run."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

from perstep.core.episode import Tool
from perstep.envs.hooks import Caller


class RefusalError(Exception):
    """A call failed by the model's own doing. It is shown the message, and plays on."""


class Made(NamedTuple):
    """A call, and what came of it."""

    name: str
    arguments: Any
    result: str
    ok: bool


class Toolbox(ABC):
    """One episode's tools. Any exception but a refusal means that they are broken."""

    forks = False  # only with it is `fork` called
    has_state = False  # only with it are `state` and `blank` called

    def __init__(self) -> None:
        self.schemas: dict[str, Tool] = {}
        self.read_only: set[str] = set()
        self.subject: Any = None  # what a check is given as `tools`
        self.caller = Caller()

    async def survey(self) -> None:  # noqa: B027
        """Fill in `schemas` before a run, and leave nothing running."""

    def preflight(self, task: Any) -> None:  # noqa: B027
        """Raise if the tools could not be opened for this task."""

    @abstractmethod
    async def open(self, task: Any, seed: int, sample: int) -> None: ...

    @abstractmethod
    def completed(self, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments as the tool will read them, so that equal calls compare equal."""

    @abstractmethod
    async def run(self, name: str, arguments: dict[str, Any]) -> str: ...

    @abstractmethod
    async def close(self) -> None: ...

    async def state(self) -> Any:
        raise NotImplementedError

    def blank(self) -> Self:
        """Return the same tools, not yet opened."""
        raise NotImplementedError

    def fork(self) -> Self:
        raise NotImplementedError
