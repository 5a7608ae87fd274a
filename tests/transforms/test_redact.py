import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perstep
from perstep.core.errors import InputError
from perstep.core.steps import calls
from perstep.formats import native
from perstep.transforms.redact import PATTERNS, Redactor

ADDRESS = "ann@example.com"


def said(text, *patterns):
    return Redactor(patterns)(perstep.Episode(steps=[{"action": text}])).steps[0].action


def calling(arguments):
    made = [{"id": "c", "function": {"name": "send", "arguments": json.dumps(arguments)}}]
    return {"role": "assistant", "content": None, "tool_calls": made}


@pytest.mark.parametrize(
    ("name", "secret"),
    [
        ("email", "a.b+c@mail.example.com"),
        ("phone", "(202) 555-0143"),
        ("phone", "+44 20 7946 0958"),
        ("card", "4111 1111 1111 1111"),
        ("ip", "192.0.2.7"),
        ("key", "sk-" + "a1" * 12),
    ],
)
def test_named_patterns(name, secret):
    assert said(f"use {secret}.", *PATTERNS) == f"use [{name}-1]."


def test_ordinary_text_is_left():
    text = "On 2024-05-20 12:30, v1.2.3 took 3.14159265358979 s; @home; task-force; 1716200000000"
    assert said(text, *PATTERNS) == text


def test_no_place_in_an_episode_keeps_the_secret():
    step = {
        "action": calling({"to": [ADDRESS], ADDRESS: f"é\n{ADDRESS}"}),
        "observation": [{"role": "tool", "content": '{"to": "ann\\u0040example.com"}'}],
        "context": [{"role": "user", "content": [{"type": "text", "text": ADDRESS}]}],
        "feedback": [{"source": "human", "text": ADDRESS, "edit": ADDRESS, "span": [0, 9]}],
        "tokens": {"context": [1], "action": [2]},
        "meta": {"metrics": {"prompt_token_ids": [1], "cost": 2}},
        "state": ADDRESS,
    }
    keys = dict.fromkeys(("id", "task", "reason", "reference"), ADDRESS)
    before = perstep.Episode(steps=[step], meta={ADDRESS: {"type": ADDRESS}}, outcome=1, **keys)
    after = Redactor(["email"])(before)
    assert "example" not in native.encode(after)
    assert calls(after.steps[0])[0].arguments == {"to": ["[email-1]"], "[email-1]": "é\n[email-1]"}
    assert (after.steps[0].tokens, after.steps[0].feedback[0].span) == (None, None)
    assert (after.steps[0].meta, after.success) == ({"metrics": {"cost": 2}}, True)
    assert before.task == ADDRESS
    assert Redactor(["phone"])(before).steps[0].tokens


def test_equal_values_stay_equal_and_others_differ():
    text = "a@b.co c@d.co a@b.co"
    assert said(text, "email,phone") == "[email-1] [email-2] [email-1]"


def test_overlapping_matches_leave_nothing():
    assert said("x abcdef y", "abcd", "cdef", "bc") == "x [redacted-1][redacted-2] y"


JSON = st.recursive(
    st.none() | st.integers() | st.text('ab1"\\{}: \n'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab1"), inner, max_size=3),
    max_leaves=6,
)


@given(JSON, st.sampled_from([r"\d+", r"\w+", '"', r'"a": \S+', ".", "a*", r"\\"]))
def test_arguments_stay_json_and_the_record_stays_valid(value, pattern):
    step = {"action": calling({"a": value}), "feedback": [{"source": "human", "kind": "label"}]}
    clean = Redactor([pattern])(perstep.Episode(steps=[step], status="truncated"))
    assert isinstance(calls(clean.steps[0])[0].arguments, dict)
    assert (clean.status, clean.steps[0].action["role"]) == ("truncated", "assistant")


def test_a_number_can_be_a_secret():
    clean = Redactor([r"\d{9}"])(perstep.Episode(steps=[{"action": calling({"ssn": 123456789})}]))
    assert calls(clean.steps[0])[0].arguments == {"ssn": "[redacted-1]"}


def test_an_image_is_left_whole():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,xAnn"}}
    opening = [{"role": "user", "content": [{"type": "text", "text": "Ann"}, image]}]
    redact = Redactor(["Ann"])
    clean = redact(perstep.Episode(messages=opening, steps=[]))
    assert clean.messages[0]["content"] == [{"type": "text", "text": "[redacted-1]"}, image]
    assert redact.matches == {"Ann": 1}


def test_a_bad_pattern_is_named():
    with pytest.raises(InputError, match="nor a regular expression"):
        Redactor(["(a"])
