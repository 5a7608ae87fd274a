"""Runs in tau2-bench's own Python, and imports nothing of perstep."""

import json
import os
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

Object = dict[str, Any]

_INSTALL = (
    "Clone https://github.com/sierra-research/tau2-bench, run `uv sync` in it, and give "
    "--set env.python=tau2-bench/.venv"
)
_ROLES = {"agent": "", "user": "/roles/user"}  # any other model that tau2 asks is its judge
_episode: ContextVar[tuple[str, Any]] = ContextVar("episode")  # its base URL and orchestrator


@cache
def _tau2() -> Any:
    """Import tau2 with its one call of LiteLLM replaced, so that it can reach no other model."""
    if not (spec := find_spec("tau2")):
        raise ImportError(f"tau2-bench is not installed in this Python. {_INSTALL}")
    if not any(Path(one, "runner").is_dir() for one in spec.submodule_search_locations or ()):
        raise ImportError(
            "the tau2 in this Python is not tau2-bench 1.0 or later (the package of that name on "
            f"PyPI is another project). {_INSTALL}"
        )
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"  # or importing it downloads prices
    import_module("loguru").logger.disable("tau2")
    tau2 = import_module("tau2")
    if not (data := tau2.utils.utils.DATA_DIR).is_dir():
        raise FileNotFoundError(f"{data} is missing: set TAU2_DATA_DIR to tau2-bench's data folder")
    tau2.utils.llm_utils.litellm.suppress_debug_info = True
    tau2.utils.llm_utils.completion = _completion
    return tau2


def _completion(model: str, messages: list[Object], tools: list[Object] | None, **_: Any) -> Any:
    """Ask perstep, which decides how each model samples, and which does any retrying."""
    base_url, orchestrator = _episode.get()
    body = {"messages": messages, "tools": tools, "metadata": {"news": _news(orchestrator)}}
    url = f"{base_url}{_ROLES.get(model, '/roles/judge')}/chat/completions"
    request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    try:
        with build_opener(ProxyHandler({})).open(request) as response:
            answer = json.load(response)
    except HTTPError as error:
        raise RuntimeError(json.load(error)["error"]["message"]) from error
    llm_utils, message = _tau2().utils.llm_utils, answer["choices"][0]["message"]
    if model not in _ROLES:  # many models put their JSON in a code block, on which tau2 would fail
        message["content"] = llm_utils.extract_json_from_llm_response(message["content"] or "")
    return llm_utils.ModelResponse(**answer)


def _news(orchestrator: Any) -> list[Object]:
    """Return all that has happened since the agent's last message, whether it sees that or not."""
    news: list[Object] = []
    for message in reversed(orchestrator.trajectory):
        if message.role == "assistant":
            break
        kept = {"role", "content", "tool_calls", "id", "requestor", "error"}
        news.append(message.model_dump(mode="json", include=kept, exclude_none=True))
    return news[::-1]


def _config(settings: Object) -> Any:
    tau2 = _tau2()
    if settings["domain"] not in (domains := tau2.registry.get_domains()):
        raise ValueError(f"env.domain must be one of {', '.join(domains)}")
    return tau2.TextRunConfig(**settings, llm_agent="agent", llm_user="user")


def tasks(settings: Object, split: str | None) -> list[list[Object]]:
    """Return the tasks to play or to train on, and those to hold out."""
    runner, domain = _tau2().runner, _config(settings).domain
    names = [split or "base"]
    if not split and {"train", "test"} <= set(runner.load_task_splits(domain) or ()):
        names = ["train", "test"]
    found = [
        [
            task.model_dump(mode="json", exclude_unset=True)
            for task in runner.load_tasks(domain, name)
        ]
        for name in names
    ]
    return [*found, []][:2]


def check(settings: Object, rows: list[Any]) -> None:
    """Raise if the domain cannot be built, or a row is not a task."""
    tau2, config = _tau2(), _config(settings)
    parsed = []
    for number, row in enumerate(rows, 1):
        try:
            parsed.append(tau2.Task.model_validate(row))
        except import_module("pydantic").ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"]])
            raise ValueError(f"task {number} is not a task of tau2-bench: {cause}") from error
    tau2.runner.build_text_orchestrator(config, parsed[0])


def simulate(settings: Object, row: Object, base_url: str) -> Object:
    """Play and score one task, as `tau2 run` does."""
    tau2, config = _tau2(), _config(settings)
    task = tau2.Task.model_validate(row)
    orchestrator = tau2.runner.build_text_orchestrator(config, task)
    _episode.set((base_url, orchestrator))
    try:
        env_kwargs = tau2.runner.build._build_env_kwargs(config, task)
        run = tau2.runner.run_simulation(orchestrator, env_kwargs=env_kwargs)
        ending, score = run.termination_reason.value, run.reward_info.model_dump(mode="json")
        news = _news(orchestrator)
    except ValueError as error:  # among them, a reply that is empty or whose JSON is bad
        if orchestrator.done and isinstance(error, json.JSONDecodeError):
            raise ValueError(f"the judge did not answer in JSON: {error.doc!r:.80}") from error
        if orchestrator.done or orchestrator.to_role not in ("agent", "user"):
            raise
        ending, score, news = f"{orchestrator.to_role.value}_error", {"reward": 0.0}, []
    matches = list(_matches(task, orchestrator.trajectory))
    return {"ending": ending, "score": score, "news": news, "matches": matches}


def _matches(task: Any, messages: list[Any]) -> Iterator[tuple[str, str, str]]:
    """Yield the agent's latest reply, who called and the tool, as each expected call is first made.

    tau2 compares only the arguments that a call has, so one that failed does not count.
    """
    expected = list((task.evaluation_criteria and task.evaluation_criteria.actions) or ())
    reply, waiting = None, []
    for message in messages:
        if message.role == "assistant":
            reply = (message.raw_data or {}).get("id")
        if message.role != "tool":
            waiting = list(message.tool_calls or ())
            continue
        call = waiting.pop(0)
        own = (one for one in expected if one.requestor == call.requestor)
        found = next((one for one in own if one.compare_with_tool_call(call)), None)
        if found and not message.error:
            expected.remove(found)
            if reply:
                yield reply, call.requestor, call.name
