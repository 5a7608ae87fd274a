"""State keys: which steps each one lets meet."""

import sys

import pytest

import perstep
from perstep.api.logs import credit
from perstep.credit import Batch

from helpers import advantages, episode

FUNCTIONS = """
def turn(episode, index):
    return {"turn": index}

def letters(texts):
    return [[text.count("a"), text.count("b")] for text in texts]

def broken(episode, index):
    return 1 / 0
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


def pools(log, state_key):
    return Batch(log).keyed(state_key).state.tolist()


def played(said, arguments, seen, state=None):
    call = {"id": said, "function": {"name": "f", "arguments": arguments}}
    first = {"action": {"role": "assistant", "content": said, "tool_calls": [call]}}
    steps = [first | {"observation": seen}, {"state": state}]
    return perstep.Episode(steps=steps, outcome=0, task="t")


@pytest.mark.parametrize(
    ("state_key", "expected"),
    [
        (None, [1, 1, 1, 2, 3]),
        ("observation", [1, 1, 1, 2, 1]),
        ("history", [1, 1, 2, 3, 4]),
        ("calls", [1, 1, 1, 1, 2]),
    ],
)
def test_exact_keys(state_key, expected):
    same = '{"a": 1, "b": 2}'
    log = [played("x", same, "ok"), played("x", same, "ok"), played("y", '{"b":2,"a":1}', "ok")]
    log += [played("x", same, "no"), played("x", "{}", "ok", state="declared")]
    assert pools(log, state_key)[1::2] == expected


@pytest.mark.parametrize("method", ["gigpo", "graph", "t2spo"])
def test_a_function_keys_every_estimator_that_groups_states(method, mine, caplog):
    apart, alike = [episode(1, "sab"), episode(0, "scd")], [episode(1, "012"), episode(0, "012")]
    for key in (f"{mine}:turn", lambda episode, index: index):
        assert advantages(apart, method, state_key=key) == advantages(alike, method)
        assert credit(apart, method, {"state_key": key})[1]["compared"] == 1
    assert not caplog.text


def test_fuzzy_states_stay_inside_their_group(mine):
    log = [episode(0, ["aaab", "aaaa", "b", "zz", "zz"]), episode(0, ["aaaa"], group="h")]
    assert pools(log, f"embedding:{mine}:letters") == [0, 0, 1, 2, 2, 3]
    assert pools(log, f"embedding:{mine}:letters@0.99") == [0, 1, 2, 3, 3, 4]
    assert pools(log, "similar@0.7") == [0, 0, 1, 2, 2, 3]


@pytest.mark.real
def test_a_hub_encoder_joins_paraphrases():
    states = ["The kitchen door is open.", "The door of the kitchen is open.", "Payment declined."]
    assert pools([episode(0, states)], "embedding") == [0, 0, 1]


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "perstep.engine.encoder", raising=False)
    with pytest.raises(perstep.InputError, match="'train' extra"):
        pools([episode(0)], "embedding")


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("histroy", "Did you mean 'history'"),
        ("similar@2", "from 0 to 1"),
        ("{}:broken", r"ZeroDivisionError.*mine.py, line 9"),
        ("embedding:{}:turn", "the encoder .* failed: TypeError"),
    ],
)
def test_bad_keys_are_named(key, message, mine):
    with pytest.raises(perstep.InputError, match=message):
        advantages([episode(0)], "gigpo", state_key=key.format(mine))
