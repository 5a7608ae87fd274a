"""Logs as people lay them out themselves."""

import json

import pytest

import perstep
from perstep.core.steps import calls, tool_errors
from perstep.formats.reading import ReadSettings, stream_with_files

CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
REPLY = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "hello"}]}
PLAIN = {"task_id": "t", "reward": 1}
LAYOUTS = [
    {"taskId": "t", "Reward": 1, "messages": CHAT},
    {"instance_id": "t", "resolved": True, "trajectory": CHAT},
    {"example_id": "t", "final_reward": "1.0", "history": CHAT},
    {"task": "t", "outcome": "Success", "transcript": json.dumps(CHAT)},
    {"metadata": PLAIN, "messages": CHAT},
    {"metadata": {"task_id": "other", "success": False}, "messages": CHAT} | PLAIN,
    {"input": "hi", "output": [REPLY]} | PLAIN,
    {"prompt": "hi", "completion": CHAT[1:]} | PLAIN,
    {"conversations": CHAT[:1], "chosen": CHAT[1], "rejected": CHAT[1] | {"content": "no"}} | PLAIN,
    {"version": 2, "episodes": [{"messages": CHAT} | PLAIN]},
]


@pytest.fixture
def read(tmp_path):
    def reading(log, **settings):
        (tmp_path / "log").write_text(log if isinstance(log, str) else json.dumps(log, indent=1))
        return perstep.read(tmp_path / "log", **settings)

    return reading


@pytest.mark.parametrize("record", LAYOUTS)
def test_near_names_read_the_same(read, record, caplog):
    [episode] = read(record)
    assert (episode.task, episode.outcome, episode.success) == ("t", 1, True)
    assert [*episode.messages, *(step.action for step in episode.steps)] == CHAT
    assert not caplog.text


def test_a_wrapper_is_not_opened_where_its_task_would_be_lost(read):
    runs = {"runs": [{"messages": CHAT}]}
    for log in (runs | {"task_id": 1}, f"{json.dumps(runs | {'puzzle': 1})}\n" * 2):
        with pytest.raises(perstep.InputError, match="unknown layout"):
            read(log)


def test_a_list_of_conversations(read):
    assert [len(episode.steps) for episode in read([CHAT, CHAT * 2, CHAT])] == [1, 2, 1]


def test_langchain_and_gemini_messages(read):
    made = {"name": "f", "args": {"x": 1}}
    langchain = [
        {"type": "human", "content": "hi"},
        {"type": "ai", "content": "ok", "tool_calls": [made | {"id": "a"}]},
        {"type": "tool", "content": "no", "tool_call_id": "a", "status": "error"},
    ]
    gemini = [
        {"role": "user", "parts": [{"text": "hi"}]},
        {"role": "model", "parts": [{"text": "ok"}, {"functionCall": made}]},
        {"role": "user", "parts": [{"functionResponse": {"response": {"error": "no"}}}]},
    ]
    for messages in (langchain, gemini):
        [episode] = read({"messages": messages})
        [step] = episode.steps
        assert (episode.messages, step.action["content"]) == (CHAT[:1], "ok")
        assert [call[:2] for call in calls(step)] == [("f", {"x": 1})]
        assert [error["tool_call_id"] for error in tool_errors(step)] == [calls(step)[0].id]


@pytest.mark.parametrize(
    "log",
    [
        "conversation_id,role,content,reward\n1,user,hi,\n1,assistant,hello,1\n",
        {"steps": [{"action": "hello"}], "reward": 1},
    ],
)
def test_a_result_that_was_not_read_is_pointed_out_and_the_advice_works(read, log, caplog):
    assert read(log, fields={"outcome": "reward"})[0].outcome == 1
    assert not caplog.text
    assert read(log)[0].outcome is None
    assert "--set fields.outcome=reward" in caplog.text


def test_a_score_is_offered_and_not_guessed(read, caplog):
    assert read({"messages": CHAT, "score": 3, "meta": {"outcome": "refund"}})[0].outcome is None
    assert "--set fields.outcome=score" in caplog.text


def test_steps_with_no_action_are_pointed_out(read, caplog):
    log = {"steps": [{"command": "ls"}]}
    assert read(log, fields={"action": "steps.*.command"})[0].steps[0].text == "ls"
    assert not caplog.text
    read(log)
    assert "no 'action', but 'command'" in caplog.text


def test_a_bad_record_among_good_ones_offers_to_skip(read):
    with pytest.raises(perstep.InputError, match=r"line 2: .*skip_bad=true"):
        read("{0}\n{{oops}}\n{0}\n".format(json.dumps({"messages": CHAT})))


def test_a_bad_cell_is_reported_at_its_own_row(read):
    with pytest.raises(perstep.InputError, match="line 3: outcome"):
        read("conversation_id,role,content,outcome\n1,user,hi,\n1,assistant,hello,#DIV/0!\n")


def test_each_episode_comes_with_its_file(tmp_path):
    for name, count in (("a", 2), ("b", 1)):
        (tmp_path / name).write_text(json.dumps([{"messages": CHAT}] * count))
    pairs = list(stream_with_files(tmp_path, ReadSettings()))
    assert [(file.name, e.id) for file, e in pairs] == [("a", "a/1"), ("a", "a/2"), ("b", "b/1")]
