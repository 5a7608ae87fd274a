"""`perstep serve` over the engine, through OpenAI's own client."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from schemas import closed, tool

from perstep.engine import sampling
from perstep.engine.scheduler import Sampler
from perstep.serve import endpoint

import tiny

encode = tiny.tokenizer().encode
CALL = '<tool_call>{"name":"find","arguments":{"q":1}}</tool_call>'
FIND = {"name": "find", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FIND}, {"type": "function", "function": {"name": "idle"}}]
HI = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


@pytest.fixture
def served(serve, model_folder):
    return serve(model_folder, max_tokens=80)


@pytest.mark.parametrize("temperature", [0, 1e-42])
def test_a_greedy_reply_is_that_of_stock_transformers(served, model_folder, temperature):
    reply = served.chat("hi", temperature=temperature, max_tokens=6)
    prompt = tiny.tokenizer().apply_chat_template(
        HI["messages"], add_generation_prompt=True, return_tensors="pt"
    )
    size = prompt["input_ids"].shape[1]
    ids = tiny.model().generate(**prompt, do_sample=False, max_new_tokens=6)[0, size:].tolist()
    ChatCompletion.model_validate(reply.model_dump())
    assert reply.choices[0].message.content == tiny.tokenizer().decode(ids)
    assert reply.choices[0].finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (size, 6)
    assert [model.id for model in served.client().models.list()] == [model_folder]
    assert served.stop()[0].steps[0].tokens.action == ids


def test_a_seed_repeats_its_choices_and_each_is_a_step(served):
    def texts(**options):
        reply = served.chat("hi", path="episodes/a/v1", max_tokens=5, n=3, **options)
        return [choice.message.content for choice in reply.choices]

    first = texts(seed=-7)
    assert first == texts(seed=-7) != texts()
    assert len(set(first)) == 3
    [episode] = served.stop()
    assert [step.text for step in episode.steps[:3]] == first
    assert [step.context for step in episode.steps[:3]] == [None, HI["messages"], HI["messages"]]


@pytest.mark.parametrize("path", ["v1", "episodes/a/v1"])
def test_an_echoed_reply_keeps_its_sampled_ids(served, says, path):
    """Pitfall: "ca" and "t" come back as the text "cat", which encodes as one id."""
    says(ids := [*encode("ca"), *encode("t")], "go")
    assert served.chat("hi", path=path).choices[0].message.content == "cat"
    served.chat("hi", "cat", "more", path=path)
    [episode] = served.stop()
    first, second = (step.tokens for step in episode.steps)
    assert second.context[: len(first.context) + 3] == [*first.context, *ids, tiny.END]
    assert episode.steps[0].observation == [{"role": "user", "content": "more"}]
    assert episode.steps[1].context is None


def test_text_arrives_while_the_reply_is_being_written(served, monkeypatch):
    left, seen = [*encode("go"), *encode(" left"), tiny.END], threading.Event()

    def draw(*_):
        assert len(left) > 1 or seen.wait(60)
        return [left.pop(0)]

    monkeypatch.setattr(sampling, "_draw_free", draw)
    stream = served.chat("hi", stream=True, stream_options={"include_usage": True})
    first = next(stream)
    seen.set()
    *chunks, usage = [first, *stream]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "go left"
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert usage.usage.completion_tokens == len(encode("go left")) + 1


@pytest.mark.parametrize(
    ("written", "options", "text", "calls"),
    [
        ("é猫 ;go;; up", {"stop": ";;"}, "é猫 ;go", 0),
        (f"a <b\n{CALL}\n{CALL}", {"tools": TOOLS}, "a <b", 2),
        ('{"name": "find", "arguments": {}}', {"tools": TOOLS}, "", 1),
        ("go <tool_call>oops ", {"tools": TOOLS}, "go <tool_call>oops ", 0),
    ],
)
def test_a_stream_adds_up_to_the_whole_reply(served, says, written, options, text, calls):
    says(written)
    chunks = served.chat("hi", stream=True, max_tokens=200, **options)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content or "" for delta in deltas) == text
    assert len({call.id for delta in deltas for call in delta.tool_calls or ()}) == calls
    assert served.stop()[0].steps[0].action["content"] == text


def test_a_forced_call_shows_one_tool_and_keeps_its_ids_in_the_next_turn(served):
    tools = [tool("find", closed(["q"], q={"enum": [1]})), TOOLS[1]]
    choice = {"type": "function", "function": {"name": "find"}}
    [reply] = served.chat("hi", tools=tools, tool_choice=choice).choices
    [call] = reply.message.tool_calls
    assert (reply.finish_reason, call.function.arguments) == ("tool_calls", '{"q": 1}')
    result = {"role": "tool", "tool_call_id": call.id, "content": "7"}
    served.client().chat.completions.create(
        model="m", messages=[*HI["messages"], reply.message, result], tools=tools[:1]
    )
    first, second = (step.tokens for step in served.stop()[0].steps)
    shown = tiny.tokenizer().decode(first.context)
    assert "idle" not in shown
    assert second.context[: len(first.context + first.action)] == first.context + first.action


def test_responses_have_openais_shapes_and_can_be_chained(served, says):
    says(f"go{CALL}", "done")
    tools = [{"type": "function", **FIND}]
    events = list(
        served.client().responses.create(
            model="m", instructions="Old.", input="hi", tools=tools, stream=True
        )
    )
    for one in events[2:-1]:
        TypeAdapter(ResponseStreamEvent).validate_python(one.model_dump())
    assert [one.sequence_number for one in events] == list(range(len(events)))
    said, call = events[-1].response.output
    assert (said.content[0].text, call.name, json.loads(call.arguments)) == ("go", "find", {"q": 1})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "7"}
    answer = served.client().responses.create(
        model="m", instructions="New.", input=[result], previous_response_id=events[0].response.id
    )
    assert Response.model_validate(answer.model_dump()).output_text == "done"
    [episode] = served.stop()
    assert [m["content"] for m in episode.steps[1].context] == ["New.", "hi", "go", "7"]


def test_requests_share_a_batch_and_a_client_that_leaves_frees_its_place(served, monkeypatch):
    sizes, left_alone = [], threading.Event()

    def draw(table, rows, rngs):  # the first never ends, and the others end once all four are in
        sizes.append(len(rows))
        return [40, *[tiny.END if len(rows) == 4 else 40] * (len(rows) - 1)]

    step = Sampler.step

    def watched(sampler, new):
        finished = step(sampler, new)
        if not len(sampler):
            left_alone.set()
        return finished

    monkeypatch.setattr(sampling, "_draw_free", draw)
    monkeypatch.setattr(Sampler, "step", watched)
    clients = [served.client() for _ in range(3)]
    with served.chat("first", stream=True, max_tokens=2000), ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda one: one.chat.completions.create(**HI, max_tokens=2000), clients))
    assert left_alone.wait(60)
    assert max(sizes) == 4
    assert len(sizes) < 2000
    assert len(served.stop()) == 3


def test_options_are_refused_or_warned_of(served, caplog):
    def post(route="chat/completions", **keys):
        return served.http.post(f"v1/{route}", json=HI | {"max_tokens": 1} | keys)

    assert "x-perstep-ignored" not in post(top_p=1, user="u", logprobs=False).headers
    assert (
        post(presence_penalty=0.5, **{"a\nb": 1}).headers["x-perstep-ignored"]
        == "a\\nb, presence_penalty"
    )
    assert "presence_penalty is ignored" in caplog.text
    picture = [{"type": "image_url", "image_url": {"url": "data:,"}}]
    for keys, cause in [
        ({"response_format": {"type": "grammar"}}, "response_format.type"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"n": 0}, "n: input should be greater"),
        ({"temperature": "hot"}, "temperature"),
        ({"messages": []}, "no messages"),
        ({"messages": [{"role": "cat", "content": "x"}]}, "unknown role"),
        ({"messages": [{"role": "user", "content": picture}]}, "has an image"),
        ({"route": "responses", "input": [{"type": "item_reference"}]}, "item_reference"),
        ({"route": "responses", "input": "x", "conversation": "c"}, "whole conversation"),
    ]:
        answer = post(**keys)
        assert answer.status_code == 400
        assert cause in answer.json()["error"]["message"]
    with pytest.raises(openai.BadRequestError) as refused:
        served.chat("long " * 3000, stream=True)
    assert refused.value.code == "context_length_exceeded"
    assert len(served.stop()) == 2


def test_size_nesting_and_other_sites_are_refused(served, monkeypatch):
    def status(content, **headers):
        headers = {"Content-Type": "application/json"} | headers
        return served.http.post("v1/chat/completions", content=content, headers=headers).status_code

    monkeypatch.setattr(endpoint, "MOST_BYTES", 5000)
    good = json.dumps(HI | {"max_tokens": 1})
    assert status(good) == 200
    assert status(good + " " * 5000) == status(iter([good.encode(), b" " * 5000])) == 413
    assert status(f'{good[:-1]}, "user": {"[" * 70 + "]" * 70}}}') == 400
    assert status("[" * 2000) == status("[]") == status(b"\xff") == 400
    assert status(good, Host="other.example") == status(good, Origin="http://other.example") == 403
    assert status(good, **{"Content-Type": "text/plain"}) == 415
    assert served.http.get("v1/chat/completions").status_code == 405
    assert served.http.get("docs").status_code == 404
