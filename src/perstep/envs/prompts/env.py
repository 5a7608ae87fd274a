"""A data set of prompts, scored by reward functions that were written for TRL, verl or perstep."""

from functools import partial
from importlib.util import find_spec
from typing import Annotated, Any, ClassVar, TypeAlias

from pydantic import BeforeValidator

from perstep.core.episode import Message
from perstep.core.errors import InputError, log, unknown
from perstep.core.protocols import Action, Group, Part
from perstep.core.steps import VERBATIM, calls
from perstep.envs import hooks
from perstep.envs.base import Start, in_task
from perstep.envs.prompts import loading, trl_tools
from perstep.envs.prompts.completions import Completion
from perstep.envs.prompts.loading import Entries
from perstep.envs.prompts.rewards import Reward, named, verdicts
from perstep.envs.prompts.signatures import ground_truth
from perstep.envs.prompts.trl_tools import Session
from perstep.envs.single import Prompted

_VERLS_CODE = ("apps", "codecontests", "codeforces", "taco")  # values of `data_source`


def _factories(given: Any) -> Any:
    if isinstance(given, dict):
        return {name: loading.saved(factory, as_table=False) for name, factory in given.items()}
    return loading.saved(given, as_table=False)


Factories: TypeAlias = Annotated[Any, BeforeValidator(_factories)]


class Prompts:
    """The policy answers a row's prompt, and the return is the weighted sum of the rewards.

    Args:
        rewards: Functions with TRL's signature, verl's or ours, and reward models.
        reward_weights: One for each reward. By default, all are 1.
        success: The reward at whose score of 1 or more an episode is a success.
        tools: Functions that the policy may call until it replies in words, as in TRL.
        environment_factory: TRL's class of that name, or several by the row's `environment`.
        verbatim: Whether a prompt of plain text is continued as it is, with no chat template.
    """

    defaults: ClassVar[dict[str, Any]] = {"step_timeout": 3600}

    def __init__(
        self,
        rewards: Entries | None = None,
        reward_weights: list[float] | None = None,
        success: str | None = None,
        tools: Entries | None = None,
        environment_factory: Factories = None,
        verbatim: bool = False,
    ) -> None:
        self._entries, self._weights, self._success = rewards or [], reward_weights, success
        self._tools, self._factories, self._verbatim = tools or [], environment_factory, verbatim
        self.side_effects = bool(tools or environment_factory)
        if verbatim and self.side_effects:
            raise InputError("env.verbatim cannot go with tools, which need the chat template")

    def preflight(self, tasks: list[Any]) -> None:
        loading.forget()
        trl_tools.forget()
        if not self._factories:
            Prompted.all(tasks)
        rows, factories = list(map(self._row_of, tasks or [None])), {}
        for number, row in enumerate(rows, 1):
            with in_task(number):
                factories[self._factory(row)] = row
                self._inspect(row)
        for factory, row in factories.items():
            session = Session(self._functions(), factory)
            if not (rewards := self._rewards(row, session)):
                raise InputError(
                    "give env.rewards: file.py:name, or exact or math to compare the reply with "
                    "the column answer. For verl's data, installing verl brings its scorers."
                )
            for reward in rewards:
                reward.preflight(rows, has_environments=bool(factory))
        names = [reward.name for reward in rewards]
        if self._success not in (None, *names) and ground_truth(row) is None:  # or a key of verl's
            raise InputError(f"env.success: {unknown('reward', str(self._success), names)}")

    async def reset(self, *, seed: int, options: dict[str, Any]) -> Start:
        self._row = row = self._row_of(options["task"])
        self._results: tuple[list[Message], ...] = ()
        self._prompt = row.get("prompt", [{"role": "user", "content": ""}])
        make = partial(Session, self._functions(), self._factory(row))
        self._session = await hooks.call_on_main(make) if self._factories else make()
        routed = {"environment"} if isinstance(self._factories, dict) else set()
        given = {key: value for key, value in row.items() if key not in routed}
        if (added := await self._session.reset(given, seed, options.get("sample", 0))) is not None:
            self._prompt = _extended(self._prompt, added)
        if isinstance(self._prompt, list):
            shown = [m | {"content": trl_tools.shown(m.get("content"))} for m in self._prompt]
        else:
            shown = [{"role": "user", "content": self._prompt}]
            shown[0] |= {VERBATIM: True} if self._verbatim else {}
        known = (ground_truth(row), row.get("answer"), row.get("solution"))
        system = row.get("system") if isinstance(self._prompt, str) else None
        info = {"system": system, "tools": self._session.schemas or None}
        return shown, info | {"reference": next((k for k in known if k is not None), None)}

    async def step(self, action: Action) -> tuple[list[Message], None, bool, bool, dict[str, Any]]:
        wanted = calls({"tool_calls": action.tool_calls}) if self.side_effects else []
        results = [await self._session.run(call) for call in wanted]
        self._results += (results,)
        shown = [
            {"role": "tool", "tool_call_id": call.id, "content": trl_tools.shown(result["content"])}
            for call, result in zip(wanted, results, strict=True)
        ]
        return shown, None, not wanted, False, {}

    async def score_group(self, group: Group) -> list[dict[str, Any]]:
        completions = [
            Completion(
                episode, env._row, env._prompt, env._results, env._session.instance, group.tokenizer
            )
            for episode, env in [*group.earlier, *group.ended]
        ]
        rewards = await hooks.call_on_main(partial(self._rewards, self._row, self._session))
        return await verdicts(rewards, completions, group, self._success)

    def _row_of(self, task: Any) -> dict[str, Any]:
        """A question under another name is the `prompt` too. A factory's `reset` may set it."""
        row = task if isinstance(task, dict) else {} if task is None else {"prompt": task}
        if "prompt" in row or self._factories:
            return row
        return row | {"prompt": Prompted.of(row).prompt}

    def _inspect(self, row: dict[str, Any]) -> None:
        if row.get("image") or row.get("images"):
            raise InputError("images in a column are not read: put them in the prompt's messages")
        if not (self._entries or self._factories) and row.get("data_source") in _VERLS_CODE:
            raise InputError(
                f"verl's scorer for {row['data_source']} runs the model's programs with no "
                "sandbox. Use --env code, or ask for it with --set env.rewards=verl."
            )
        if isinstance(prompt := row.get("prompt"), str) and "<|" in prompt and not self._verbatim:
            log.warning("If the prompts hold a chat template already, set env.verbatim=true.")

    def _functions(self) -> list[Part]:
        return loading.functions_of(self._tools, "tool")

    def _factory(self, row: dict[str, Any]) -> Part | None:
        if isinstance(factory := self._factories, dict):
            if (name := str(row.get("environment"))) not in factory:
                raise unknown("environment", name, factory, "The column environment names one.")
            factory = factory[name]
        return loading.functions_of([factory], "environment")[0] if factory else None

    def _rewards(self, row: dict[str, Any], session: Session) -> list[Reward]:
        """verl's data has verl's own scorers by default, and an environment adds its own reward."""
        entries = self._entries
        if not (entries or self._factories) and "data_source" in row and find_spec("verl"):
            entries = ["verl"]
        functions = loading.functions_of(entries, "reward")
        weights = self._weights or [1.0] * len(functions)
        if len(weights) != len(functions):
            raise InputError(
                f"there are {len(weights)} reward_weights for {len(functions)} rewards"
            )
        if hasattr(session.instance, "get_reward"):
            functions.append(trl_tools.own_reward(type(session.instance)))
            weights = [*weights, 1.0]
        return named(functions, weights)


def _extended(prompt: Any, added: Any) -> Any:
    """Return a prompt with text, or a list of parts, at the end of its last message."""
    if isinstance(prompt, str):
        prompt = [{"role": "user", "content": prompt}]
    both = [prompt[-1]["content"], added]
    if any(isinstance(content, list) for content in both):
        both = [[{"type": "text", "text": c}] if isinstance(c, str) else c for c in both]
    return [*prompt[:-1], prompt[-1] | {"content": both[0] + both[1]}]
