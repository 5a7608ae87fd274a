"""Pairs of siblings and of edits, and refining the best sibling."""

import json
import re

import pytest

from perstep import Feedback
from perstep.core.steps import is_missing
from perstep.judges.feedback import add_feedback
from perstep.methods import rlrf
from perstep.methods.dialogrpt import engaging
from perstep.methods.long_form_dpo import facts
from perstep.transforms import pairs

from scripted_judge import Scripted, marks, told


def node(*said, **meta):
    episode = told(*said, task="t", id=" ".join(said), status="open")
    episode.steps[-1].meta = meta
    return episode


def sides(data):
    """The last action of each side, and the label smoothing."""
    return [
        (p.chosen.steps[-1].text, p.rejected.steps[-1].text, p.label_smoothing) for p in data.pairs
    ]


TREE = [
    node("a", q=0.9, visits=6),
    node("b", q=0.5, visits=9),
    node("c", q=0.1, visits=2),
    node("a", "d", q=1, visits=1),
    node("a", "e", q=1, visits=1),
    node("b", "f", q=0),
    node("b", "rollout"),
]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [("a", "c", 0)]),
        ({"rejected": "runner_up"}, [("a", "b", 0)]),
        ({"rejected": "runner_up", "pair_margin": 0.4}, [("a", "c", 0)]),
        ({"pair_margin": 0.8}, []),
        ({"rejected": "rest", "visit_smoothing": True}, [("a", "b", 0.5), ("a", "c", 2 / 8)]),
    ],
)
def test_siblings_are_paired_and_cousins_and_ties_are_not(settings, expected):
    data = pairs.siblings(TREE, **settings)
    assert sides(data) == expected
    assert data.episodes == TREE


def test_only_the_step_at_the_fork_is_learned():
    [pair] = pairs.siblings([node("a", "b", q=1), node("a", "c", q=0)]).pairs
    assert [step.train for side in (pair.chosen, pair.rejected) for step in side.steps] == [
        False,
        True,
    ] * 2


def test_an_action_taken_twice_has_its_mean_value():
    tree = [node("a", q=1), node("a", q=0), node("b", q=0.6)]
    assert sides(pairs.siblings(tree)) == [("b", "a", 0)]


def test_a_second_source_can_object_and_a_whole_episodes_score_is_its_last_steps():
    tree = [node("a", facts=-1), node("b"), node("c", facts=-1)]
    for episode, score in zip(tree, [1, 0.5], strict=False):
        episode.feedback = [Feedback(source="rubric", score=score)]
    found = pairs.siblings(tree, sibling_value="rubric,facts", rejected="rest")
    assert sides(found) == [("b", "a", 0)]


def test_a_value_that_no_step_has_is_named(caplog):
    assert sides(pairs.siblings(TREE, sibling_value="qq")) == []
    assert "No step of a batch has qq" in caplog.text


def test_edits_are_paired_and_trials_are_not():
    won, lost = told("a", "b", task="t", outcome=1), told("c", "d", task="t", outcome=0)
    lost.steps[0].feedback = [Feedback(source="human", edit="c")]
    lost.steps[1].feedback = [Feedback(source="rewrite", edit="e")]
    assert sides(pairs.corrected([won, lost])) == [("e", "d", 0)]


def test_the_policy_refines_only_a_best_sibling_that_falls_short(monkeypatch):
    writer = Scripted(lambda *_: "<rewrite>better</rewrite>")
    monkeypatch.setattr(rlrf, "LocalModel", lambda _: writer)
    tree = [node("a"), node("b"), node("a", "c")]
    for episode, score in zip(tree, [0.5, 0, 1], strict=True):
        words = f"On {episode.id}."
        episode.steps[-1].feedback = [Feedback(source="principles", score=score, text=words)]
    (*_, made), counts = rlrf.refined(tree, None)
    assert counts == {"rewrites": 1, "unwritten": 0}
    assert "On a." in writer.prompts[0]
    assert (made.parent.episode, made.shared, made.outcome) == ("a", 0, None)
    assert [(s.text, s.observation, s.feedback) for s in made.steps] == [("better", None, [])]


def noting(prompt, _):
    """Notes each passage as a fact, and objects to "not X" where X is one."""
    known, passage = re.findall(r"<(?:facts|passage)>\n(.*?)\n</", prompt, re.DOTALL)
    clash = passage.startswith("not ") and passage[4:] in known.split("\n")
    answer = {"contradiction": "It was so." if clash else None, "facts": [passage]}
    return "?" if passage == "mumble" else json.dumps(answer)


def test_a_step_is_checked_against_the_facts_of_its_own_branch():
    chat = Scripted(noting)
    texts = [told("red", "tall", "not red"), told("red", "not tall", "mumble")]
    first, second = add_feedback(texts, lambda log: facts(log, chat), "facts")[0]
    assert marks(first) == ["-", "-", -1]
    assert marks(second) == ["-", "-", None]
    assert is_missing(second.steps[2], "facts")
    assert len(chat.prompts) == 5


def test_missing_engagement_is_blamed_on_its_own_setting(caplog):
    engaging(TREE, engagement="likes")
    assert "No step of a batch has likes: see engagement." in caplog.text
