"""A server as a policy and as a helper."""

import asyncio
import math
import re

import pytest

from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.models.concurrent import ask_each
from perstep.models.loading import open_model
from perstep.models.server.choices import chosen
from perstep.models.usage import metered

from servers import FakeServer, act, completion, error, quick

ASKED = [{"role": "user", "content": "Well?"}]
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}

pytestmark = pytest.mark.usefixtures(quick.__name__)


def test_a_step_holds_the_reply_and_its_usage():
    with FakeServer([completion("go north END and on", (7, 3), "length")]) as server:
        url = f"{server.url}#input_price=1e6,output_price=2e6"
        step = act(url, ASKED, stop="END", temperature=0.5)
    assert step.action == {"role": "assistant", "content": "go north "}
    usage = {"input_tokens": 7, "output_tokens": 3, "cost": 13}
    assert (step.meta, step.tokens) == ({"usage": usage, "finish_reason": "length"}, None)
    [sent] = server.requests
    assert 0 <= sent.pop("seed") < 2**31
    usual = {"model": "fake", "messages": ASKED, "max_tokens": 8192}
    assert sent == usual | {"temperature": 0.5, "stop": ["END"]}


def test_tool_calls_get_the_records_shape_and_keep_what_the_provider_wants_back():
    calls = [
        {"index": 0, "function": {"name": "f", "arguments": {"a": 1}}, "signature": "s"},
        {"id": "theirs", "type": "function", "function": {"name": "f", "arguments": '{"a": '}},
    ]
    reply = {"content": None, "tool_calls": calls, "reasoning_content": "hm", "audio": None}
    with FakeServer([reply]) as server:
        message = act(server.url, ASKED, [TOOL]).action
        act(server.url, [*ASKED, message], [TOOL])
    first = {"id": "call_0_0", "type": "function", "signature": "s"}
    first["function"] = {"name": "f", "arguments": '{"a": 1}'}
    said = {"role": "assistant", "content": "", "reasoning_content": "hm"}
    assert message == said | {"tool_calls": [first, calls[1]]}
    assert server.requests[0]["tools"] == [TOOL]
    sent = [c["function"]["arguments"] for c in server.requests[1]["messages"][1]["tool_calls"]]
    assert sent == ['{"a": 1}', '{"not_json": "{\\"a\\": "}']


def test_choices_are_listed_and_asked_for_again():
    with FakeServer(["I wonder.", "**Left.**"]) as server:
        step = act(server.url, ASKED, choices=["left", "right"])
    assert (step.text, step.meta["usage"]["output_tokens"]) == ("left", 10)
    assert server.requests[0]["messages"][0]["content"].endswith("\nleft\nright")
    assert server.requests[1]["messages"][1]["content"] == "I wonder."
    with FakeServer("up") as server, pytest.raises(ModelError, match=r"3 tries.*'up'"):
        act(server.url, ASKED, choices=["left", "right"])


@pytest.mark.parametrize(
    ("reply", "choice"),
    [
        ("go", "go"),
        (" 'Go north'.", "go north"),
        ("<think>go</think>\ngo north", "go north"),
        ("<think>\ngo", None),
        ("It is dark.\nGO", "go"),
        ("go\ngo north", None),
        ("do not go", None),
        ("A", "A"),
        ("A.", None),
        ("?", "?"),
        ("", None),
    ],
)
def test_a_reply_is_matched_to_a_choice_without_guessing(reply, choice):
    assert chosen(reply, ["go", "go north", "a", "A", "?", "..."]) == choice


def test_fields_that_a_provider_refuses_are_dropped_or_renamed(caplog):
    def picky(body):
        if "max_tokens" in body:
            return error(400, "Unsupported: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return error(400, "'stop' is not supported here") if "stop" in body else "a; b"

    with FakeServer(picky) as server:
        assert act(f"{server.url}#thinking_tokens=100", ASKED, stop=";").text == "a"
    assert server.requests[-1]["max_completion_tokens"] == 8292
    assert "does not take stop" in caplog.text


def test_max_context_is_held_against_the_servers_count():
    with FakeServer() as server, pytest.raises(ContextOverflowError, match="10 tokens"):
        act(server.url, ASKED, max_context=10)


def test_a_dry_run_reaches_no_route_of_an_open_server():
    with FakeServer(owned_by="llamacpp") as server, metered(dry_run=True) as meter:
        assert act(server.url, ASKED, choices=["left", "right"]).text == "left"
    assert (server.requests, meter.tallies["fake"].calls) == ([], 1)


def vllm(action=(7, 2), logprobs=(-0.5, -0.25)):
    entries = [{"token": "x", "logprob": logprob} for logprob in logprobs]
    answer = completion("a", (3, 2), token_ids=action, logprobs={"content": entries})
    return answer | {"prompt_token_ids": [1, 5, 6]}


def sglang():
    meta = {"output_token_logprobs": [[-0.5, 7, "a"], [-0.25, 2, None]]}
    return completion("a", (3, 2), prompt_token_ids=[1, 5, 6], meta_info=meta)


@pytest.mark.parametrize(("owner", "answer"), [("vllm", vllm()), ("sglang", sglang())])
def test_open_servers_give_ids_and_only_log_probs_that_are_sure(owner, answer):
    with FakeServer([answer], owned_by=owner) as server:
        plain = act(server.url, ASKED).tokens
        others = [
            act(server.url, ASKED, temperature=0.7).tokens,
            act(server.url, ASKED, [TOOL]).tokens,
            act(f"{server.url}#extra_body.top_k=5", ASKED).tokens,
        ]
        assert act(server.url, ASKED, choices=["a", "b.c"]).tokens is None  # under a grammar
    assert (plain.context, plain.action, plain.logprobs) == ([1, 5, 6], [7, 2], [-0.5, -0.25])
    assert [(tokens.action, tokens.logprobs) for tokens in others] == [([7, 2], None)] * 3
    uncut = {"top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}
    assert server.requests[0].items() >= uncut.items()
    assert server.requests[3]["top_k"] == 5
    held = server.requests[4]
    assert held["messages"] == ASKED
    if owner == "vllm":
        assert held["structured_outputs"] == {"choice": ["a", "b.c"]}
    else:
        assert [bool(re.fullmatch(held["regex"], s)) for s in ("a", "b.c", "bxc")] == [1, 1, 0]


def test_ids_or_log_probs_with_gaps_are_not_recorded(caplog):
    gaps = [vllm(action=[7]), vllm(action=None), vllm(logprobs=[-1]), vllm(logprobs=[-1, -9999])]
    with FakeServer(gaps, owned_by="vllm") as server:
        tokens = [act(server.url, ASKED).tokens for _ in gaps]
    assert [t and (t.action, t.logprobs) for t in tokens] == [None, None, *[([7, 2], None)] * 2]
    assert "no token ids" in caplog.text


def with_odds(*positions, **message):
    """A completion from each position's tokens and probabilities. The first is the sampled one."""
    tops = [[{"token": t, "logprob": math.log(p)} for t, p in top.items()] for top in positions]
    text = "".join(top[0]["token"] for top in tops)
    entries = [top[0] | {"top_logprobs": top} for top in tops]
    return completion({"content": text} | message, logprobs={"content": entries})


@pytest.mark.parametrize(
    ("answer", "choices", "odds"),
    [
        (with_odds({"Yes": 0.5, " yes": 0.1, "No": 0.2, "Hm": 0.2}), "yes no", [0.75, 0.25]),
        (with_odds({"**": 0.9, "no": 0.1}, {"Yes": 0.5, "No": 0.5}), "yes no", [0.45, 0.55]),
        (with_odds({"1": 0.8, "2": 0.2}, {"0": 0.75, "": 0.25}), "1 2 10", [0.2, 0.2, 0.6]),
        (with_odds({"1": 0.8, "2": 0.2}, {"": 0.75, "0": 0.25}), "1 2 10", [0.6, 0.2, 0.2]),
        (with_odds({"1": 0.8, "2": 0.2}), "1 2 10", [0.8, 0.2, 0]),
        (with_odds({"good": 0.6, "wr": 0.2, "w": 0.2}), "good wrong", [0.75, 0.25]),
        (with_odds({"In": 0.9, "right": 0.1}, {" short": 1}), "right incorrect", [1, 0]),
        (with_odds({"Yes": 0.9, "No": 0.1}, content="no", reasoning="Yes?"), "yes no", [0, 1]),
        (with_odds({"Hm": 1}), "yes no", None),
        ("No.", "yes no", [0, 1]),
        ("Perhaps", "yes no", None),
    ],
)
def test_odds_come_from_log_probs_or_else_from_the_reply(answer, choices, odds):
    with FakeServer([answer]) as server:
        [found] = asyncio.run(open_model(server.url).probabilities([ASKED], choices.split()))
    assert found == (odds and pytest.approx(odds))


def test_odds_do_without_log_probs_where_they_are_forbidden():
    forbidden = error(403, "You are not allowed to request logprobs from this model")
    with FakeServer(lambda body: forbidden if "top_logprobs" in body else "yes") as server:
        assert (
            asyncio.run(open_model(server.url).probabilities([ASKED] * 3, ["yes", "no"]))
            == [[1, 0]] * 3
        )


def judged(url, seeds=(0,)):
    chat = open_model(url)
    return [m["content"] for m in ask_each(lambda s: chat.reply(ASKED, seed=s), seeds, "judge")]


def test_a_judge_pays_once_for_a_question(tmp_path):
    with FakeServer(lambda body: f"seed {body['seed']}", ["a", "b"]) as server, metered() as meter:
        assert judged(f"{server.url}#a", [0, 1, 0, 0]) == ["seed 0", "seed 1", "seed 0", "seed 0"]
        assert judged(f"{server.url}#a,timeout=99", [1]) == ["seed 1"]
        assert (len(server.requests), meter.tallies["a"].cached) == (2, 3)
        judged(f"{server.url}#b")
        judged(f"{server.url}#a,cache=false")
        asyncio.run(open_model(f"{server.url}#a").reply(ASKED))  # as a simulated user asks
        assert len(server.requests) == 5
    kept = list(tmp_path.glob("perstep/replies/*/*"))
    assert len(kept) == 3
    assert not any("Well?" in path.read_text() for path in kept)


def test_failures_dry_runs_and_damage_leave_nothing_to_reuse(tmp_path):
    with FakeServer([error(400), "first", "second"]) as server:
        with pytest.raises(ModelError):
            judged(server.url)
        with metered(dry_run=True):
            assert judged(server.url) == [""]
        assert judged(server.url) == ["first"]
        next(tmp_path.glob("perstep/replies/*/*")).write_text('{"role": "assi')
        assert judged(server.url) == judged(server.url) == ["second"]


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, caplog):
    (tmp_path / "perstep").write_text("a file in the way")
    with FakeServer() as server:
        assert judged(server.url) == ["ok"]
    assert "not cached" in caplog.text
