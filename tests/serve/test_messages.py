"""Anthropic's Messages API, through Anthropic's own client: served, played and relayed."""

import json
from functools import partial

import anthropic
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from pydantic import TypeAdapter

from perstep.core.settings import PolicySettings
from perstep.models.local import LocalModel
from perstep.serve import hosts
from perstep.serve.agent import AgentEnv

import families
import tiny
from helpers import play
from servers import FakeServer, Raw

encode, decode = tiny.tokenizer().encode, tiny.tokenizer().decode
CALL = '<tool_call>{"name":"find","arguments":{"q":1}}</tool_call>'
CACHED = {"cache_control": {"type": "ephemeral"}}
FIND = {"name": "find", "input_schema": {"type": "object"}}
THINKING = {"type": "adaptive"}
USER = {"role": "user", "content": "hi"}
HI = {"model": "mine", "max_tokens": 99, "messages": [USER]}
TOKEN = "a-token-of-enough-length"


@pytest.fixture
def served(serve, model_folder):
    return serve(model_folder)


def client(base_url, key="sk-private"):
    return anthropic.Anthropic(base_url=base_url, api_key=key, max_retries=0)


def ask(base_url, streams=False, **keys):
    """Return the reply, having checked it and each of its events against Anthropic's types."""
    if not streams:
        return Message.model_validate(client(base_url).messages.create(**HI | keys).to_dict())
    with client(base_url).messages.stream(**HI | keys) as stream:
        for one in stream:
            if one.type.startswith(("message_", "content_block_")):
                TypeAdapter(RawMessageStreamEvent).validate_python(one.to_dict())
        return stream.get_final_message()


def look_up(task, base_url, streams=False, **keys):
    keys |= {"tools": [FIND | CACHED], "system": [{"type": "text", "text": "Be brief."} | CACHED]}
    first = ask(base_url, streams, **keys)
    use = first.content[-1]
    assert (first.stop_reason, use.name, use.input) == ("tool_use", "find", {"q": 1})
    found = {"type": "tool_result", "tool_use_id": use.id, "content": "gone", "is_error": True}
    history = [USER, first.to_param(), {"role": "user", "content": [found | CACHED]}]
    last = ask(base_url, streams, **keys, messages=history)
    assert (last.stop_reason, last.content[-1].text) == ("end_turn", "no")
    return {"outcome": 1, "reference": [block.type for block in first.content]}


def test_a_request_can_stop_the_model_thinking(serve, tmp_path):
    served = serve(families.save(tmp_path / "model", "qwen3_5_think"))
    shape = {"format": {"type": "json_schema", "schema": {"const": 7}}}
    ask(served.url, max_tokens=3)
    for streams in (False, True):
        reply = ask(served.url, streams, thinking={"type": "disabled"}, output_config=shape)
        assert [block.text for block in reply.content] == ["7"]
    actions = [step.action for episode in served.stop() for step in episode.steps]
    assert sorted(bool(one.get("reasoning_content")) for one in actions) == [False, False, True]


def is_one_sequence(episode):
    first, second = (step.tokens for step in episode.steps)
    whole = first.context + first.action
    return second.context[: len(whole)] == whole


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("thinking", [{}, {"thinking": THINKING}])
def test_thinking_and_tool_use_come_back_as_the_sampled_ids(served, says, streams, thinking):
    """Pitfall: "ca" and "t" come back as the text "cat", which encodes as one id."""
    says(*[[*encode("<think>ca"), *encode(f"t</think>go{CALL}")], "no"] * 2)
    run = partial(look_up, streams=streams, **thinking)
    blocks = run(None, served.url)["reference"]
    assert blocks == (["thinking"] if thinking else []) + ["text", "tool_use"]
    [played] = play(partial(AgentEnv, run), LocalModel(tiny.engine(), PolicySettings()))
    for episode in [*served.stop(), played]:
        assert episode.messages == [{"role": "system", "content": "Be brief."}, USER]
        assert episode.tools[0]["function"] == {"name": "find", "parameters": {"type": "object"}}
        first, second = episode.steps
        [result], [call] = first.observation, first.action["tool_calls"]
        assert result == {
            "role": "tool",
            "content": "gone",
            "tool_call_id": call["id"],
            "is_error": True,
        }
        assert (first.action["reasoning_content"], second.context) == ("cat", None)
        assert is_one_sequence(episode)
    assert played.outcome == 1


def test_of_two_equal_answers_the_one_whose_thought_came_back_is_continued(served, says):
    says("<think>left</think>go", "<think>right</think>go", "up")
    url = f"{served.url}episodes/a"
    kept, _ = (ask(url, thinking=THINKING) for _ in range(2))
    assert kept.content[0].signature
    ask(url, messages=[USER, kept.to_param(), USER])
    first, _, last = (step.tokens for step in served.stop()[0].steps)
    assert last.context[: len(first.context + first.action)] == first.context + first.action


def prefilled(task, base_url, streams=False):
    start = {"role": "assistant", "content": "ca"}
    reply = ask(base_url, streams, messages=[USER, start])
    assert [block.text for block in reply.content] == ["t go"]
    ask(base_url, messages=[USER, start, reply.to_param(), USER])
    return 1


@pytest.mark.parametrize("streams", [False, True])
def test_a_prefill_is_gone_on_from_and_is_not_trained_on(served, says, streams):
    says(*["t go", "up"] * 2)
    run = partial(prefilled, streams=streams)
    run(None, served.url)
    [played] = play(partial(AgentEnv, run), LocalModel(tiny.engine(), PolicySettings()))
    for episode in [*served.stop(), played]:
        first = episode.steps[0]
        assert (episode.messages, first.text) == ([USER], "cat go")
        assert decode(first.tokens.context).endswith("assistant\nca")
        assert first.tokens.action == [*encode("t go"), tiny.END]
        assert is_one_sequence(episode)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize(
    ("written", "keys", "text", "ending"),
    [
        ("go;; up", {"stop_sequences": ["!", ";;"]}, "go", ("stop_sequence", ";;")),
        ("go", {"stop_sequences": [";;"]}, "go", ("end_turn", None)),
        ("go left", {"max_tokens": len(encode("go"))}, "go", ("max_tokens", None)),
        ("", {}, "", ("end_turn", None)),
    ],
)
def test_a_reply_says_why_it_ended_and_what_it_used(
    served, says, streams, written, keys, text, ending
):
    says(written)
    reply = ask(served.url, streams, **keys)
    assert ([b.text for b in reply.content], reply.stop_reason, reply.stop_sequence) == (
        [text],
        *ending,
    )
    tokens = served.stop()[0].steps[0].tokens
    assert reply.usage.input_tokens == len(tokens.context)
    assert reply.usage.output_tokens == len(tokens.action)


def test_a_tool_and_a_schema_are_enforced_on_an_untrained_model(served):
    schema = {
        "type": "object",
        "properties": {"way": {"enum": ["left", "right"]}},
        "required": ["way"],
        "additionalProperties": False,
    }
    ways = [{"way": "left"}, {"way": "right"}]
    shaped = ask(served.url, output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(shaped.content[0].text) in ways
    tools = [FIND, {"name": "turn", "input_schema": schema, "strict": True}]
    choice = {"type": "tool", "name": "turn", "disable_parallel_tool_use": True}
    [use] = ask(served.url, tools=tools, tool_choice=choice).content
    assert (use.name, use.input in ways) == ("turn", True)


def test_a_base_url_may_have_v1_or_not_and_tokens_are_counted(served):
    asked = {"model": "m", "messages": [USER], "tools": [FIND], "system": "Be brief."}
    for path in ("", "/v1", "/v1/roles/critic", "/roles/clerk/"):
        messages = client(f"{served.url}episodes/a{path}").beta.messages
        used = messages.create(**asked, max_tokens=1).usage
        assert messages.count_tokens(**asked).input_tokens == used.input_tokens
    [model] = client(served.url).models.list()
    ModelInfo.model_validate(model.to_dict())
    [episode] = served.stop()
    assert [step.agent for step in episode.steps] == [None, None, "critic", "clerk"]


def test_errors_have_anthropics_shape_and_name_the_cause(served):
    for keys, cause in [
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"mcp_servers": [{"name": "x"}]}, "mcp_servers"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"tool_choice": {"type": "any"}}, "not among the tools"),
        ({"thinking": 3}, "thinking"),
        ({"messages": [], "system": "Be brief."}, "no messages"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "no messages"),
        ({"messages": [3]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": "long " * 3000}]}, "prompt is too long"),
    ]:
        answer = served.http.post("v1/messages", json=HI | keys)
        assert (answer.status_code, answer.json()["type"]) == (400, "error")
        assert answer.json()["error"]["type"] == "invalid_request_error"
        assert cause in answer.json()["error"]["message"]
    with pytest.raises(anthropic.NotFoundError) as missing:
        client(served.url).messages.batches.list()
    assert missing.value.body["error"]["type"] == "not_found_error"
    budget = {"thinking": {"type": "enabled", "budget_tokens": 1024}, "max_tokens": 1} | CACHED
    ignored = served.http.post("v1/messages", json=HI | budget).headers["x-perstep-ignored"]
    assert ignored == "thinking.budget_tokens"


def answer(*content, stop_reason="end_turn", **usage):
    usage = {"input_tokens": 3, "output_tokens": 5} | usage
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "theirs"}
    return head | {"content": list(content), "stop_reason": stop_reason, "usage": usage}


OK = answer({"type": "text", "text": "ok"})


class Upstream(FakeServer):
    """Answers as Anthropic's server does, with `reply` for a message."""

    def __init__(self, reply=OK):
        counted = {"/count_tokens": lambda _: {"input_tokens": 7}}
        super().__init__(reply, routes=counted | {"/v1/messages": self._message})

    def _message(self, body):
        self.requests.append(body)
        return self.reply


def test_a_proxy_gives_its_own_key_and_the_clients_versions(serve, monkeypatch, tmp_path):
    monkeypatch.setenv(hosts.TOKEN, TOKEN)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-upstream")
    with Upstream() as upstream:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", root := upstream.url.removesuffix("/v1"))
        served = serve(f"{root}#theirs")
        messages = client(served.url, TOKEN).beta.messages
        messages.create(**HI, **CACHED, betas=["one", "two"], extra_query={"beta": "true"})
        assert messages.count_tokens(model="m", messages=[USER]).input_tokens == 7
        assert [model.id for model in client(served.url, TOKEN).models.list(limit=3)] == ["fake"]
        for key, status in [(TOKEN, 200), ("wrong", 401)]:
            sent = served.http.post("v1/messages", json=HI, headers={"x-api-key": key})
            assert sent.status_code == status
    assert sent.json()["error"]["type"] == "authentication_error"
    assert upstream.requests[0] == HI | CACHED | {"model": "theirs"}
    routes = ["messages?beta=true", "messages/count_tokens", "models?limit=3", "messages"]
    assert upstream.paths == [f"{upstream.root}/{route}" for route in routes]
    assert upstream.all_headers[0]["anthropic-beta"] == "one,two"
    versions = [headers["anthropic-version"] for headers in upstream.all_headers]
    assert versions == [client(root).default_headers["anthropic-version"]] * 3 + ["2023-06-01"]
    for headers in upstream.all_headers:
        assert headers["x-api-key"] == headers["authorization"].split()[1] == "sk-upstream"
        assert TOKEN not in str(headers)
    assert [episode.steps[0].text for episode in served.stop()] == ["ok", "ok"]
    assert not any(b"sk-" in file.read_bytes() for file in tmp_path.iterdir())


def test_anthropics_key_goes_to_no_other_server(serve, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "sk-for-anthropic")
    with Upstream() as upstream:
        ask(serve(upstream.url).url)
    assert "sk-" not in str(upstream.all_headers[0])


@pytest.mark.parametrize("streams", [False, True])
def test_a_proxy_records_what_the_server_behind_it_does(serve, served, says, streams):
    says(f"<think>cat</think>go{CALL}", "no", "t go", "up")
    before = serve(f"{served.url}v1")
    look_up(None, before.url, streams, thinking=THINKING)
    prefilled(None, before.url, streams)
    relayed, sampled = (
        [[(s.action, s.observation, s.context) for s in episode.steps] for episode in one.stop()]
        for one in (before, served)
    )
    assert (relayed, list(map(len, relayed))) == (sampled, [2, 2])


def test_a_client_that_continues_a_thread_is_made_to_send_its_history(serve, served, says):
    says("go", "left", "up")
    before = serve(f"{served.url}v1")
    thread = client(before.url).beta.messages.thread(model="m", max_tokens=9, system="Be brief.")
    assert [thread.send(USER).content[0].text for _ in range(3)] == ["go", "left", "up"]
    for [episode] in (before.stop(), served.stop()):
        assert [step.context for step in episode.steps] == [None] * 3


def events(*given):
    text = "".join(f"event: {one['type']}\ndata: {json.dumps(one)}\n\n" for one in given)
    return Raw(200, text.encode(), {"Content-Type": "text/event-stream"})


def test_a_stream_is_relayed_as_it_is_and_recorded_only_if_it_ends(serve):
    use = {"type": "tool_use", "id": "toolu_1", "name": "find", "input": {}}
    pieces = [{"type": "input_json_delta", "partial_json": text} for text in ('{"q"', ": 1}")]
    begun = [
        {"type": "message_start", "message": answer(stop_reason=None, cache_read_input_tokens=90)},
        {"type": "ping"},
        {"type": "content_block_start", "index": 0, "content_block": use},
        *({"type": "content_block_delta", "index": 0, "delta": piece} for piece in pieces),
    ]
    usage = {"input_tokens": None, "output_tokens": 8}
    ending = {"type": "message_delta", "delta": {"stop_reason": "max_tokens"}, "usage": usage}
    with Upstream(events(*begun, ending, {"type": "message_stop"})) as upstream:
        served = serve(upstream.url)
        relayed = served.http.post("v1/messages", json=HI | {"stream": True})
        assert relayed.content == upstream.reply.body
        upstream.reply = events(*begun, {"type": "error", "error": {"type": "overloaded_error"}})
        with pytest.raises(anthropic.APIStatusError, match="overloaded_error"):
            ask(served.url, streams=True)
        upstream.reply = events(*begun)
        upstream.reply.headers["Content-Length"] = "9999"
        with pytest.raises(anthropic.APIStatusError, match="no answer from"):
            ask(served.url, streams=True)
    [episode] = served.stop()
    [step] = episode.steps
    assert step.action["tool_calls"][0]["function"] == {"name": "find", "arguments": '{"q": 1}'}
    assert step.meta["usage"] == {"input_tokens": 93, "output_tokens": 8}
    assert episode.status == "truncated"


def test_a_budget_holds_and_refuses_what_it_cannot_bound(serve):
    def post(**keys):
        return served.http.post("v1/messages", json=HI | {"max_tokens": 10} | keys)

    def showing(kind, **source):
        return {"messages": [{"role": "user", "content": [{"type": kind, "source": source}]}]}

    with Upstream() as upstream:
        served = serve(f"{upstream.url}#m,input_price=1,output_price=100000", max_cost=2.1)
        for keys in [
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            {"mcp_servers": [{"name": "x"}]},
            {"context_management": {"edits": [{"type": "compact_20260112"}]}},
            showing("document", type="url", url="https://x.example/a.pdf"),
            showing("image", type="file", file_id="file_1"),
        ]:
            assert "cannot bound" in post(**keys).json()["error"]["message"]
        sealed = {
            "role": "assistant",
            "content": [{"type": "redacted_thinking", "data": "A" * 2**21}],
        }
        assert post(messages=[USER, sealed, USER]).status_code == 402
        picture = showing("image", type="base64", media_type="image/png", data="A" * 2**21)
        bash = {"tools": [{"type": "bash_20250124", "name": "bash"}]}
        answers = [post(**picture), post(**bash), post(), post()]
    assert [one.status_code for one in answers] == [200, 200, 200, 402]
    assert answers[-1].json()["error"]["type"] == "billing_error"
    assert len(upstream.requests) == 3
