"""tau2-bench, with its own prompts, tools, simulated user, orchestrator and scoring."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias

from perstep.core.episode import WEIGHT, Message, canonical
from perstep.core.errors import InputError
from perstep.core.loading import Location
from perstep.core.protocols import Action, ContextOverflowError, ModelError
from perstep.core.steps import action_message
from perstep.envs.base import seed_of
from perstep.formats.readers.tau2 import BROKEN, LIMITS, conversation, reference
from perstep.formats.records import Object
from perstep.models.base import Request
from perstep.models.loading import open_model
from perstep.models.usage import is_dry_run
from perstep.rollout.environment import EnvError
from perstep.serve import interpreter
from perstep.serve.ask import Ask, Reply, RequestError
from perstep.serve.bridge import Bridge
from perstep.serve.notes import Note
from perstep.serve.options import Options

_RUNNER = Path(__file__).with_name("tau2_runner.py")
_Option: TypeAlias = Literal[
    "max_steps", "max_errors", "enforce_communication_protocol", "retrieval_config"
]
_REFUSED = (
    "tau2 ended the conversation at this reply. It refuses one that is empty, a call whose "
    "arguments are not a JSON object, and, if the protocol is enforced, text beside a call."
)


class Tau2(Bridge):
    """A customer-service domain of tau2-bench, which runs in a Python of its own.

    Args:
        domain: Such as `retail`, `airline` or `telecom`.
        user: The model that plays the customer.
        judge: The model that checks assertions in natural language. By default, the user's.
        split: The tasks, such as `base` or `test`. By default `train`, with `test` held out.
        options: Settings of `tau2 run`.
        python: The virtual environment that has tau2-bench.
    """

    defaults: ClassVar[dict[str, Any]] = {"max_steps": 200, "step_timeout": 600}

    def __init__(
        self,
        domain: str,
        user: Location,
        judge: Location | None = None,
        split: str | None = None,
        options: dict[_Option, Any] | None = None,
        python: interpreter.Python | None = None,
    ) -> None:
        super().__init__()
        self._settings = dict[str, Any]((options or {}).items(), domain=domain)
        if domain == "banking_knowledge" and not self._settings.get("retrieval_config"):
            raise InputError(
                "by default banking_knowledge pays OpenAI for embeddings, outside max_cost. Name "
                """its retrieval, as in --set 'env.options={retrieval_config="bm25"}'"""
            )
        self._split, self._python = split, python
        self._models = {"user": open_model(str(user)), "judge": open_model(str(judge or user))}
        self._news: list[Object] = []  # tau2's messages since the agent's last
        self._termination: str | None = None

    def task_splits(self) -> tuple[list[Any], list[Any]]:
        training, held_out = self._call_now("tasks", self._split)
        return training, held_out

    def preflight(self, tasks: Sequence[Any]) -> None:
        self._call_now("check", tasks)

    async def play(self, task: Any, base_url: str) -> Object:
        simulate = f"{_RUNNER}:simulate"
        run = await interpreter.call(self._python, simulate, self._settings, task, base_url)
        self._news, self._termination = run["news"], run["ending"]
        for note in _expected_calls(run["matches"]):
            self.note(note)
        if self._termination in BROKEN:
            raise EnvError("the simulated user wrote an empty or malformed message")
        if not self.transcript and not self.is_over:
            raise EnvError(f"the conversation ended before the agent's turn: {self._termination}")
        if self._termination == "agent_error":
            self.note(Note(step=-1, source="protocol", score=-1, text=_REFUSED))
        return {
            "outcome": run["score"]["reward"],
            "success": run["score"]["reward"] >= 1,
            "feedback": list(_parts(run["score"])),
            "reference": reference(task.get("evaluation_criteria")),
        }

    async def answer(self, ask: Ask, options: Options) -> list[Reply]:
        """Only the agent's requests are steps. The others are sampled at temperature 0."""
        if ask.role not in self._models:
            self._news = ask.body["metadata"]["news"]
            return await super().answer(ask, options)
        if is_dry_run():  # a server's reply would be empty, which tau2 refuses
            return [Reply({"role": "assistant", "content": "Hello."})]
        seed = seed_of(self.seed, self.sample)
        request = Request(ask.messages, ask.tools, seed=seed, draw=len(ask.messages))
        reply = self._models[ask.role].with_sampling(temperature=0.0).generate(request)
        try:
            step = await reply
        except (ModelError, ContextOverflowError) as error:
            raise RequestError(f"env.{ask.role} failed: {error}", 502) from error
        return [Reply(action_message(step))]

    async def step(self, action: Action) -> tuple[list[Message], None, bool, bool, Object]:
        """Record too what the agent is never shown: the user's own calls, and the last messages."""
        observation, _, has_ended, _, info = await super().step(action)
        if has_ended or any(message.get("tool_calls") for message in self._news):
            observation = [said.message for said in conversation(self._news)]
        if not has_ended:
            return observation, None, False, False, info
        is_cut = self._termination in LIMITS
        return observation, None, not is_cut, is_cut, info | {"termination": self._termination}

    def _call_now(self, function: str, argument: Any) -> Any:
        return interpreter.call_now(self._python, f"{_RUNNER}:{function}", self._settings, argument)


def _expected_calls(matches: list[list[str]]) -> Iterator[Note]:
    """Score a step by how many expected calls it made, and its observation by the user's."""
    names = defaultdict[tuple[str, str], list[str]](list)
    for reply, requestor, name in matches:
        names[reply, requestor].append(name)
    for (reply, requestor), made in names.items():
        yield Note(
            completion=reply,
            source="expected_calls",
            score=len(made),
            text=f"The {requestor} called {', '.join(made)}, as the task expects.",
            target="observation" if requestor == "user" else "action",
        )


def _parts(score: Object) -> Iterator[Object]:
    """Yield the factors of the reward, each with what fell short. None is a term of a sum."""

    def unmet(checks: str, key: str = "met") -> list[Object]:
        return [check for check in score.get(checks) or () if not check[key]]

    def spelt(name: str, arguments: Object) -> str:
        return f"{name}({canonical(arguments)})"

    actions = [check["action"] for check in unmet("action_checks", "action_match")]
    asserted = [check["env_assertion"] for check in unmet("env_assertions")]
    said = {
        "DB": ("database", ["The database does not end as the expected calls leave it."]),
        "ACTION": ("actions", [f"Not called: {spelt(a['name'], a['arguments'])}" for a in actions]),
        "COMMUNICATE": ("communication", [c["justification"] for c in unmet("communicate_checks")]),
        "ENV_ASSERTION": (
            "env_assertions",
            [f"Not met: {spelt(one['func_name'], one['arguments'])}" for one in asserted],
        ),
        "NL_ASSERTION": (
            "nl_assertions",
            [f"Not met: {c['nl_assertion']} {c['justification']}" for c in unmet("nl_assertions")],
        ),
    }
    for part, value in (score.get("reward_breakdown") or {}).items():
        source, faults = said[part]
        text = "\n".join(faults) if value < 1 else None
        yield {"source": source, "score": value, "text": text, "meta": {WEIGHT: 0}}
