import json
import pickle
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perstep
from perstep import Episode
from perstep.core import files
from perstep.formats import native

GOOD = '{"task": "t", "outcome": 1, "steps": [{"action": "é"}]}'

ids = st.lists(st.integers(0, 2), max_size=5)
values = st.recursive(
    st.none() | st.text() | st.integers(), lambda inner: st.lists(inner, max_size=2)
)
steps = st.fixed_dictionaries(
    {},
    optional={
        "action": st.text(),
        "reward": st.floats(allow_nan=False, allow_infinity=False),
        "tokens": st.fixed_dictionaries({"context": ids, "action": ids}),
        "feedback": st.just([{"source": "s", "score": 0, "span": [0, 4]}]),
        "train": st.booleans(),
        "mine": values,
    },
)
episodes = st.fixed_dictionaries(
    {"steps": st.lists(steps, max_size=5)},
    optional={
        "task": st.text(),
        "outcome": st.sampled_from([0, 1]),
        "success": st.booleans(),
        "mine": values,
    },
)


def read(tmp_path, content):
    (path := tmp_path / "log.jsonl").write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return perstep.read(path)


@given(episodes)
def test_what_is_written_is_read_back(record):
    episode = Episode(**record)
    assert native.decode(json.loads(native.encode(episode)), "here") == episode


def test_size_on_disk_is_linear_in_steps():
    def size(turns):
        steps = [
            {"tokens": {"context": [7] * (20 * t + 9), "action": [7] * 5}} for t in range(turns)
        ]
        return len(native.encode(Episode(steps=steps)))

    assert size(200) < 11 * size(20)


def test_long_contexts_of_two_agents_take_linear_space():
    def line(turns):
        steps, histories = [], {"a": [], "b": []}
        for turn in range(turns):
            action, agent = {"role": "assistant", "content": f"{turn:4}"}, "aab"[turn % 3]
            steps.append({"agent": agent, "action": action, "context": list(histories[agent])})
            histories[agent].append(action)
        text = native.encode(episode := Episode(steps=steps))
        assert native.decode(json.loads(text), "here") == episode
        return text

    assert len(line(600)) < 10 * len(line(60))


def test_defaults_and_unknown_keys(tmp_path):
    [episode] = read(
        tmp_path,
        '{"task": 7, "outcome": "1", "run": "a", "steps": [{"reward": null, "tokens": 3}]}',
    )
    assert (episode.group, episode.success, episode.status, episode.score) == ("7", True, "done", 1)
    assert (episode.meta, episode.steps[0].meta) == ({"run": "a"}, {"tokens": 3})


def test_an_excluded_step_is_written_with_a_null_advantage():
    [episode] = perstep.assign_credit([{"steps": [{"advantage": 3}], "status": "failed"}])
    assert json.loads(native.encode(episode))["steps"] == [{"advantage": None}]


@pytest.mark.parametrize("content", [f"\ufeff{GOOD}\r\n\r\n{GOOD}\r\n", f"\n {GOOD}\n{GOOD}"])
def test_files_as_editors_save_them(tmp_path, content):
    assert read(tmp_path, content) == [Episode(**json.loads(GOOD))] * 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"steps": [', "not valid JSON"),
        ("[1]", "expected an episode"),
        ('{"outcome": 1}', "list of 'steps'"),
        ('{"steps": [{"reward": "lots"}]}', "steps[0].reward: input should be a valid number"),
        ('{"steps": [{"reward": NaN}]}', "steps[0].reward: input should be a finite number"),
        ('{"steps": [], "outcome": Infinity}', "outcome: input should be a finite number"),
        ('{"steps": [], "status": "ok"}', "status: input should be 'done'"),
        ('{"steps": [{"action": 3}]}', "steps[0].action: expected a message"),
        ('{"steps": [], "format": 2}', "a newer perstep"),
        ('{"steps": [], "parent": {"episode": "e", "shared": 1}}', "only 0 steps"),
        ('{"steps": [], "a": 1, "meta": {"a": 2}}', "a key of meta"),
        ('{"steps": [{"tokens": {"keep": 1, "context": [], "action": []}}]}', "keep is 1"),
        ('{"steps": [{"tokens": {"context": [], "action": [1], "logprobs": []}}]}', "0 logprobs"),
        ("[" * 999, "recursion limit"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_with_its_cause(tmp_path, line, cause):
    with pytest.raises(perstep.InputError, match=rf"log.jsonl, line 2: .*{re.escape(cause)}"):
        read(tmp_path, f"{GOOD}\n{line}\n{GOOD}\n")


@pytest.mark.parametrize("length", range(1, len(GOOD.encode()), 3))
def test_a_torn_last_line_is_reported_and_the_rest_kept(tmp_path, caplog, length):
    assert len(read(tmp_path, f"{GOOD}\n".encode() + GOOD.encode()[:length])) == 1
    assert "line 2: the last line is cut short" in caplog.text


def test_a_line_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_BYTES", 20)
    with pytest.raises(perstep.InputError, match="line 1: longer than 20 bytes"):
        read(tmp_path, GOOD)


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    def failing():
        yield Episode(steps=[])
        raise OSError("disk full")

    before = read(tmp_path, GOOD)
    with pytest.raises(OSError, match="disk full"):
        perstep.write(failing(), tmp_path / "log.jsonl")
    assert perstep.read(tmp_path) == before
    assert [path.name for path in tmp_path.iterdir()] == ["log.jsonl"]


def test_parsed_lines_can_be_given_credit_as_they_are():
    steps = [{"tokens": {"context": ids, "action": [2]}} for ids in ([1], [1, 2, 3])]
    line = native.encode(Episode(steps=steps, outcome=1))
    [episode] = perstep.assign_credit([record := json.loads(line)])
    assert (episode.steps[1].tokens.context, episode.meta, record) == (
        [1, 2, 3],
        {},
        json.loads(line),
    )


def test_contexts_that_share_their_ids_act_as_lists():
    contexts = [[1, 2], [1, 2, 9, 3], [1, 2, 4], [], [1], [1, 9, 5]]
    steps = [{"tokens": {"context": context, "action": [9]}} for context in contexts]
    line = native.encode(original := Episode(steps=steps))

    def read():
        return native.decode(json.loads(line), "line")

    assert read() == original == pickle.loads(pickle.dumps(read())) == read().model_copy(deep=True)
    assert (read().model_dump_json(), native.encode(read())) == (original.model_dump_json(), line)
    assert json.dumps([step.tokens.context for step in read().steps]) == json.dumps(contexts)
    changed = read()
    changed.steps[0].tokens.action = [8]
    changed.steps[2].tokens.context.append(7)
    del changed.steps[4]
    assert native.decode(json.loads(native.encode(changed)), "line") == changed
    assert changed.steps[2].tokens.context == [1, 2, 4, 7]
