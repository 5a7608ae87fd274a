"""Hosted APIs, as stand-ins on loopback that refuse in each provider's own words."""

import asyncio
import json
import math

import pytest

from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.models.loading import open_model
from perstep.models.server.errors import NoAnswerError
from perstep.models.usage import StopError, metered

from servers import FakeServer, Raw, act, completion, error, quick

ASKED = [{"role": "user", "content": "Well?"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
NO_TOOLS = (
    "Function tools with reasoning_effort are not supported for fake in /v1/chat/completions. "
    "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
)
OVER_RATE = (
    "Request too large for model `fake` in organization `org_1` service tier `on_demand` on tokens "
    "per minute (TPM): Limit 6000, Requested {}, please reduce your message size and try again."
)

pytestmark = pytest.mark.usefixtures(quick.__name__)


def limit_of(body):
    return body.get("max_tokens") or body["max_completion_tokens"]


def thinking(body, thought=2000):
    spent = min(thought, limit_of(body))
    answer = completion("yes", (10, spent + 1))
    if spent < thought:
        answer = completion("", (10, spent), "length")
    answer["usage"]["completion_tokens_details"] = {"reasoning_tokens": spent}
    return answer


def openai(body):
    if "max_tokens" in body:
        told = "Unsupported parameter: 'max_tokens' is not supported with this model."
        return error(400, f"{told} Use 'max_completion_tokens' instead.")
    if body.get("temperature", 1) != 1:
        return error(400, "Unsupported value: 'temperature' does not support 0.0 with this model.")
    if "logprobs" in body:
        return error(403, "You are not allowed to request logprobs from this model")
    if "tools" in body and body.get("reasoning_effort") != "none":
        return error(400, NO_TOOLS)
    if limit_of(body) < 16:
        told = "Could not finish the message because max_tokens or model output limit was reached."
        return error(400, told)
    return thinking(body)


def azure(body):
    if body.get("top_logprobs", 0) > 5:
        return error(400, "Invalid value for 'top_logprobs': must be less than or equal to 5.")
    if limit_of(body) > 4096:
        told = "This model supports at most 4096 completion tokens, whereas you provided 8192."
        return error(400, f"max_tokens is too large: 8192. {told}")
    top = [{"token": "yes", "logprob": math.log(0.75)}, {"token": "no", "logprob": math.log(0.25)}]
    return completion("yes", logprobs={"content": [top[0] | {"top_logprobs": top}]})


def anthropic(body):
    if "temperature" in body:
        return error(400, "`temperature` is deprecated for this model.")
    if limit_of(body) > 4096:
        told = "which is the maximum allowed number of output tokens for claude-3-haiku-20240307"
        return error(400, f"max_tokens: 8192 > 4096, {told}")
    return "yes"


def gemini(body):
    told = 'Invalid JSON payload received. Unknown name "seed": Cannot find field.'
    if "seed" not in body:
        told = "Logprobs is not enabled for this model" if "logprobs" in body else None
    if told:
        return Raw(400, [{"error": {"code": 400, "message": told, "status": "INVALID_ARGUMENT"}}])
    answer = thinking(body)
    answer["usage"] |= {"completion_tokens": 0, "completion_tokens_details": None}
    return answer


def openrouter(body):
    if "top_logprobs" in body and body["top_logprobs"] > 5:
        raw = json.dumps(azure(body).body)
        told = {"code": 400, "message": "Provider returned error", "metadata": {"raw": raw}}
        return Raw(200, {"error": told})
    return "yes"


def groq(body):
    if "logprobs" in body:
        return error(400, "`logprobs` is not supported with this model")
    if any("annotations" in message for message in body["messages"]):
        return error(400, "'messages.1' : property 'annotations' is unsupported")
    if limit_of(body) > 8000:
        told = "the maximum value for `max_tokens` is less than the `context_window` for this model"
        return error(400, f"`max_tokens` must be less than or equal to `8000`, {told}")
    if limit_of(body) + 100 > 6000:
        return error(413, OVER_RATE.format(limit_of(body) + 100), "rate_limit_exceeded")
    return thinking(body)


def ollama(body):
    if limit_of(body) < 2000:
        return completion({"content": "", "reasoning": "hm"}, finish_reason="length")
    return {"content": "yes", "reasoning": "hm"}


@pytest.mark.parametrize("provider", [openai, azure, anthropic, gemini, openrouter, groq, ollama])
def test_a_provider_plays_and_judges_by_default(provider):
    history = [*ASKED, {"role": "assistant", "content": "no", "annotations": [1]}, *ASKED]
    with FakeServer(provider) as server:
        assert act(server.url, history).text == "yes"
        assert act(server.url, ASKED, choices=["no", "yes"]).text == "yes"
        judge = open_model(server.url)
        [odds] = asyncio.run(judge.probabilities([ASKED], ["yes", "no"]))
        assert asyncio.run(judge.reply(ASKED, max_tokens=64))["content"] == "yes"
    assert odds == pytest.approx([0.75, 0.25] if provider is azure else [1, 0])


def test_what_a_refusal_taught_is_kept():
    with FakeServer(openai) as server:
        judge = open_model(server.url)
        asyncio.run(judge.probabilities([ASKED], ["yes", "no"]))
        server.requests.clear()
        asyncio.run(judge.probabilities([ASKED], ["yes", "no"]))
    assert len(server.requests) == 1


def test_a_reasoning_model_calls_tools_by_the_responses_api_and_gets_its_thoughts_back():
    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAA"}
    call = {"type": "function_call", "call_id": "c1", "name": "f", "arguments": "{}"}
    words = {"type": "message", "content": [{"type": "output_text", "text": "done"}]}
    sent = []

    def respond(body):
        if "temperature" in body:
            return error(400, "Unsupported parameter: 'temperature' is not supported.")
        sent.append(body)
        output = [thought, call] if len(sent) == 1 else [words]
        return {"error": None, "output": output, "usage": {"input_tokens": 7, "output_tokens": 9}}

    with FakeServer(openai, routes={"/responses": respond}) as server:
        url = f"{server.url}#extra_body.reasoning_effort=high"
        first = act(url, ASKED, [TOOL])
        result = {"role": "tool", "tool_call_id": "c1", "content": "42"}
        assert act(url, [*ASKED, first.action, result], [TOOL]).text == "done"
    assert (first.text, first.meta["usage"]) == ("f({})", {"input_tokens": 7, "output_tokens": 9})
    assert sent[1] == {
        "model": "fake",
        "input": [
            *ASKED,
            thought,
            call,
            {"type": "function_call_output", "call_id": "c1", "output": "42"},
        ],
        "tools": [{"type": "function", "strict": False} | TOOL["function"]],
        "max_output_tokens": 8192,
        "reasoning": {"effort": "high"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
    }


def test_with_no_responses_api_tools_are_called_without_reasoning(caplog):
    with FakeServer(openai) as server:
        assert act(server.url, ASKED, [TOOL]).text == "yes"
    assert server.requests[-1]["reasoning_effort"] == "none"
    assert "does not think" in caplog.text


@pytest.mark.parametrize(
    "answer",
    [
        completion({"content": None}, finish_reason="length"),
        completion("<think>so far", finish_reason="length"),
        completion({"content": "", "reasoning": "It is 4."}),
        completion("", finish_reason="content_filter"),
    ],
)
def test_an_emptied_reply_is_no_answer(answer):
    with FakeServer([answer]) as server:
        with pytest.raises(NoAnswerError):
            act(server.url, ASKED)
        with pytest.raises(NoAnswerError):
            asyncio.run(open_model(server.url).reply(ASKED))


def test_a_stop_string_ends_the_answer_and_not_the_thought():
    def stopping(body):
        return {"content": "" if "stop" in body else "go; on", "reasoning": "hm"}

    with FakeServer(stopping) as server:
        assert act(server.url, ASKED, stop=";").text == "go"


def test_a_rate_limit_is_waited_for_and_never_scored():
    too_large = error(413, OVER_RATE.format(99_000), "rate_limit_exceeded")
    with FakeServer([too_large, "ok"]) as server:
        assert act(server.url, ASKED).text == "ok"
    with FakeServer([too_large]) as server, pytest.raises(ModelError, match="7 times"):
        act(server.url, ASKED)
    script = [error(413, OVER_RATE.format(14_000)), completion("half", finish_reason="length")]
    with FakeServer(script) as server, pytest.raises(NoAnswerError, match="rate limit"):
        act(server.url, ASKED)


def test_only_a_prompt_that_does_not_fit_is_an_overflow():
    def small(body):
        prompt = len(body["messages"][0]["content"])
        told = f"you requested more ({prompt} in the messages, {limit_of(body)} in the completion)"
        if prompt + limit_of(body) > 4096:
            return error(400, f"This model's maximum context length is 4096 tokens, but {told}")
        return "ok"

    with FakeServer(small) as server:
        assert act(server.url, [{"role": "user", "content": "a" * 3000}]).text == "ok"
        with pytest.raises(ContextOverflowError):
            act(server.url, [{"role": "user", "content": "a" * 5000}])


@pytest.mark.parametrize(
    ("code", "kind", "calls"), [(400, ModelError, 1), (402, StopError, 1), (429, ModelError, 7)]
)
@pytest.mark.parametrize("is_in_choice", [False, True])
def test_an_error_inside_a_200_is_that_error_and_costs_nothing(code, kind, calls, is_in_choice):
    told = {"error": {"code": code, "message": "upstream said no"}}
    answer = completion("", finish_reason="error", **told) if is_in_choice else told
    with FakeServer([Raw(200, answer)]) as server, metered(1) as meter:  # noqa: SIM117
        with pytest.raises(kind, match=f"{code}: upstream said no"):
            act(f"{server.url}#input_price=1,output_price=1", ASKED)
    assert (len(server.requests), meter.spent) == (calls, 0)


def test_a_key_that_cannot_list_models_may_chat_and_a_bad_one_stops(monkeypatch):
    monkeypatch.setenv("MINE", "a-key-of-mine")
    with FakeServer(
        ["ok", error(400, "API key not valid. Please pass a valid API key.")]
    ) as server:
        server.models = error(401, "Invalid bearer token")
        assert act(f"{server.url}#m,key_env=MINE", ASKED).text == "ok"
        with pytest.raises(StopError, match="refused the key in MINE"):
            act(f"{server.url}#m,key_env=MINE", ASKED)


def test_extra_fields_are_sent():
    extra = 'extra_body.provider={"order":["a","b"],"sort":{"by":"price"}},extra_body.user=me'
    with FakeServer() as server:
        act(f"{server.url}#fake,{extra},retries=0", ASKED)
    provider = {"order": ["a", "b"], "sort": {"by": "price"}}
    assert server.requests[0].items() >= {"provider": provider, "user": "me"}.items()


def words(count, role="user"):
    return {"role": role, "content": "word " * count}


def dropping_turns(body):
    """As Ollama does: the oldest messages go first, and then the start of the last."""
    sizes = [len(message["content"].split()) + 4 for message in body["messages"]]
    while len(sizes) > 1 and sum(sizes) > 4096:
        sizes.pop(0)
    return completion("ok", (sum(sizes) if sum(sizes) <= 4096 else 2050, 1))


def test_a_prompt_that_the_server_cut_gets_no_answer():
    with FakeServer(dropping_turns) as server:
        assert act(server.url, [words(4000)]).text == "ok"
        with pytest.raises(NoAnswerError, match="read only 2,050 tokens"):
            act(server.url, [words(4200)])
        with pytest.raises(NoAnswerError):
            asyncio.run(open_model(server.url).probabilities([[words(4200)]], ["yes", "no"]))


def test_ollamas_context_bounds_judges_and_shows_a_dropped_turn():
    loaded = []
    routes = {
        "/api/generate": lambda _: (
            loaded.append({"name": "m:latest", "context_length": 4096}) or {}
        ),
        "/api/ps": lambda _: {"models": loaded},
    }
    with FakeServer(dropping_turns, ["m:latest", "n"], routes=routes, owned_by="library") as server:
        url, before = f"{server.url}#m", [words(200), words(1, "assistant"), words(3800)]
        assert open_model(url).max_context == 4096
        assert act(url, before).text == "ok"
        with pytest.raises(NoAnswerError, match="read only"):
            act(url, [*before, words(1, "assistant"), words(100)])
        server.reply = [completion("ok", (100, 5000))]
        with pytest.raises(NoAnswerError, match="to fit its reply"):
            act(url, ASKED)
