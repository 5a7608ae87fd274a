"""Agents of four frameworks, which know nothing of perstep: recorded by `serve`, and played."""

import json
import os
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import pytest

import perstep
from perstep.core.steps import calls
from perstep.models.local import LocalModel
from perstep.serve.agents import pooled
from perstep.serve.agents.variables import pointing_at
from perstep.serve.interpreter import Interpreter

import tiny
from helpers import ROOT

THEIRS = Path(os.environ.get("PERSTEP_TEST_FRAMEWORKS", ROOT / ".venv" / "frameworks"))

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not THEIRS.exists(), reason="run `make .venv/frameworks/.installed`"),
]

QUIET = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
APIS = ("chat", "responses", "messages")
WAYS = {  # the APIs, and the forms of the answer
    "anthropic": [("messages", "text"), ("messages", "schema"), ("runner", "text")],
    "openai_agents": [*product(APIS[:2], ["text", "schema"])],
    "langgraph": [*product(APIS, ["text", "schema", "tool"]), ("thinking", "text")],
    "pydantic_ai": [*product(APIS, ["text", "schema", "tool"]), ("thinking", "text")],
}
LOOK_UP = '<tool_call>{"name": "find", "arguments": {"order": "7"}}</tool_call>'
ANSWERS = {
    "text": "in Oslo",
    "schema": '{"city": "Oslo"}',
    "tool": '<tool_call>{"name": "Place", "arguments": {"city": "Oslo"}}</tool_call>',
}


@pytest.fixture(params=WAYS)
def agent(request, monkeypatch):
    """Yield a framework's function and its tasks, having scripted the model's replies to them."""
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    tasks = [
        {"question": f"Where is 7? ({api}, {output}, {streams})", "api": api, "output": output}
        | {"streams": streams}
        for api, output in WAYS[request.param]
        for streams in ([False, True] if output == "text" else [False])
    ]
    write = dictating(reply for task in tasks for reply in replies(task))
    monkeypatch.setattr(LocalModel, "_seat", lambda _: nullcontext(write))
    yield f"{Path(__file__).parent}/frameworks/with_{request.param}.py:run", tasks
    pooled.dismiss()


def replies(task):
    thought = "<think>Look it up.</think>" if task["output"] == "text" else ""
    return thought + LOOK_UP, ANSWERS[task["output"]]


def dictating(texts):
    """Write each text in the shortest tokens that its grammar allows, as no tokenizer would."""
    tokenizer = tiny.tokenizer()
    pieces = {token: tokenizer.decode([token]) for token in range(len(tokenizer))}
    shortest = sorted(pieces, key=lambda token: len(pieces[token]))

    async def write(sample):
        text = next(texts)
        while not sample.done:
            left = text.removeprefix(tokenizer.decode(sample.action))
            fitting = [t for t in shortest if left.startswith(pieces[t])] if left else [tiny.END]
            allowed = (one for one in fitting if not sample.grammar or sample.grammar.allows(one))
            token = next(allowed, None)
            assert token, f"the grammar forbids {left!r}"
            sample.append(token, -1.0)

    return write


def check(episodes, tasks):
    assert [episode.messages[1]["content"] for episode in episodes] == [
        task["question"] for task in tasks
    ]
    for episode, task in zip(episodes, tasks, strict=True):
        first, second = episode.steps
        [call], [result] = calls(first), first.observation
        assert "Find it." in episode.messages[0]["content"]
        assert (call.name, call.arguments) == ("find", {"order": "7"})
        assert (result["tool_call_id"], result["content"]) == (call.id, "7: Oslo")
        assert "Oslo" in second.text
        assert (second.context, second.tools) == (None, None), task
        whole = first.tokens.context + first.tokens.action
        assert second.tokens.context[: len(whole)] == whole, task


def test_serve_records_each_conversation_as_one_sequence(agent, serve, model_folder):
    (function, tasks), served = agent, serve(model_folder, max_tokens=200)
    process = Interpreter(THEIRS, pointing_at(f"{served.url}v1"))
    try:
        assert all(process.submit(function, task).result(300) for task in tasks)
    finally:
        process.kill()
    check(served.stop(), tasks)


def test_a_run_plays_each_as_one_sequence(agent, model_folder, tmp_path):
    function, tasks = agent
    (data := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    own = {"env.data": str(data), "env.python": str(THEIRS)}
    episodes = perstep.run(
        agent=function, model=model_folder, samples=1, concurrency=1, max_tokens=200, **own
    )
    assert [(episode.reason, episode.outcome) for episode in episodes] == [(None, 1)] * len(tasks)
    check(episodes, tasks)
