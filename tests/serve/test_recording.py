"""`perstep serve` before another server: what is relayed, and what is recorded."""

import json
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

import perstep
from perstep.core.spans import spent
from perstep.formats import native
from perstep.serve import hosts, recorder
from perstep.serve.journal import Journal

from servers import DROP, MALFORMED, FakeServer, Raw, completion, error

HI = {"model": "mine", "messages": [{"role": "user", "content": "hi"}]}
TOKEN = "a-token-of-enough-length"


@pytest.fixture
def upstream():
    def reply(body):
        text = f"re {body['messages'][-1]['content']}"
        return {"id": f"c{len(fake.requests)}", "choices": [{"message": {"content": text}}]}

    with FakeServer(reply) as fake:
        yield fake


@pytest.fixture
def served(serve, upstream):
    return serve(upstream.url)


def texts(episodes):
    return sorted([step.text for step in episode.steps] for episode in episodes)


def test_only_the_key_and_a_named_model_are_replaced(serve, upstream, monkeypatch, tmp_path):
    monkeypatch.setenv("THEIR_KEY", "sk-upstream")
    served = serve(f"{upstream.url}#theirs,key_env=THEIR_KEY")
    served.client().chat.completions.create(**HI, top_p=0.3, extra_body={"odd": [1]})
    assert upstream.requests == [HI | {"model": "theirs", "top_p": 0.3, "odd": [1]}]
    assert upstream.headers[0]["Authorization"] == "Bearer sk-upstream"
    assert [model.id for model in served.client().models.list()] == ["fake"]
    upstream.key = "another"
    with pytest.raises(openai.AuthenticationError) as refused:
        served.chat("hi")
    assert "sk-" not in refused.value.response.text
    assert not any(b"sk-" in file.read_bytes() for file in tmp_path.iterdir())
    assert texts(served.stop()) == [["re hi"]]
    assert [file.name for file in tmp_path.iterdir()] == [served.out.name]
    assert "sk-" not in served.out.read_text()


def test_a_reply_keeps_its_model_and_its_time(serve):
    before = time.time()
    with FakeServer(lambda _: {"model": "m-2", "choices": [{"message": {"content": "a"}}]}) as fake:
        served = serve(fake.url)
        served.chat("hi")
        [[step]] = (episode.steps for episode in served.stop())
    model, started, seconds, *_ = spent(step)
    assert model == "m-2"
    assert before - 0.01 < started <= started + seconds < time.time() + 0.01


def test_openais_key_goes_to_no_other_server(serve, upstream, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-openai")
    serve(upstream.url).chat("hi")
    assert "sk-" not in str(upstream.headers[0])


def test_credentials_in_a_requests_headers_and_urls_are_not_recorded(served, tmp_path):
    secret = "sk-a1b2c3d4e5f6g7h8i9j0"
    remote = {"type": "mcp", "server_url": f"https://u:{secret}@x.example"}
    body = HI | {"tools": [remote | {"headers": {"Authorization": f"Bearer {secret}"}}]}
    for name in (secret, f"{secret}k"):
        path = f"episodes/{name}/v1/roles/{secret}/chat/completions?api_key={secret}"
        served.http.post(path, json=body, headers={"x-api-key": secret}).raise_for_status()
    assert served.note(f"episodes/{secret}/v1", outcome=1).status_code == 200
    assert not any(secret.encode() in file.read_bytes() for file in tmp_path.glob("0.*"))
    assert [episode.outcome for episode in served.stop()] == [1, None]


def test_faults_are_relayed_and_record_no_step(served, upstream, caplog):
    upstream.reply = [error(429, "slow down", retry_after=3), DROP, MALFORMED]
    busy, dropped, broken = (served.http.post("v1/chat/completions", json=HI) for _ in range(3))
    assert (busy.status_code, busy.headers["retry-after"]) == (429, "3")
    assert busy.json()["error"]["message"] == "slow down"
    assert (dropped.status_code, broken.content) == (502, MALFORMED.body)
    assert "relayed but not recorded" in caplog.text
    assert served.stop() == []


def test_a_stream_is_relayed_byte_for_byte_and_put_together(served, upstream, caplog):
    deltas = [
        {"content": "o"},
        {"content": "k", "tool_calls": [{"index": 0, "id": "t", "function": {"name": "find"}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": '{"q"'}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": ":1}"}}]},
    ]
    chunks = [{"id": "s", "choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks += [{"choices": [{"index": 0, "finish_reason": "tool_calls"}]}]
    chunks += [{"choices": [], "usage": {"prompt_tokens": 4, "completion_tokens": 2}}]
    lines = [": ping", *(f"data: {json.dumps(chunk)}" for chunk in chunks), "data: [DONE]", ""]
    for sent in ("\r\n\r\n".join(lines).encode(), "\n\n".join(lines[:3]).encode()):
        upstream.reply = Raw(200, sent, {"Content-Type": "text/event-stream"})
        assert served.http.post("v1/chat/completions", json=HI | {"stream": True}).content == sent
    assert served.note(completion="s", reward=2).status_code == 200
    [episode] = served.stop()
    [step] = episode.steps
    assert (step.text, step.reward, episode.status) == ('ok\nfind({"q":1})', 2, "open")
    assert step.meta["usage"] == {"input_tokens": 4, "output_tokens": 2}
    assert "stops short" in caplog.text


def test_a_stream_needs_no_finish_reason_unless_it_holds_an_error(served, upstream):
    for chunks in ([], [{"error": {"message": "out of memory"}}]):
        lines = [*map(json.dumps, [{"choices": [{"delta": {"content": "ok"}}]}, *chunks]), "[DONE]"]
        sent = "".join(f"data: {line}\n\n" for line in lines).encode()
        upstream.reply = Raw(200, sent, {"Content-Type": "text/event-stream"})
        served.http.post("v1/chat/completions", json=HI | {"stream": True})
    assert texts(served.stop()) == [["ok"]]


def test_answers_that_share_an_id_are_all_kept_and_priced(serve, upstream, capsys):
    upstream.reply = [completion("a"), completion("b", finish_reason="length"), completion("c", ())]
    served = serve(f"{upstream.url}#input_price=1e5,output_price=1e6")
    assert len({served.chat(text).id for text in "123"}) == 1
    episodes = served.stop()
    assert texts(episodes) == [["a"], ["b"], ["c"]]
    cut = episodes[1].steps[0].meta
    assert (cut["finish_reason"], cut["usage"]["cost"]) == ("length", 6)
    totals = "3 calls, 20 tokens in, 10 out, cost 12.00, tokens unknown for 1 call"
    assert totals in capsys.readouterr().err


def test_conversations_at_one_url_are_told_apart(served):
    def converse(name):
        history = [name]
        for turn in range(2):
            history += [served.chat(*history).choices[0].message.content, f"{name}{turn}"]
        served.chat(*history)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(converse, "abcdef"))
    served.chat("f", "re f", "again")  # it has gone past this point
    episodes = served.stop()
    assert texts(episodes) == [
        ["re a", "re a0", "re a1"],
        ["re again"],
        *([f"re {n}", f"re {n}0", f"re {n}1"] for n in "bcdef"),
    ]
    assert len(episodes[-1].messages) == 3
    assert all(step.context is None for episode in episodes for step in episode.steps)


def test_roles_feedback_and_an_outcome(served):
    first = served.chat("plan", path="episodes/e/v1/roles/boss").id
    served.chat("do", path="episodes/e/v1/roles/hand")
    served.note(completion=first, score=1, source="user")
    served.note(completion=first, score=-1, text="vague", source="user")
    served.note("episodes/e/v1", step=-1, reward=0.5)
    assert not served.out.exists()
    ended = served.note("episodes/e/v1", success=True, task="t", text="thanks").json()
    assert ended == {"episode": "e", "step": None, "ended": True}
    [episode] = perstep.read(served.out)
    boss, hand = episode.steps
    assert (boss.agent, hand.agent, hand.context[0]["content"]) == ("boss", "hand", "do")
    assert [(f.source, f.score, f.text) for f in boss.feedback] == [("user", -1, "vague")]
    assert (episode.score, episode.group, episode.feedback[0].text) == (1.5, "t", "thanks")
    assert served.note(completion=first, score=1).status_code == 404
    served.chat("anew", path="episodes/e/v1")
    assert [episode.id for episode in served.stop()] == ["e", "e/2"]


def test_bad_feedback_is_refused_with_its_cause(served):
    served.chat("hi", path="episodes/e/v1")
    for path, body, cause in [
        ("episodes/e/v1", {"rewrd": 1}, "rewrd"),
        ("episodes/e/v1", {"reward": 1}, "needs a completion or a step"),
        ("episodes/e/v1", {"step": 0}, "give a reward"),
        ("episodes/e/v1", {"step": 1, "reward": 1}, "no step 1"),
        ("episodes/e/v1", {"outcome": "inf"}, "finite"),
        ("episodes/e/v1", {"step": 0, "edit": {"tool_calls": 1}}, "tool_calls"),
        ("episodes/e/v1", {"completion": "x", "score": 1}, "no open episode"),
        ("episodes/f/v1", {"outcome": 1}, "no such episode"),
        ("v1", {"outcome": 1}, "give a completion"),
    ]:
        answer = served.note(path, **body)
        assert answer.is_client_error
        assert cause in answer.json()["error"]["message"]
    assert served.stop()[0].score is None


def test_idle_and_endless_episodes_go_to_the_log(serve, upstream, monkeypatch):
    served = serve(upstream.url, idle_seconds=0.01)
    served.chat("hi")
    while not served.out.exists():
        time.sleep(0.05)
    assert texts(served.stop()) == [["re hi"]]
    monkeypatch.setattr(recorder, "MOST_STEPS", 2)
    served = serve(upstream.url)
    for text in "abc":
        served.chat(text, path="episodes/e/v1")
    assert [(e.status, len(e.steps)) for e in served.stop()] == [("truncated", 2), ("done", 1)]
    monkeypatch.setattr(recorder, "MOST_BYTES", 1000)
    served = serve(upstream.url)
    for text in ("é" * 300, "b", "c"):
        served.chat(text, path="episodes/e/v1")
    assert [(e.status, len(e.steps)) for e in served.stop()] == [("truncated", 1), ("done", 2)]


def test_a_token_is_needed_beyond_loopback_and_checked_if_set(serve, upstream, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(hosts, "listen", lambda *_: pytest.fail("it went on to listen"))
        for host in ("0.0.0.0", "::", "''", "box.example"):
            status, _, said = cli(f"serve --model {upstream.url} --host {host}")
            assert (status, "needs a token" in said) == (2, True)
        patch.setenv(hosts.TOKEN, "short")
        assert "16 or more" in cli(f"serve --model {upstream.url} --host 0.0.0.0")[2]
    monkeypatch.setenv(hosts.TOKEN, TOKEN)
    served = serve(upstream.url)
    assert served.http.get("v1/models").status_code == served.note(outcome=1).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        served.chat("hi")
    served.client(key=TOKEN).chat.completions.create(**HI)
    assert [headers["Authorization"] for headers in upstream.headers] == [None]


def test_a_log_is_neither_overwritten_nor_shared(served, upstream, cli):
    command = f"serve --model {upstream.url} --port 0"
    assert "never overwritten" in cli(f"{command} --out log.jsonl")[2]
    for line in (command, "credit log.jsonl --force"):
        assert "another command is writing" in cli(f"{line} --out {served.out}")[2]
    assert "for a local model" in cli(f"{command} --set temperature=0")[2]
    assert len(perstep.read("log.jsonl")) == 2


def test_nothing_is_lost_to_a_kill_or_a_stop_and_no_torch_is_needed(upstream, tmp_path):
    log = tmp_path / "log.jsonl"
    code = "import sys; sys.modules['torch'] = None; from perstep.cli import main; main()"
    command = [sys.executable, "-c", code, "serve", "--model", upstream.url, "--port", "0"]
    history = HI["messages"]
    for stop in (signal.SIGKILL, signal.SIGTERM):
        with subprocess.Popen(
            [*command, "--out", log], stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                url = server.stdout.readline().split()[2]
                body = HI | {"messages": history}
                httpx.post(f"{url}/chat/completions", json=body, trust_env=False, timeout=60)
            finally:
                server.send_signal(stop)
            said = server.stdout.read()
        history = [*history, {"role": "assistant", "content": "re hi"}, *history]
    assert (server.returncode, "Wrote 1 episode" in said) == (0, True)
    assert texts(perstep.read(log)) == [["re hi", "re hi"]]


@pytest.mark.parametrize("written", [10, None])
def test_a_kill_while_a_line_is_added_neither_tears_nor_doubles_it(tmp_path, written):
    log, episode = tmp_path / "log.jsonl", perstep.Episode(id="a", steps=[{"action": "go"}])
    journal = Journal(log)
    journal.save(episode, [])
    journal._db.close()
    log.write_text(f"{native.encode(episode)}\n"[:written])
    assert Journal(log).close() == 1
    assert perstep.read(log) == [episode]
