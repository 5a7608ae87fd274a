"""A planner's view of a robot: after each turn, what worked, what was said, and the scene."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from PIL import Image
from pydantic import AfterValidator

from perstep.core import media
from perstep.core.errors import InputError
from perstep.core.loading import Location, located
from perstep.envs import replies
from perstep.envs.adapters.episode_rng import EpisodeRNG
from perstep.envs.adapters.gymnasium import as_text, charged, make
from perstep.envs.base import Result, Start, seed_of
from perstep.envs.commands import Command, CommandError, last_command, menu
from perstep.envs.control import memory, programs
from perstep.envs.control.robot import Robot, Skills
from perstep.envs.sandbox import Kind, Sandbox


class Control:
    """A Gymnasium environment, driven through skills.

    Args:
        id, kwargs: As for `gymnasium.make`.
        skills: A Python file of them, or `minigrid`. Without any, the one skill is `act`.
        sees: Whether the scene is told, shown, or both.
        acts: Whether a reply calls one skill, or is a program that calls many.
        corrections: Whether a correction stops the skill and is told to the policy, or is only
            kept as feedback.
        stage_reward: What each stage earns when it is first reached.
        memory: A log of earlier episodes, whose functions and corrections are recalled.
    """

    defaults: ClassVar[dict[str, Any]] = {"max_steps": 12, "step_timeout": 600}
    side_effects = False

    def __init__(
        self,
        id: str,
        kwargs: dict[str, Any] | None = None,
        skills: Annotated[str, AfterValidator(located)] | None = None,
        sees: Literal["words", "picture", "both"] = "words",
        acts: Literal["skill", "code"] = "skill",
        corrections: Literal["told", "kept", "none"] = "told",
        stage_reward: float = 0.1,
        memory: Location | None = None,
        sandbox: Kind = "auto",
    ) -> None:
        self._id, self._kwargs, self._sees = id, kwargs or {}, sees
        self._skills = Skills(skills or ("minigrid" if id.startswith("MiniGrid-") else None))
        self._sandbox = Sandbox(sandbox) if acts == "code" else None
        self._corrections, self._stage_reward, self._memory = corrections, stage_reward, memory
        self._env: Any = None
        self._turns = 0

    def preflight(self, tasks: Sequence[Any]) -> None:
        if self._sandbox:
            self._sandbox.check()
        try:
            self.reset(seed=0, options={"task": tasks[0] if tasks else None})
        finally:
            self.close()

    def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        drawn = {} if self._sees == "words" else {"render_mode": "rgb_array"}
        self._env = env = EpisodeRNG(seed).call(make, self._id, drawn | deepcopy(self._kwargs))
        self._robot = Robot(env, seed, options.get("task"), self._skills, self._stage_reward)
        if sample := options.get("sample"):
            self._robot.redraw(seed_of(seed, sample))
        mission = self._ask("mission", f"Earn a high reward in {self._id}.")
        scene, info = self._look()
        picture = media.embedded(scene[-1]) if self._sees != "words" else None
        known = memory.Memory(mission, picture, {}, [])
        known = memory.recall(str(self._memory), mission, picture) if self._memory else known
        self._library = dict(known.functions) if self._sandbox else {}
        return scene, info | {"system": self._system(known), "mission": mission}

    def step(self, action: str) -> Result:
        robot, self._heard = self._robot, list[str]()
        earned, stages = robot.earned, len(robot.stages)
        self._turns += 1
        report, notes = self._program(action) if self._sandbox else self._skill(action)
        reached = [f"Reached: {stage}." for stage in robot.stages[stages:]]
        scene, info = self._look()
        said = [{"source": memory.CORRECTION, "text": text, "score": -1} for text in self._heard]
        info |= notes | {"feedback": said, "success": robot.won}
        told = [" ".join([report, *reached]), *scene]
        seen = "\n".join(told) if self._sees == "words" else told
        return seen, robot.earned - earned, robot.ended, robot.cut, info

    def wrap_up(self) -> dict[str, Any]:
        return charged(self._robot.abandon(), self._turns)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()

    def _skill(self, action: str) -> tuple[str, dict[str, Any]]:
        try:
            if not (command := last_command(action, self._skills.all)):
                raise CommandError(f"reply with a call of {', '.join(self._skills.all)}")
            result = self._perform(command)
        except CommandError as error:
            return f"Failed: {error}", {"valid": False}
        return "Done." if result is None else f"Done: {as_text(result)}", {}

    def _program(self, action: str) -> tuple[str, dict[str, Any]]:
        assert self._sandbox
        blocks = replies.blocks(action, (*replies.PYTHON, ""))
        code = (blocks[-1] if blocks else replies.said(action)).text
        given = code, self._library, self._skills.all, self._perform
        ran = programs.run(*given, lambda: self._robot.is_over, self._sandbox)
        if ran and not ran.ok:
            return f"Failed: {ran.shown}", {"valid": False}
        self._library |= programs.functions(code)
        defined = {memory.DEFINED: "\n\n".join(self._library.values())} if self._library else {}
        return f"Done: {ran.shown}" if ran and ran.stdout else "Done.", defined

    def _perform(self, command: Command) -> Any:
        arguments = command.checked(self._skills.all[command.name], skip=1)
        if self._corrections != "none" and (
            text := self._ask("correct", None, command.name, arguments)
        ):
            self._heard.append(text)
            if self._corrections == "told":
                raise CommandError(f'a person stops you, and says "{text}"')
        return self._robot.perform(command)

    def _look(self) -> tuple[list[Any], dict[str, Any]]:
        scene: list[Any] = []
        if self._sees != "picture":
            seen = self._robot.observation
            scene.append(
                self._skills.ask("describe", None, seen, self._env.unwrapped) or as_text(seen)
            )
        if self._sees != "words":
            scene.append(self._picture())
        state = [s if isinstance(s, str) else media.mention(media.embedded(s)) for s in scene]
        state += [*self._robot.stages, self._robot.path]  # a scene omits much, such as the time
        choices = None if self._sandbox else self._ask("choices", None)
        return scene, {"state": " ".join(state), "choices": choices}

    def _picture(self) -> Image.Image:
        """Return the observation if it is a picture, and else the simulator's rendering."""
        seen = self._robot.observation
        is_picture = isinstance(seen, np.ndarray) and seen.dtype == np.uint8 and seen.ndim == 3
        if (pixels := seen if is_picture and seen.shape[2] == 3 else self._env.render()) is None:
            raise InputError(f"{self._id} renders no picture: use env.sees=words")
        return Image.fromarray(pixels)

    def _system(self, known: memory.Memory) -> str:
        how = "a Python program that calls" if self._sandbox else "one call of"
        lines = [known.mission, f"Reply with {how} these skills:", menu(self._skills.all, skip=1)]
        if "act" in self._skills.all:
            lines.append(f"The actions are {self._env.action_space}.")
        if self._library:
            lines += ["These functions worked before, and are defined:", *self._library.values()]
        if known.corrections:
            lines += ["In like situations, people have said:", *known.corrections]
        return "\n".join(lines)

    def _ask(self, name: str, otherwise: Any, *arguments: Any) -> Any:
        return self._skills.ask(name, otherwise, self._env.unwrapped, *arguments)
