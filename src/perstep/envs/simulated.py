"""An environment that a language model stands in for, and the questions that it is asked."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import Field

from perstep.core.episode import Episode, Message, Tool, canonical, text_of
from perstep.core.loading import Location
from perstep.core.protocols import Action, ModelError
from perstep.core.steps import seen_messages
from perstep.envs.base import Result, Start, digest, seed_of
from perstep.envs.single import Prompted
from perstep.models.loading import open_model

STATUSES = CONTINUES, SUCCEEDED, FAILED = "continues", "succeeded", "failed"

_RECORD = "An agent is at work. Each line below is one thing that was said or done.\n"
_STATUS = f"How does the task stand after that action? Answer {', or '.join(STATUSES)}."
_RESULT = "Write exactly what the agent gets back for that action."


class Story(NamedTuple):
    """What has happened so far, as pairs of a part and its text."""

    lines: tuple[tuple[str, str], ...]

    @classmethod
    def opening(cls, messages: Sequence[Message]) -> Self:
        return cls(tuple((str(message.get("role")), text_of(message)) for message in messages))

    @classmethod
    def of(cls, episode: Episode) -> Iterator[Self]:
        """Yield the story up to each action."""
        story = cls.opening(episode.messages)
        for step in episode.steps:
            yield (story := story.then("action", step.text))
            story = story.then("result", text_of(seen_messages(step)))

    def then(self, part: str, text: str) -> Self:
        return self._replace(lines=(*self.lines, (part, text)))

    @property
    def asking_status(self) -> list[Message]:
        return self._asking(_STATUS)

    @property
    def asking_result(self) -> list[Message]:
        return self._asking(_RESULT)

    def _asking(self, question: str) -> list[Message]:
        told = "".join(f"{canonical({part: text})}\n" for part, text in self.lines)
        return [{"role": "user", "content": f"{_RECORD}{told}{question}"}]


class _Task(Prompted):
    tools: list[Tool] | None = None
    choices: list[str] | None = None


class Simulated:
    """Nothing is executed: a model says what each action returns, and how the task ends. SWE-World.

    Args:
        world_model: A model that `--method world-model` trained on a log of the real environment.
        result_tokens: The most that it may write of a result.
        temperature: At which it does.
    """

    defaults: ClassVar[dict[str, Any]] = {"step_timeout": 3600}

    def __init__(
        self,
        world_model: Location,
        result_tokens: Annotated[int, Field(ge=1)] = 256,
        temperature: Annotated[float, Field(ge=0)] = 0.0,
    ) -> None:
        self._chat = open_model(str(world_model))
        self._tokens, self._temperature = result_tokens, temperature

    def preflight(self, tasks: list[Any]) -> None:
        _Task.all(tasks)

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        task, self._seed = _Task.of(options["task"]), seed_of(seed, options.get("sample", 0))
        asked = [{"role": "user", "content": task.prompt}]
        system = [{"role": "system", "content": task.system}] if task.system else []
        messages = [*system, *(asked if isinstance(task.prompt, str) else task.prompt)]
        self._story = Story.opening(messages)
        return messages, {"tools": task.tools, "choices": task.choices, "outcome": 0.0}

    async def step(self, action: Action) -> Result:
        did = text_of({"content": str(action), "tool_calls": action.tool_calls})
        story = self._story.then("action", did)
        status = (await self._ask(story.asking_status, STATUSES)).strip()
        if status not in STATUSES:
            raise ModelError(f"env.world_model gave no status, but {status!r:.60}")
        if status != CONTINUES:
            return None, 0.0, True, False, {"outcome": float(status == SUCCEEDED)}
        self._story = story.then("result", result := await self._ask(story.asking_result))
        return result, 0.0, False, False, {"state": digest(self._story.lines)}

    def fork(self, seed: int) -> Self:
        twin = copy(self)
        twin._seed = seed
        return twin

    async def _ask(self, prompt: list[Message], choices: Sequence[str] | None = None) -> str:
        reply = await self._chat.reply(
            prompt,
            choices=choices,
            seed=seed_of(self._seed, prompt),
            temperature=self._temperature,
            max_tokens=self._tokens,
        )
        return text_of(reply)
