"""`response_format`, `tool_choice` and `logprobs`, through OpenAI's own client."""

import json
from functools import partial
from typing import Literal

import openai
import pydantic
import pytest
import torch
from openai.types.chat import ChatCompletion
from openai.types.responses import Response
from schemas import FORMAT, ORDER, TOOLS, closed, tool, valid_answer, valid_calls

from perstep.core.settings import PolicySettings
from perstep.engine import sampling
from perstep.models.local import LocalModel
from perstep.serve.agent import AgentEnv

import families
import helpers
import tiny

HI = [{"role": "user", "content": "hi"}]
NAMED = {"type": "function", "function": {"name": "order_part"}}


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=5)
    size: Literal["small", "large"]


@pytest.fixture
def served(serve, model_folder):
    return serve(model_folder, max_tokens=400)


def parsed(client):
    chat = client.chat.completions.parse(model="m", messages=HI, response_format=City, seed=0)
    other = client.responses.parse(model="m", input="hi", text_format=City)
    return [chat.choices[0].message.parsed, other.output_parsed]


def begin_with(monkeypatch, ids):
    draw = sampling._draw_free
    monkeypatch.setattr(
        sampling, "_draw_free", lambda *given: [ids.pop(0)] if ids else draw(*given)
    )


def calls(reply):
    return [valid_calls(choice.message.model_dump()) for choice in reply.choices]


def test_a_random_model_answers_in_the_format(served):
    assert [type(city) for city in parsed(served.client())] == [City, City]
    [cut] = served.chat("hi", response_format={"type": "json_object"}, max_tokens=2).choices
    assert (cut.message.content[0], cut.finish_reason) == ("{", "length")


def test_tool_choice_is_enforced(served):
    chat = partial(served.chat, "hi", tools=TOOLS, seed=1, n=4)
    assert calls(chat(tool_choice=NAMED)) == [["order_part"]] * 4
    single = calls(chat(tool_choice="required", parallel_tool_calls=False))
    assert [len(names) for names in single] == [1] * 4
    some = {"mode": "required", "tools": [{"type": "function", "function": {"name": "order"}}]}
    allowed = calls(chat(tool_choice={"type": "allowed_tools", "allowed_tools": some}))
    assert {name for names in allowed for name in names} == {"order"}
    for choice in chat(tool_choice="none", response_format=FORMAT).choices:
        valid_answer(choice.message.content)


def test_a_strict_tool_of_the_responses_api_is_held_to_its_schema(served, monkeypatch):
    find = {"type": "function", "name": "find", "parameters": closed(["q"], q={"enum": [1, 2]})}
    begin_with(monkeypatch, tiny.tokenizer().encode("<tool_call>"))
    answer = served.client().responses.create(
        model="m", input="hi", tools=[find | {"strict": True}], parallel_tool_calls=False
    )
    [call] = answer.output
    assert (call.name, json.loads(call.arguments)["q"] in (1, 2)) == ("find", True)


def test_a_model_thinks_freely_before_its_answer(serve, tmp_path, monkeypatch):
    begin_with(monkeypatch, families.tokenizer("qwen3_5_think").encode("No {.</think>"))
    served = serve(families.save(tmp_path / "model", "qwen3_5_think"))
    [choice] = served.chat("hi", response_format=FORMAT, logprobs=True, seed=0).choices
    assert choice.message.reasoning_content == "No {."
    valid_answer(choice.message.content)
    spelt = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert spelt.decode() == choice.message.content


def test_a_schema_that_cannot_be_enforced_is_refused_by_its_cause(served, caplog):
    def formatted(schema, strict=True):
        wanted = {"name": "a", "schema": schema, "strict": strict}
        return {"response_format": {"type": "json_schema", "json_schema": wanted}}

    unique = {"type": "array", "items": {"enum": [1]}, "maxItems": 1, "uniqueItems": True}
    chain = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(3000)}
    for options, cause in [
        (formatted({"type": "text"}, strict=False), "Invalid type: text"),
        (formatted(unique), "uniqueItems"),
        (formatted({"type": "integer", "minimum": 3, "maximum": 1}), "Unsatisfiable"),
        (formatted({"$ref": "#/$defs/0", "$defs": chain}), "over 2,000 keys"),
        (formatted({"type": "string", "pattern": "a?" * 9000}), "a pattern"),
        (formatted({"$ref": "#"}), "cannot be enforced"),
        ({"tools": [tool("find", closed([], q=unique), strict=True)]}, "tool 'find'"),
        ({"tools": TOOLS[1:], "tool_choice": NAMED}, "not among the tools"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            served.chat("hi", **options)
    assert served.chat("hi", **formatted(unique, False)).choices[0].message.content in ("[]", "[1]")
    assert "uniqueItems" in caplog.text
    assert len(served.stop()) == 1


@pytest.mark.parametrize("temperature", [0, 0.6])
def test_logprobs_are_those_of_stock_transformers_at_any_temperature(served, temperature):
    options = {"temperature": temperature, "max_tokens": 6, "seed": 0}
    reply = served.chat("hi", logprobs=True, top_logprobs=3, **options)
    ChatCompletion.model_validate(reply.model_dump())
    entries = reply.choices[0].logprobs.content
    chunks = served.chat("hi", logprobs=True, top_logprobs=3, stream=True, **options)
    pieces = [chunk.choices[0].logprobs.content for chunk in chunks if chunk.choices[0].logprobs]
    assert len(pieces) > 1
    assert [e.bytes for piece in pieces for e in piece] == [e.bytes for e in entries]
    assert served.chat("hi", **options).choices[0].logprobs is None
    step = served.stop()[0].steps[0]
    context, action = step.tokens.context, step.tokens.action
    with torch.no_grad():
        logits = tiny.model()(torch.tensor([context + action])).logits[0, len(context) - 1 : -1]
    for entry, token, row in zip(entries, action, logits.log_softmax(-1), strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        best = [other.logprob for other in entry.top_logprobs]
        assert best == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    assert "token_logprobs" not in step.meta


def test_logprobs_are_among_what_a_schema_allows_and_leave_out_a_stop_string(served, says):
    digit = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [1, 2]}}}
    reply = served.chat("hi", response_format=digit, logprobs=True, top_logprobs=5)
    [entry] = reply.choices[0].logprobs.content
    assert sorted(other.token for other in entry.top_logprobs) == ["1", "2"]
    odds = torch.tensor([other.logprob for other in entry.top_logprobs]).exp()
    assert odds.sum().item() == pytest.approx(1)
    says("é go; up")
    chunks = served.chat("hi", logprobs=True, stop="; u", stream=True)
    logprobs = filter(None, (chunk.choices[0].logprobs for chunk in chunks))
    spelt = bytes(byte for some in logprobs for entry in some.content for byte in entry.bytes)
    assert spelt.decode() == "é go"


def test_the_responses_api_has_logprobs_too(served, says):
    says("left", "left")
    asked = {"model": "m", "input": "hi", "include": ["message.output_text.logprobs"]}
    answer = served.client().responses.create(**asked, top_logprobs=2)
    Response.model_validate(answer.model_dump())
    [entry] = answer.output[0].content[0].logprobs
    assert (entry.token, len(entry.top_logprobs)) == ("left", 2)
    events = served.client().responses.create(**asked, stream=True)
    [[streamed]] = [one.logprobs for one in events if one.type == "response.output_text.delta"]
    assert streamed.logprob == pytest.approx(entry.logprob, abs=1e-5)


def longest(episodes):
    return [(episode, len(episode.steps[-1].text)) for episode in episodes]


def test_a_search_keeps_to_the_format(serve, model_folder):
    served = serve(model_folder, search="best-of-n", judge=f"{__file__}:longest", branches=2)
    [choice] = served.chat("hi", response_format=FORMAT, logprobs=True).choices
    valid_answer(choice.message.content)
    assert choice.logprobs.content


def test_an_agent_in_a_run_gets_the_same():
    def run(task, url):
        client = openai.OpenAI(base_url=url, api_key="unused")
        chat = partial(client.chat.completions.create, model="m", messages=HI)
        assert [type(city) for city in parsed(client)] == [City, City]
        assert calls(chat(tools=[tool("order_part", ORDER)], tool_choice=NAMED)) == [["order_part"]]
        with pytest.raises(openai.BadRequestError, match="Invalid type"):
            chat(tools=[tool("find", closed([], q={"type": "int"}), strict=True)])
        [choice] = chat(max_tokens=3, logprobs=True).choices
        return sum(entry.logprob for entry in choice.logprobs.content)

    [episode] = helpers.play(partial(AgentEnv, run), LocalModel(tiny.engine(), PolicySettings()))
    assert episode.outcome == pytest.approx(sum(episode.steps[-1].tokens.logprobs), abs=1e-5)
    assert [bool(step.tokens.allowed) for step in episode.steps] == [True, True, True, False]
