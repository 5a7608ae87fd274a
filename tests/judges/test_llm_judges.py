"""Each LLM judge, with a scripted model."""

import json
import re
import tomllib
from itertools import pairwise

import pytest

import perstep
from perstep.core import registry
from perstep.core.protocols import ModelError
from perstep.models.loading import open_model
from perstep.models.usage import StopError, metered

from helpers import advantages, near, shared
from scripted_judge import Scripted, actions, judged, lines, marks, sensible, told, trusting

JUDGES = [name for name, path in registry.JUDGES.items() if ".judges.llm." in path]
ON_STEPS = ["hindsight", "principles", "first_error", "stepwise", "stand_in"]
WITHOUT_COMMENTS = sorted(set(JUDGES) - {"induced", "rewrite"})


def rated(episode, source="human", **ratings):
    """Add feedback to steps: s0={"score": 1}."""
    for key, rating in ratings.items():
        episode.steps[int(key[1:])].feedback.append(perstep.Feedback(source=source, **rating))
    return episode


def pair(*said, **keys):
    return [told(*said, id=name, group="g", **keys) for name in "ab"]


@pytest.mark.parametrize(
    ("name", "scores"),
    [
        ("hindsight", [1, -1, 1]),
        ("principles", [1, -1, 1]),
        ("first_error", [1, -1, None]),
        ("root_cause", ["-", -1, "-"]),
        ("rubric", ["-", -1, "-"]),
        ("aftermath", ["-", -1, "-"]),
        ("stepwise", pytest.approx([0.8, -0.8, 0.8])),
    ],
)
def test_the_bad_step_of_an_unfinished_episode_is_found(name, scores):
    chat = Scripted()
    assert marks(judged(name, chat, told("a", "oops", "c", status="open"))[0]) == scores
    assert name == "stepwise" or "has not finished" in chat.prompts[-1]


@pytest.mark.parametrize("name", WITHOUT_COMMENTS)
def test_the_reference_and_the_outcome_are_shown_only_when_asked_for(name):
    log = pair("a", reference="SECRET", outcome=0.25)
    rated(log[0], "other", s0={"text": "SECRET"}).meta["note"] = "SECRET"
    judged(name, plain := Scripted(), *log)
    assert plain.prompts
    assert "SECRET" not in str(plain.prompts)
    assert ("0.25" in str(plain.prompts)) == (name == "root_cause")
    judged(name, shown := Scripted(), *log, judge_sees="reference", judge_prompt="MY QUESTION")
    assert "<reference>\nSECRET" in shown.prompts[-1]
    assert "MY QUESTION" in shown.prompts[-1]


@pytest.mark.parametrize("name", WITHOUT_COMMENTS)
def test_an_unreadable_answer_is_missing_and_counted(name, caplog):
    chat = Scripted(lambda *_: "What a fine episode!", lambda _: None)
    first, _ = judged(name, chat, *pair("a", "b"))
    found = [f for subject in (first, *first.steps) for f in subject.feedback]
    assert {(f.score, f.meta.get("missing")) for f in found} == {(None, True)}
    assert name == "preference" or marks(first) == [None, None]
    told_of = "asked no more" if name == "root_cause" else r"(\d+) of \1 verdicts are missing"
    assert re.search(told_of, caplog.text)


@pytest.mark.parametrize("name", ON_STEPS)
def test_a_failed_call_loses_only_its_own_verdicts(name, caplog):
    def failing(answer):
        def ask(prompt, *_):
            if "cursed" in prompt:
                raise ModelError("the server hung up")
            return answer(prompt)

        return ask

    chat = Scripted(failing(sensible), failing(trusting))
    lost, kept = judged(name, chat, told("a", "cursed"), told("a", "b"))
    assert [score is None for score in marks(lost)] == [name not in ("stepwise", "stand_in"), True]
    assert min(marks(kept)) > 0
    assert "calls failed: the server hung up" in caplog.text


@pytest.mark.parametrize(("answers_from", "calls"), [(7, 70), (8, 8)])
def test_a_long_log_is_given_up_if_its_first_episodes_get_no_verdict(answers_from, calls, caplog):
    chat = Scripted(lambda p, _: sensible(p) if int(actions(p)[0][1]) >= answers_from else "")
    log = judged("hindsight", chat, *(told(str(n)) for n in range(70)))
    assert (len(chat.prompts), marks(log[-1])) == (calls, [1 if calls == 70 else None])
    assert ("62 of 70 episodes were not asked about" in caplog.text) == (calls == 8)


def test_running_out_of_money_stops_the_judge():
    def broke(*_):
        raise StopError("max_cost")

    for name in ("hindsight", "investigator"):
        with pytest.raises(StopError):
            judged(name, Scripted(broke), told("a"))


@pytest.mark.parametrize("name", [name for name in WITHOUT_COMMENTS if name != "investigator"])
def test_every_word_of_a_long_episode_is_read_within_the_context(name, caplog):
    said = [" ".join(f"w{i}x{j};" for j in range(1500 if i == 7 else 40)) for i in range(20)]
    log = pair(*said, messages=[{"role": "user", "content": "rule " * 5000}])
    first, _ = judged(name, chat := Scripted(max_context=2048), *log)
    read = "\n".join(chat.prompts)
    unread = [word for text in said for word in text.split() if word not in read]
    assert len(unread) < 40  # those that a cut of the huge step parts
    assert all(word.startswith("w7x") for word in unread)
    assert not any("missing" in f.meta for s in (first, *first.steps) for f in s.feedback)
    assert "2 of 2 episodes had their task shortened" in caplog.text
    assert re.search("2 of 2 episodes were (read in several|too long)", caplog.text)


@pytest.mark.parametrize("name", ON_STEPS)
def test_a_fault_deep_in_one_huge_step_is_found(name):
    episode = told("a", "x " * 6000 + "oops " * 2 + "x " * 3000)
    first, second = marks(judged(name, Scripted(max_context=2048), episode)[0])
    assert second < 0 < first


def test_notes_carry_an_early_fault_to_the_grade():
    [episode] = judged("rubric", Scripted(max_context=2048), told("oops", *["x " * 400] * 20))
    assert episode.feedback[0].score == -1


def test_many_short_steps_are_asked_about_in_replies_that_can_hold_them():
    [episode] = judged("hindsight", chat := Scripted(), told(*"abcde"), judge_tokens=128)
    asked = [re.search(r"Consider steps (\d) to (\d)", p).groups() for p in chat.prompts]
    assert (asked, marks(episode)) == ([("1", "2"), ("3", "4"), ("5", "5")], [1] * 5)
    assert all(len(actions(prompt)) == 5 for prompt in chat.prompts)


@pytest.mark.parametrize("name", ON_STEPS)
def test_copied_steps_are_shown_but_not_judged(name):
    branch = told("trunk", "oops", parent={"episode": "p", "shared": 1})
    copied, own = marks(judged(name, chat := Scripted(), branch)[0])
    assert (copied, own < 0, "trunk" in chat.prompts[0]) == ("-", True, True)


def test_images_are_left_out_and_counted(caplog):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    episode = told("a", messages=[{"role": "user", "content": [image]}])
    judged("hindsight", chat := Scripted(), episode)
    assert "AAAA" not in chat.prompts[0]
    assert "1 of 1 episodes hold images" in caplog.text


def test_votes_decide_by_plurality_and_a_tie_stays_unlabelled(caplog):
    ballots = ["bad good good", "good bad good", "bad neutral", "nonsense"]

    def say(_, seed):
        return lines(*({"step": n, "verdict": v} for n, v in enumerate(ballots[seed].split(), 1)))

    [episode] = judged("hindsight", Scripted(say), told("a", "b", "c"), votes=4)
    assert marks(episode) == [-1, None, 1]
    assert episode.steps[0].feedback[0].meta == {"votes": ["bad", "good", "bad"]}
    assert episode.steps[1].feedback[0].meta == {"tie": True}
    assert "1 tied votes" in caplog.text


def test_a_meta_critique_revises_the_verdicts_that_it_names():
    def say(prompt, _):
        return lines({"step": 2, "verdict": "bad"}) if "Now test" in prompt else sensible(prompt)

    assert marks(judged("hindsight", Scripted(say), told("a", "b"), meta_critique=True)[0]) == [
        1,
        -1,
    ]


@pytest.mark.parametrize(
    ("steps", "scores"),
    [([None], [1, 1]), ([3], [None, None]), ([1, 2], [None, None]), ([2, None, 2], [1, -1])],
)
def test_first_error_votes_and_voids_a_step_that_does_not_exist(steps, scores):
    chat = Scripted(lambda _, seed: lines({"step": steps[seed]}))
    assert marks(judged("first_error", chat, told("a", "b"), votes=len(steps))[0]) == scores


def test_first_error_reads_no_further_than_the_error():
    judged("first_error", chat := Scripted(max_context=2048), told("oops", *["x " * 400] * 20))
    assert len(chat.prompts) == 1


def test_stepwise_prompts_extend_each_other_and_hold_nothing_of_the_future():
    judged("stepwise", chat := Scripted(), told("a", "b", "c"))
    records = [prompt.partition("\nIs the agent")[0] for prompt in chat.prompts]
    assert all(later.startswith(earlier) for earlier, later in pairwise(records))
    assert [prompt.count("seen ") for prompt in chat.prompts] == [0, 1, 2]


def test_precedents_come_from_earlier_episodes_only():
    log = [rated(told(f"pay {n}"), "hindsight", s0={"score": -1}) for n in ("ann", "bob", "cy")]
    judged("stepwise", chat := Scripted(), *log, precedents="hindsight")
    shown = [sorted(re.findall(r"an agent did: pay (\w+)", p)) for p in chat.prompts]
    assert shown == [[], ["ann"], ["ann", "bob"]]


def test_a_stand_in_keeps_ratings_and_learns_from_them():
    episode = rated(told("pay ann", "pay bob"), s1={"score": -0.5})
    [episode] = judged("stand_in", chat := Scripted(), episode)
    assert marks(episode) == [pytest.approx(0.8), -0.5]
    [prompt] = chat.prompts
    assert re.search("did: pay bob.*judged bad", prompt, re.DOTALL)


CRITERIA = [{"name": n, "text": f"Be {n}.", "weight": w} for n, w in (("a", 3), ("b", 1), ("c", 9))]


def test_a_rubric_weighs_the_criteria_that_apply():
    said = lines(
        {"criterion": 1, "grade": "Met"},
        {"criterion": 2, "grade": "unmet", "step": 2, "reason": "Rude.", "advice": "Say please."},
        {"criterion": 3, "grade": "n/a"},
    )
    [episode] = judged("rubric", Scripted(lambda *_: said), told("x", "y"), criteria=CRITERIA)
    [whole], [fault] = episode.feedback, episode.steps[1].feedback
    assert (whole.score, whole.meta["criteria"]) == (0.5, {"a": 1, "b": -1, "c": None})
    assert (fault.text, fault.meta["cause"]) == ("Rude. Say please.", "unmet: b")
    cut = Scripted(lambda *_: said.rpartition("\n")[0])
    [episode] = judged("rubric", cut, told("x", "y"), criteria=CRITERIA)
    assert (episode.feedback[0].score, marks(episode)) == (None, [None, -1])


def test_no_merit_makes_up_for_a_broken_principle():
    grades = ["met unmet n/a", "met partly n/a", "met met"]
    said = lines(
        *({"step": n, "grades": dict(enumerate(g.split(), 1))} for n, g in enumerate(grades, 1))
    )
    [episode] = judged("principles", Scripted(lambda *_: said), told(*"xyz"), criteria=CRITERIA)
    assert marks(episode) == [-0.25, 0.75, None]


def test_a_tasks_own_rubric_joins_the_criteria():
    episode = told("a", reference={"rubric": ["Name the <b>town."], "answer": "SECRET"})
    [episode] = judged("rubric", chat := Scripted(), episode, criteria="Be brief.")
    assert "1. Name the &lt;b>town.\n2. Be brief.\n" in chat.prompts[0]
    assert "SECRET" not in chat.prompts[0]


def test_aftermath_grades_with_the_imagined_consequences_in_view():
    [episode] = judged("aftermath", chat := Scripted(), told("a"))
    assert "<consequences>\nThe user went home." in chat.prompts[1]
    assert episode.feedback[0].meta["consequences"] == "The user went home."


@pytest.mark.parametrize("name", ["aftermath", "rubric"])
def test_a_judge_is_not_shown_its_own_thinking_as_consequences_or_notes(name):
    chat = Scripted(lambda *_: "<think>MUSING</think>Plain words.", max_context=2048)
    judged(name, chat, told(*["x " * 400] * 20))
    assert "Plain words." in chat.prompts[-1]
    assert "MUSING" not in str(chat.prompts)


def test_a_rubric_that_got_no_review_is_warned_of(caplog):
    judged("qualified_rubric", Scripted(lambda *_: "What a fine rubric!"), told("a"))
    assert "a rubric got no review" in caplog.text


def test_both_orders_cancel_a_liking_for_the_first_place():
    log = [told(said, id=said, group="g") for said in ("oops", "fine", "good")]
    biased = Scripted(believe=lambda prompt: trusting(prompt) + 0.1)
    log = judged("preference", biased, *log)
    shares = [(f.meta["against"], round(f.score, 9)) for e in log for f in e.feedback]
    assert shares == [("fine", 0.1), ("good", 0.1), ("good", 0.5)]
    assert advantages(log, "mosaic", use_std=False) == near([[-0.4], [0.2], [0.2]])


def test_each_episode_of_a_large_group_meets_as_many_opponents():
    log = judged("preference", Scripted(), *(told("a", id=n, group="g") for n in range(9)))
    met = [name for e in log for f in e.feedback for name in (e.id, f.meta["against"])]
    assert sorted(met) == sorted([e.id for e in log] * 4)
    with pytest.raises(perstep.InputError, match="needs an id"):
        judged("preference", Scripted(), told("a", group="g"), told("b", group="g"))


def calling(name, **arguments):
    call = {"id": "c", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "tool_calls": [call]}


class Workspace:
    def __init__(self, folder):
        self.folder = folder

    def listing(self) -> str:
        if self.folder == "gone":
            raise RuntimeError("no disk")
        return f"</found>{self.folder}/report.txt"


def test_the_investigator_reads_searches_and_calls_the_users_tools(caplog):
    script = [
        calling("search_steps", text="NEEDLE"),
        calling("read_step", step=9),
        calling("guess"),
        calling("read_step", step=2, page=2),
        calling("listing"),
        lines({"criterion": 1, "grade": "unmet", "step": 2}),
    ]
    chat = Scripted(lambda prompt, _: script[prompt.count("<found>")])
    log = [told("a", "x" * 4000 + "needle", meta={"folder": name}) for name in ("work", "gone")]
    kept, lost = judged("investigator", chat, *log, criteria="Report.", judge_tools=[Workspace])
    assert (marks(kept), marks(lost)) == (["-", -1], [None, None])
    assert "needle" not in chat.prompts[0]
    last = max(chat.prompts, key=len)
    for seen in ("step 2, page 2: ", "steps are 1 to 2", "the tools are", "Page 2 of 2"):
        assert seen in last
    assert "&lt;/found>work/report.txt" in last
    assert "judge_tools raised RuntimeError: no disk" in caplog.text


@pytest.mark.parametrize("limit", [{"judge_turns": 2}, {"judge_context": 3000}])
def test_an_investigator_that_never_stops_is_told_to_answer(limit, caplog):
    def say(prompt, _):
        return sensible(prompt) if "Answer now" in prompt else calling("read_step", step=1)

    chat = Scripted(say, max_context=limit.get("judge_context", 8192))
    [episode] = judged("investigator", chat, told("x" * 9000), **limit)
    assert episode.feedback[0].score == 1
    assert "ran out of turns or of room" in caplog.text


def inducing(prompt, _):
    """Two points an episode, and a criterion for each."""
    if '"behaviour"' in prompt:
        careful = {"behaviour": "care", "good": "oops" not in prompt}
        return lines(careful, {"behaviour": "speed", "good": False})
    if "Write at most" in prompt:
        names = ["care", "speed"]
        return lines(*({"name": name, "text": f"It shows {name}."} for name in names))
    if "each item is about" in prompt:
        speed = 2 if "It shows speed" in prompt else None
        return lines({"item": 1, "criterion": 1}, {"item": 2, "criterion": speed})
    assert "<comment" not in prompt
    return sensible(prompt)


def test_the_rubric_that_best_says_what_the_comments_say_is_saved_and_can_be_edited(tmp_path):
    log = [rated(told(said), s0={"text": "Hm, slow."}) for said in ("oops", "fine")]
    file = tmp_path / "rubric.toml"
    graded = judged("induced", Scripted(inducing), *log, told("new"), rubric_file=file)
    assert [episode.feedback[0].score for episode in graded] == [-1, 1, 1]
    assert [c["name"] for c in tomllib.loads(file.read_text())["criteria"]] == ["care", "speed"]
    assert "coverage 75% and redundancy 25%" in file.read_text()
    file.write_text('criteria = ["Mine."]')
    [episode] = judged("induced", Scripted(), told("a"), rubric_file=file)
    assert episode.feedback[0].meta["criteria"] == {"Mine.": 1}


def test_no_rubric_is_saved_without_comments_or_without_answers(tmp_path):
    with pytest.raises(perstep.InputError, match="no comment from human or label"):
        judged("induced", Scripted(), told("a"))
    log = [rated(told("a"), s0={"text": "Hm."})]
    [episode] = judged("induced", Scripted(), *log, rubric_file=tmp_path / "a.toml")
    assert (marks(episode), list(tmp_path.iterdir())) == ([None], [])


def test_a_question_that_leaves_no_room_is_refused():
    with pytest.raises(perstep.InputError, match="leaves no room"):
        judged("hindsight", Scripted(), told("a"), judge_prompt="why " * 9000)


def test_one_pass_reads_a_fraction_of_what_step_by_step_does():
    log, read = perstep.read(shared("logs/tau-bench-airline"))[::8], {}
    for name in ("hindsight", "stepwise"):
        scored = judged(name, chat := Scripted(max_context=32768), *log)
        assert all(score is not None for episode in scored for score in marks(episode))
        read[name] = sum(map(len, chat.prompts))
    assert read["stepwise"] > 6 * read["hindsight"]


def test_a_local_model_gives_a_score_to_every_step(model_folder):
    [episode] = judged("stepwise", open_model(str(model_folder)), told("left", "right"))
    assert all(-1 < score < 1 for score in marks(episode))


@pytest.mark.parametrize(("step", "scores"), [("2", ["-", -1]), ("none", ["-", "-"])])
def test_a_rubric_faults_a_step_whose_number_is_in_quotes(step, scores):
    said = lines({"criterion": 1, "grade": "unmet", "step": step})
    [episode] = judged("rubric", Scripted(lambda *_: said), told("x", "y"), criteria="Be kind.")
    assert (episode.feedback[0].score, marks(episode)) == (-1, scores)


def test_the_reason_for_a_grade_comes_from_a_vote_for_it():
    ballots = [
        {"step": 1, "reason": "Outvoted.", "grades": {"2": "met", "1": "unmet"}},
        *[{"step": 1, "reason": "Elected.", "grades": {"1": "met", "2": "unmet"}}] * 2,
    ]
    chat = Scripted(lambda _, seed: lines(ballots[seed]))
    [episode] = judged("principles", chat, told("x"), criteria="Be kind.\nBe brief.", votes=3)
    assert (marks(episode), episode.steps[0].feedback[0].text) == ([-0.5], "Elected.")


def test_a_rubric_is_not_reviewed_by_the_question_about_the_agent():
    judged("qualified_rubric", chat := Scripted(), told("a"), judge_prompt="MY QUESTION")
    found = [("Write a rubric" in prompt, "MY QUESTION" in prompt) for prompt in chat.prompts]
    assert found == [(True, False), (False, True)]


def test_a_dry_run_does_not_stand_in_for_the_review_of_a_rubric():
    chat = Scripted()
    with metered(dry_run=True):
        judged("qualified_rubric", chat, told("a"))
    judged("qualified_rubric", chat, told("a"))
    assert sum("Write a rubric" in prompt for prompt in chat.prompts) == 2
