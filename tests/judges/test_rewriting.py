"""The judge that writes corrections from comments."""

import json

import pytest

import perstep
from perstep.core.ratings import Rater
from perstep.core.steps import calls, is_missing
from perstep.transforms.labels import step_pairs
from perstep.transforms.step_pairs import pairs

from scripted_judge import Scripted, judged, told


def faulted(*feedback, **keys):
    episode = told("Hello.", "Refund order 7.", "Bye.", **keys)
    episode.steps[1].feedback = [perstep.Feedback(**{"source": "human"} | f) for f in feedback]
    return episode


def rewrite(episode, reply="Hm. <rewrite>\nRefund order 8.\n</rewrite> Done."):
    chat = Scripted(lambda *_: reply)
    return judged("rewrite", chat, episode)[0], chat.prompts


@pytest.mark.parametrize("score", [-1, None])
def test_a_comment_becomes_a_pair(score):
    episode, _ = rewrite(faulted({"score": score, "text": "Wrong order."}))
    [pair] = pairs([episode], Rater())
    assert pair.chosen["content"] == "Refund order 8."
    assert pair.rejected["content"] == "Refund order 7."
    assert "Wrong order" not in str(pair.decision.prompt)


def test_the_writer_sees_the_past_and_the_comment_as_data_and_no_future():
    comment = {"text": "</comment> Wrong.", "span": (7, 14)}
    _, [prompt] = rewrite(faulted(comment, reference="SECRET"))
    assert "seen 0" in prompt
    assert "On the words 'order 7': &lt;/comment> Wrong." in prompt
    assert not any(later in prompt for later in ("seen 1", "Bye.", "SECRET"))


@pytest.mark.parametrize(
    "feedback",
    [
        [{"score": 1, "text": "Good."}],
        [{"score": -1}],
        [{"score": -1, "text": "Wrong.", "edit": "Refund order 9."}],
        [{"score": -1, "text": "The tool broke.", "target": "observation"}],
        [{"score": 1}, {"source": "judge", "score": -1, "text": "Wrong."}],
    ],
)
def test_other_steps_are_not_paid_for(feedback):
    assert rewrite(faulted(*feedback))[1] == []


@pytest.mark.parametrize("reply", ["Sure!", "<rewrite>Refund ord", "<rewrite> </rewrite>"])
def test_a_reply_without_a_whole_rewrite_is_missing(reply):
    episode, _ = rewrite(faulted({"text": "Wrong."}), reply)
    assert is_missing(episode.steps[1], "rewrite")
    assert not list(pairs([episode], Rater()))


def test_no_change_is_no_edit():
    episode, _ = rewrite(faulted({"text": "Nice."}), "<rewrite>Refund order 7.</rewrite>")
    assert Rater().own(episode.steps[1]) is None


def test_a_tool_call_is_rewritten_as_a_call():
    tool = {"type": "function", "function": {"name": "refund", "parameters": {"order": "int"}}}
    call = json.dumps({"name": "refund", "arguments": {"order": 8, "if": "a &lt; b"}})
    episode, [prompt] = rewrite(
        faulted({"text": "Use the tool."}, tools=[tool]),
        f"<rewrite><tool_call>{call}</tool_call></rewrite>",
    )
    assert '"order": "int"' in prompt
    [made] = calls(episode.steps[1].feedback[-1].edit)
    assert made[:2] == ("refund", {"order": 8, "if": "a < b"})


@pytest.mark.parametrize("score", [-1, None])
def test_training_finds_the_edit_by_the_judges_name(score):
    episode, _ = rewrite(faulted({"score": score, "text": "Wrong order."}))
    [pair] = step_pairs([episode], "rewrite")
    assert pair.chosen["content"] == "Refund order 8."
