"""Drafting, hearing what is wrong, and writing again."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perstep
from perstep.core.episode import text_of
from perstep.search.objections import through_edit
from perstep.search.revising import check_early, correct, refeed, refine
from perstep.search.steering import guide, replan

from games import ForkedCoins
from searching import Writer, played, replied


def against(word, verdict=-1.0):
    def judge(episodes):
        return [(s, verdict) for e in episodes for s in e.own_steps if word in s.text]

    return judge


def last(prompt):
    return text_of(prompt.messages[-1])


def test_a_critique_is_paid_for_only_where_the_detector_objects():
    policy, critic = Writer(["oops", "fine"]), Writer(["Do not slip."])
    helpers = {"models": {"critic": critic}, "judge_model": "critic"}
    step, _ = replied(refine, policy, against("oops"), **helpers)
    assert step.text == "fine"
    assert len(critic.prompts) == 1
    assert "Your draft:\noops" in last(policy.prompts[1])
    assert "Do not slip." in last(policy.prompts[1])
    assert replied(refine, Writer(["fine"]), against("oops"), **helpers)[0].text == "fine"
    assert len(critic.prompts) == 1


def test_a_critic_that_was_satisfied_still_catches_a_regression():
    judges = {word: against(word, {"score": -1, "text": f"No {word}."}) for word in ("sum", "gap")}
    policy = Writer(["sum", "gap", "sum gap", "clean", "never asked for"])
    assert replied(refine, policy, judges)[0].text == "clean"
    told = [[w for w in judges if f"- {w}: No {w}." in last(p)] for p in policy.prompts]
    assert told == [[], ["sum"], ["gap"], ["sum", "gap"]]


@pytest.mark.parametrize(
    ("verdict", "settings", "drafts"),
    [("Bad.", {"rounds": 2}, 3), ("Bad.", {"rounds": 0}, 1), (None, {}, 1), (0.0, {}, 1)],
)
def test_revising_ends_with_its_rounds_or_with_no_objection(verdict, settings, drafts):
    _, nodes = replied(refine, Writer(lambda *_: "x"), against("x", verdict), **settings)
    assert len(nodes) == drafts


def test_stepco_keeps_what_precedes_the_first_fault():
    policy = Writer(["a\n\noops\n\noops too", "b\n\noops", "c"])
    step, _ = replied(correct, policy, against("oops", -0.5))
    assert step.text == "a\n\nb\n\nc"
    assert [prompt.opening for prompt in policy.prompts] == ["", "a\n\n", "a\n\nb\n\n"]
    assert "on step 2: It scored -0.5." in last(policy.prompts[1])
    assert "on step 3" not in last(policy.prompts[1])


def test_stepco_stops_when_a_revision_repeats_itself():
    assert len(replied(correct, Writer(lambda *_: "oops"), against("oops"))[1]) == 2


def test_stepco_goes_back_in_an_environment():
    policy = Writer(["right", "left", "right", "right", "right"])
    chosen = played(correct, ForkedCoins, policy, against("left")).one
    assert [step.text for step in chosen.steps] == ["right"] * 3
    assert ["advice" in step.meta for step in chosen.steps] == [False, True, False]


def test_a_judges_edit_is_put_in_place_and_continued():
    judge = against("= 5", {"score": -1, "edit": "2 + 2 = 4, so twice is 10."})
    policy = Writer(["Add.\n\n2 + 2 = 5, so twice is 10.", " so twice is 8."])
    assert replied(correct, policy, judge)[0].text == "Add.\n\n2 + 2 = 4, so twice is 8."
    assert last(policy.prompts[1]) == "Go."


@pytest.mark.parametrize(
    ("after", "kept"),
    [
        ("one 220 three", "one 220"),
        ("one 120 and three", "one 120 and"),
        ("one", "one"),
        ("1 120 3", "1 120 3"),
        ("one three", "one three"),
    ],
)
def test_an_edit_is_kept_to_the_end_of_its_word(after, kept):
    assert through_edit("one 120 three", after) == kept


@given(st.text("ab \n", max_size=8), st.text("ab \n", max_size=8))
def test_only_text_that_was_not_edited_is_dropped(before, after):
    kept = through_edit(before, after)
    assert after.startswith(kept)
    assert before.endswith(after[len(kept) :])


def test_an_early_check_builds_nothing_on_a_fault():
    policy = Writer(["a\n\nrest", "oops\n\nrest", "b\n\nrest", "end"])
    step, nodes = replied(check_early, policy, against("oops"))
    assert step.text == "a\n\nb\n\nend"
    assert not any("oops" in s.text for node in nodes for s in node.steps[:-1])


def test_an_early_check_with_no_rounds_left_finishes_the_reply():
    policy = Writer(["oops\n\nrest", "oops\n\nrest", "end"])
    assert replied(check_early, policy, against("oops"), rounds=1)[0].text == "oops\n\nend"


def test_refeed_finds_by_the_draft_what_the_question_would_miss(tmp_path):
    (tmp_path / "a.txt").write_text("Quill retired in 1990; Marsh took over.")
    (tmp_path / "b.txt").write_text("Bananas are yellow.")
    policy = Writer(["Quill", "Marsh", "Nobody"])
    asked = {"messages": "Who leads?", "documents": tmp_path}
    assert replied(refeed, policy, **asked)[0].text == "Marsh"
    assert "Marsh took over" in last(policy.prompts[1])
    assert "Bananas" not in last(policy.prompts[1])
    assert replied(refeed, policy, **asked)[0].text == "Nobody"


def test_refeed_names_its_setting_before_it_drafts(tmp_path):
    with pytest.raises(perstep.InputError, match=r"^documents: "):
        replied(refeed, Writer([]), documents=tmp_path)


def test_guidance_follows_only_a_step_that_went_wrong():
    policy = Writer(["left", "right", "right"])
    chosen = played(guide, ForkedCoins, policy, against("left", "Keep right.")).one
    assert [step.meta.get("advice") for step in chosen.steps] == [None, "Keep right.", None]


def test_each_plan_is_made_from_the_last_and_from_what_went_wrong():
    designer, policy = Writer(["plan 1", "plan 2", "plan 3"]), Writer(["left", "right", "right"])
    helpers = {"models": {"designer": designer}, "judge_model": "designer", "level": "reply"}
    judge = against("left", "Keep right.")
    chosen = played(replan, ForkedCoins, policy, judge, operators={"MOVE": "go"}, **helpers).one
    assert [step.meta["plan"] for step in chosen.steps] == designer.said
    assert all(plan in last(p) for plan, p in zip(designer.said, policy.prompts, strict=True))
    asked = list(map(last, designer.prompts))
    assert ["Keep right." in text for text in asked] == [False, True, False]
    assert "plan 2" in asked[2]
    assert "MOVE: go" in asked[2]
