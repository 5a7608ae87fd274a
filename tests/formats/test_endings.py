import json

import pytest

import perstep
from perstep.core.data import Data
from perstep.core.settings import TrainSettings
from perstep.trainer.offline import OfflineDataset

ASKED, REPLY = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because"}
REQUEST = {"model": "m", "messages": [ASKED]}


def span(**attributes):
    talk = {"gen_ai.input.messages": [ASKED], "gen_ai.output.messages": [REPLY]}
    values = {name: json.dumps(value) for name, value in talk.items()} | attributes
    listed = [{"key": key, "value": {"stringValue": value}} for key, value in values.items()]
    one = {"traceId": "t", "spanId": "s", "name": "chat", "attributes": listed}
    return {"resourceSpans": [{"scopeSpans": [{"spans": [one]}]}]}


def called(response):
    return {"request": REQUEST, "response": response}


def inspected(end):
    sample = {"id": 1, "messages": [ASKED, REPLY], "output": {"choices": [{"stop_reason": end}]}}
    return {"eval": {"task": "t"}, "samples": [sample]}


LOGS = {
    "chat": ("length", lambda end: {"messages": [ASKED, REPLY | {"finish_reason": end}]}),
    "record": ("length", lambda end: {"messages": [ASKED, REPLY], "finish_reason": end}),
    "gemini": ("MAX_TOKENS", lambda end: {"messages": [ASKED, REPLY | {"finishReason": end}]}),
    "langchain": (
        "length",
        lambda end: {"messages": [ASKED, REPLY | {"response_metadata": {"done_reason": end}}]},
    ),
    "openai": ("length", lambda e: called({"choices": [{"message": REPLY, "finish_reason": e}]})),
    "anthropic": ("max_tokens", lambda end: called(REPLY | {"stop_reason": end})),
    "responses": (
        "max_output_tokens",
        lambda end: called({"output": [REPLY], "incomplete_details": {"reason": end}}),
    ),
    "items": ("incomplete", lambda end: {"input": [ASKED], "output": [REPLY | {"status": end}]}),
    "claude-code": (
        "max_tokens",
        lambda end: {"type": "assistant", "message": REPLY | {"stop_reason": end}},
    ),
    "otel": ("length", lambda end: span(**{"gen_ai.response.finish_reasons": f'["{end}"]'})),
    "inspect": ("model_length", inspected),
}


@pytest.fixture
def read(tmp_path):
    def one(record):
        (tmp_path / "log.json").write_text(json.dumps(record))
        [episode] = perstep.read(tmp_path / "log.json")
        return episode

    return one


@pytest.mark.parametrize("kind", LOGS)
def test_a_last_reply_that_was_cut_truncates_the_episode_and_keeps_its_fingerprint(read, kind):
    end, record = LOGS[kind]
    cut = read(record(end))
    assert (cut.status, read(record("stop")).status) == ("truncated", "done")
    stored = cut.model_copy(update={"status": "done", "reason": None})
    now, then = (
        OfflineDataset(Data([e]), None, TrainSettings()).fingerprint for e in (cut, stored)
    )
    assert now == then


def test_an_earlier_reply_that_was_cut_ends_nothing(read):
    messages = [ASKED, REPLY | {"finish_reason": "length"}, ASKED, REPLY]
    assert read({"messages": messages}).status == "done"
