"""Agents written with the OpenAI Agents SDK, recorded and trained with only their URL changed."""

import asyncio
import json
from functools import partial

import pytest

import perstep
from perstep.core.settings import PolicySettings
from perstep.models.local import LocalModel
from perstep.serve.agent import AgentEnv

import tiny
from helpers import ROOT, play

pytestmark = pytest.mark.slow

agents = pytest.importorskip("agents")
agents.set_tracing_disabled(True)

TURNS = [
    '<tool_call>{"name":"transfer_to_clerk","arguments":{}}</tool_call>',
    'go<tool_call>{"name":"find","arguments":{"order":"7"}}</tool_call>',
    "in Oslo",
]


@agents.function_tool
def find(order: str) -> str:
    """Say where an order is."""
    return f"{order}: Oslo"


def config(base_url, responses=True):
    provider = agents.OpenAIProvider(base_url=base_url, api_key="unused", use_responses=responses)
    return agents.RunConfig(model_provider=provider, tracing_disabled=True)


async def desk(task, base_url, responses=True, streams=False):
    clerk = agents.Agent(name="clerk", instructions="Find it.", tools=[find])
    greeter = agents.Agent(name="greeter", instructions="Pass it on.", handoffs=[clerk])
    given = {"input": "Where is 7?", "run_config": config(base_url, responses)}
    if streams:
        result = agents.Runner.run_streamed(greeter, **given)
        assert [event async for event in result.stream_events()]
    else:
        result = await agents.Runner.run(greeter, **given)
    return (result.last_agent.name, result.final_output) == ("clerk", "in Oslo")


async def summariser(task, base_url, responses=False):
    """Talks twice, has a second role sum up, and goes on from that and its last reply."""
    talker, items = agents.Agent(name="talker", instructions="Talk."), []
    for text in (f"room {task['seed'] % 9}", "go on"):
        asked = [*items, {"role": "user", "content": text}]
        items = (
            await agents.Runner.run(talker, asked, run_config=config(base_url, responses))
        ).to_input_list()
    scribe = agents.Agent(name="scribe", instructions="Sum up.")
    summary = await agents.Runner.run(
        scribe, items[:3], run_config=config(f"{base_url}/roles/scribe", responses)
    )
    short = [{"role": "user", "content": f"So far: {summary.final_output}"}, items[-1], items[2]]
    last = await agents.Runner.run(talker, short, run_config=config(base_url, responses))
    return sum(map(ord, last.final_output)) % 5 / 4


def holds(context, ids):
    return any(context[i : i + len(ids)] == ids for i in range(len(context)))


def check_desk(episode):
    handoff, lookup, answer = episode.steps
    assert [tool["function"]["name"] for tool in episode.tools] == ["transfer_to_clerk"]
    assert [tool["function"]["name"] for tool in lookup.tools] == ["find"]
    assert (lookup.context[0]["content"], lookup.observation[0]["content"]) == (
        "Find it.",
        "7: Oslo",
    )
    assert all(holds(answer.tokens.context, step.tokens.action) for step in (handoff, lookup))


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("responses", [True, False])
def test_tools_and_a_handoff_are_recorded_and_played(serve, model_folder, says, responses, streams):
    says(*TURNS * 2)
    run, served = partial(desk, responses=responses, streams=streams), serve(model_folder)
    assert asyncio.run(run(None, f"{served.url}v1"))
    [recorded] = served.stop()
    check_desk(recorded)
    policy = LocalModel(tiny.engine(), PolicySettings(max_tokens=99))
    [played] = play(partial(AgentEnv, run), policy)
    check_desk(played)
    assert played.success
    assert played.steps[-1].tokens.context == recorded.steps[-1].tokens.context


@pytest.mark.parametrize("streams", [False, True])
def test_responses_are_recorded_before_another_server(serve, model_folder, says, streams):
    says(*TURNS)
    behind = serve(model_folder)
    before = serve(f"{behind.url}v1")
    assert asyncio.run(desk(None, f"{before.url}v1", streams=streams))
    [relayed], [sampled] = before.stop(), behind.stop()
    assert [(s.action, s.observation, s.context) for s in relayed.steps] == [
        (s.action, s.observation, s.context) for s in sampled.steps
    ]


def test_a_summarising_agent_is_recorded(serve, model_folder, says):
    says("go", "left", "went left", "up")
    served = serve(model_folder)
    outcome = asyncio.run(summariser({"seed": 0}, f"{served.url}episodes/a/v1", responses=True))
    served.note("episodes/a/v1", outcome=outcome)
    [episode] = served.stop()
    assert ([s.agent for s in episode.steps], episode.outcome) == (
        [None, None, "scribe", None],
        outcome,
    )
    shown = [message["content"] for message in episode.steps[3].context]
    assert shown == ["Talk.", "So far: went left", "left", "go on"]


def test_a_summarising_agent_is_trained_on_what_it_sampled(model_folder, tmp_path):
    sizes = {"tasks": 2, "samples": 4, "eval_episodes": 2, "max_tokens": 4}
    perstep.train(agent=summariser, model=model_folder, out=tmp_path / "run", updates=1, **sizes)
    row = json.loads((tmp_path / "run" / "metrics.jsonl").read_text())
    assert row["logprob_gap"] < 1e-5
    assert (row["failed"], row["steps"], row["grad_norm"] > 0) == (0, 32, True)
    stock = tiny.model()
    for episode in perstep.read(tmp_path / "run" / "episodes"):
        assert holds(episode.steps[3].tokens.context, episode.steps[1].tokens.action)
        for tokens in (step.tokens for step in episode.steps):
            truth = tiny.stock_logprobs(stock, tokens.context, tokens.action)
            assert tokens.logprobs == pytest.approx(truth.tolist(), abs=1e-4)


def test_the_example_runs_and_can_succeed(cli, model_folder, says):
    says("63", '<tool_call>{"name":"find","arguments":{"order":"63"}}</tool_call>', "Perth")
    example = ROOT / "examples" / "help_desk.py"
    assert cli(f"run --agent {example}:run --model {model_folder} --tasks 1 --out a.jsonl")[0] == 0
    [episode] = perstep.read("a.jsonl")
    assert [step.agent for step in episode.steps] == ["reader", "clerk", "clerk"]
    assert episode.outcome == 1
