"""Addresses, keys, faults and spending, against a scripted server."""

import asyncio
import logging
import socket
import time
import traceback
from email.utils import formatdate

import pytest

from perstep.core.errors import InputError
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.models.server import address, client
from perstep.models.server.client import connect
from perstep.models.server.errors import retry_after
from perstep.models.usage import StopError, metered

from servers import CUT, DROP, EMPTY, HANG, MALFORMED, FakeServer, Raw, completion, error, quick

KEY = "sk-test-0123456789abcdef"
HELLO = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 1000}
PRICED = "#fake,input_price=0,output_price=1000"  # so a call costs at most 1

pytestmark = pytest.mark.usefixtures(quick.__name__)


def send(url, times=1, body=HELLO):
    async def every():
        return await asyncio.gather(*(server.chat(body) for _ in range(times)))

    server = connect(url)
    return [answer.choices[0].message.content for answer in asyncio.run(every())]


def test_a_name_holds_a_model_and_options():
    url, model, options = address.parse("https://h/v1/#org/m:7b@2,input_price=1,output_price=2.5")
    assert (url, model, options.prices) == ("https://h/v1", "org/m:7b@2", (1, 2.5))
    url, model, options = address.parse("http://h:1/v1/chat/completions#cache=false")
    assert (url, model, options.cache) == ("http://h:1/v1", None, False)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (f"http://me:{KEY}@127.0.0.1/v1", "no password"),
        (f"http://127.0.0.1/v1?key={KEY}", "no password, key or query"),
        (f"http://127.0.0.1/v1?api-version=1&api-key={KEY}", "no password, key or query"),
        ("http://127.0.0.1/v1#m,extra_body.max_tokens=9", "sets itself"),
        ("http://127.0.0.1/v1#m,extra_body.reasoning.effort=low", "as JSON"),
        (f"http://127.0.0.1/v1#m,key={KEY}", "unknown setting 'key'"),
        (f"http://127.0.0.1/v1#m,key_env={KEY}", "not a key"),
        (f"http://127.0.0.1/v1#m,{KEY}", "option=value"),
        ("http://127.0.0.1/v1#m,concurency=2", "Did you mean 'concurrency'"),
        ("http://127.0.0.1/v1#m,concurrency=0", "greater than or equal to 1"),
        ("http://127.0.0.1/v1#m,input_price=1", "go together"),
        ("http://127.0.0.1/v1#m,input_price=nan,output_price=1", "finite"),
        ("ftp://127.0.0.1/v1", "looks like"),
        ("http://127.0.0.1:port/v1", "looks like"),
        ("http:///v1", "looks like"),
    ],
)
def test_a_bad_name_is_refused_without_quoting_a_secret(name, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        address.parse(name)
    assert KEY not in str(refusal.value)


def test_the_only_model_is_used_and_several_are_listed():
    with FakeServer(models=["only"], max_model_len=512) as server:
        assert connect(server.url).max_context == 512
        assert connect(f"{server.url}#max_context=99").max_context == 99
        send(server.url)
    assert server.requests[0]["model"] == "only"
    with FakeServer(models=["b", "a"]) as server, pytest.raises(InputError, match=r"lists a, b\."):
        connect(server.url)


def test_a_named_model_needs_no_listing():
    with FakeServer(models=None) as server:
        assert send(f"{server.url}#mine") == ["ok"]
        with pytest.raises(InputError, match="end in /v1"):
            connect(server.url.removesuffix("/v1"))


def test_a_server_that_is_not_there_is_bad_input():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and never listens
        with pytest.raises(InputError, match="cannot reach"):
            connect(f"http://127.0.0.1:{ours.getsockname()[1]}/v1#m,retries=0")


def test_the_key_comes_from_the_named_variable(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-someone-else")
    monkeypatch.setenv("MINE", f"{KEY}\n")
    with FakeServer(key=KEY) as server:
        assert send(f"{server.url}#key_env=MINE") == ["ok"]
        with pytest.raises(StopError, match=r"refused the key in OPENAI_API_KEY$"):
            connect(f"{server.url}#key_env=OPENAI_API_KEY")
        with pytest.raises(StopError, match="wants a key"):
            connect(f"{server.url}#key_env=")
        with pytest.raises(InputError, match="UNSET holds no key"):
            connect(f"{server.url}#key_env=UNSET")


@pytest.mark.parametrize(
    "echo", [error(400, KEY), error(401, KEY), error(500, KEY), Raw(200, {"error": KEY})]
)
def test_a_key_that_a_server_echoes_is_in_no_error(monkeypatch, echo):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with FakeServer([echo]) as server, pytest.raises((ModelError, StopError)) as raised:
        send(f"{server.url}#retries=0,key_env=OPENAI_API_KEY")
    assert KEY not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    "fault",
    [
        *(error(status) for status in (408, 429, 500, 503)),
        *(HANG, DROP, CUT, MALFORMED, EMPTY),
        Raw(200, b"[" * 10_000),
        Raw(200, {"choices": [{"message": {"tool_calls": [{"function": 3}]}}]}),
        completion("half", finish_reason="abort"),
    ],
)
def test_a_passing_fault_is_tried_again(fault):
    with FakeServer([fault, "ok"]) as server:
        assert send(server.url + "#timeout=1" * (fault is HANG)) == ["ok"]


def test_retries_end():
    with FakeServer([error(500, "on fire")]) as server:
        with pytest.raises(ModelError, match="failed 3 times, the last with 500: on fire"):
            send(f"{server.url}#retries=2")
        assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (error(400, "bad role"), ModelError),
        (error(400, "too much", "context_length_exceeded"), ContextOverflowError),
        (error(400, "This model's maximum context length is 9 tokens."), ContextOverflowError),
        (error(400, "prompt is too long: 10 tokens > 9 maximum"), ContextOverflowError),
        (error(404, "no such model"), StopError),
        (error(402), StopError),
        (error(429, "pay up", "insufficient_quota"), StopError),
        (error(429, retry_after=86_400), StopError),
    ],
)
def test_what_cannot_improve_is_not_tried_again(fault, kind):
    with FakeServer([fault]) as server, pytest.raises(kind):
        send(server.url)
    assert len(server.requests) == 1


def test_a_misspelt_model_stops_with_the_names_on_offer(caplog):
    server = FakeServer([error(400, "fakr is not a valid model")])
    with server, caplog.at_level(logging.WARNING), pytest.raises(StopError, match="lists fake"):
        send(f"{server.url}#fakr")
    assert "does not list 'fakr'" in caplog.text


def test_retry_after_holds_every_call_back():
    with FakeServer([error(429, retry_after=0.3), "ok"]) as server:
        assert send(f"{server.url}#concurrency=1", 3) == ["ok"] * 3
    assert server.times[1] - server.times[0] >= 0.3


def test_retry_after_is_seconds_or_a_date():
    assert retry_after({"retry-after": "2"}) == 2
    assert retry_after({"retry-after": "2", "retry-after-ms": "1500"}) == 1.5
    assert 3000 < retry_after({"retry-after": formatdate(time.time() + 3600, usegmt=True)}) <= 3600
    assert [retry_after({"retry-after": v}) for v in ("soon", "-1", "nan", "inf")] == [None] * 4


def test_a_rate_limit_costs_no_retries_while_others_get_through():
    with FakeServer(
        [error(429, retry_after=0.001), error(429, retry_after=0.001), "ok"] * 8
    ) as server:
        assert send(f"{server.url}#concurrency=1,retries=2", 8) == ["ok"] * 8


def test_calls_are_bounded_and_spaced():
    with FakeServer(lambda _: time.sleep(0.02) or "ok") as server:
        send(f"{server.url}#concurrency=3", 12)
        assert server.most <= 3
        started = time.monotonic()
        send(f"{server.url}#calls_per_minute=600", 4)
    assert server.times[-1] - started >= 0.3


def test_a_dead_server_stops_the_run(monkeypatch):
    monkeypatch.setattr(client, "DEAD_AFTER", 2)
    with FakeServer([DROP]) as server:
        dead = connect(f"{server.url}#retries=0")
        with pytest.raises(ModelError):
            asyncio.run(dead.chat(HELLO))
        with pytest.raises(StopError, match="2 calls in a row"):
            asyncio.run(dead.chat(HELLO))


def test_totals_are_printed(capsys):
    with FakeServer([error(500), completion("ok", (2000, 300))]) as server, metered():
        send(f"{server.url}#input_price=0.5,output_price=10", 2)
    said = "fake: 2 calls, 1 failed attempt, 4,000 tokens in, 600 out, cost 0.008\n"
    assert capsys.readouterr().err == said


def test_reasoning_that_only_the_total_counts_is_paid_for():
    answer = completion("ok")
    answer["usage"]["total_tokens"] = 510
    with FakeServer([answer]) as server, metered() as meter:
        send(server.url + PRICED)
    assert meter.spent == 0.5


def calls_until_stopped(reply, max_cost):
    async def every():
        calls = (priced.chat(HELLO) for _ in range(100))
        return await asyncio.gather(*calls, return_exceptions=True)

    with FakeServer([reply]) as server, metered(max_cost):
        priced = connect(server.url + PRICED)
        assert any(isinstance(result, StopError) for result in asyncio.run(every()))
    return len(server.requests)


def test_max_cost_holds_under_concurrency_and_is_nearly_used():
    assert calls_until_stopped(completion("ok", (10, 1000)), 5.5) == 5
    assert calls_until_stopped(completion("ok", (10, 250)), 5.6) == 22  # the last 3 are limited
    assert calls_until_stopped("ok", 0) == 0


@pytest.mark.parametrize("reply", [completion("ok", usage=None), CUT, error(504)])
def test_a_call_that_may_have_been_billed_counts_in_full(reply):
    assert calls_until_stopped(reply, 3) == 3


def test_max_cost_needs_prices_and_a_length():
    with FakeServer() as server, metered(10):
        with pytest.raises(StopError, match="input_price=X"):
            send(server.url)
        with pytest.raises(StopError, match="no max_tokens"):
            send(server.url + PRICED, body={"messages": []})
    assert server.requests == []


def test_an_inner_meter_does_not_lift_the_limit():
    with FakeServer() as server, metered(0), metered(100), pytest.raises(StopError):
        send(server.url + PRICED)


def test_a_dry_run_sends_nothing(capsys):
    with FakeServer() as server, metered(dry_run=True):
        assert send(server.url + PRICED, 3) == [""] * 3
    assert server.requests == []
    assert "3,000 out, cost 3.00" in capsys.readouterr().err
