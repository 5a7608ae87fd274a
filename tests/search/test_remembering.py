"""Searches that forecast from past episodes, or are told what earlier tries found."""

import json
from functools import partial

import pytest
from retried import Corridor

import perstep
from perstep.core.episode import text_of
from perstep.evaluate.success import results
from perstep.judges.llm.qualified_rubric import qualified_rubric
from perstep.search.best_first import best_first
from perstep.search.costs import Forecaster, Segment
from perstep.search.gates import stop
from perstep.search.memories import banks, plan_and_check
from perstep.search.revising import refine

from scripted_judge import Scripted, lines
from searching import Writer, played, replied


def costing(*turns, tool="look"):
    action = {"role": "assistant", "tool_calls": [{"function": {"name": tool}}]}
    used = ({"input_tokens": read, "output_tokens": wrote} for read, wrote in turns)
    return perstep.Episode(steps=[{"action": action, "usage": usage} for usage in used])


def test_segments_compose_to_what_their_turns_cost():
    first, second, third = Segment(1, 12, 10), Segment(1, 33, 30), Segment(1, 6, 5)
    assert first.then(second).then(third) == first.then(second.then(third))
    assert first.then(second).then(third).cost(100) == (110 + 2) + (140 + 3) + (145 + 1)


def test_the_forecast_follows_past_episodes_that_began_alike_at_this_ones_context():
    past = [costing((10, 1), (30, 2), (70, 3))] * 3 + [costing((10, 1), tool="answer")] * 3
    forecast = Forecaster(past)
    assert forecast(costing((1000, 5))) == 1005 + (1020 + 2) + (1060 + 3)
    assert forecast(costing((1000, 5), tool="answer")) == 1005
    assert forecast(costing((1000, 5), tool="new")) == 1005 + (1022 + 1063) / 2


def test_stop_ends_an_episode_that_a_log_says_will_cost_too_much(tmp_path):
    perstep.write([costing((1, 1), (500, 1), (900, 1))] * 3, log := tmp_path / "past.jsonl")
    gate = partial(played, stop, Corridor, level="reply", pieces="none", token_limit=1000)
    assert gate().one.reason is None
    assert (
        gate(past_log=log).one.reason == "stopped: a forecast of 1,404 tokens is over token_limit"
    )


def test_best_first_expands_the_best_leaf_wherever_it_is():
    run = played(best_first, Corridor, reveal="outcome", rounds=2, branches=8, value_rollouts=16)
    valued = {tuple(s.text for s in e.steps) for e in run.episodes if "q" in e.steps[-1].meta}
    assert valued == {("left",), ("right",), ("right", "left"), ("right", "right")}
    assert run.one.success


def test_banks_hold_only_findings_that_passed_and_every_strategy():
    def say(prompt, rng):
        asked = text_of(prompt.messages)
        draft = "good" if "\ngood\n" in asked else "bad"
        if "rely on" in asked or "overall strategy" in asked:
            return f"{'FOUND' if 'rely on' in asked else 'WAY'} {draft}"
        return "No" if prompt.choices else drafts.pop(0)

    def judge(episodes):
        return [
            (e, {"score": 1} if e.steps[0].text == "good" else {"score": -1, "text": "slip"})
            for e in episodes
        ]

    drafts, writer = ["good", "bad", "bad", "bad"], Writer(say)
    step, nodes = replied(banks, writer, judge, rounds=2, branches=2, pieces="none")
    told = {node.meta["bank"]["name"]: node.steps[0].meta["advice"] for node in nodes[2:]}
    assert ("FOUND good" in told["experience"], "FOUND bad" in told["experience"]) == (True, False)
    assert "A pitfall: slip" in told["experience"]
    assert "WAY good\nWAY bad" in told["strategies"]
    assert step.text == "good"


@pytest.fixture
def lessons(tmp_path):
    kept = [{"state": "go", "text": "NEVER LEFT"}, {"state": "elsewhere", "text": "UNRELATED"}]
    (path := tmp_path / "guidance.json").write_text(json.dumps({"lessons": kept}))
    return path


def test_a_draft_follows_a_plan_and_is_redone_if_it_breaks_a_lesson(lessons):
    writer = Writer(["get to the door", "left", "No", "it went left", "right", "Yes"])
    step, _ = replied(plan_and_check, writer, messages="go", lessons=lessons, pieces="none")
    asked = [text_of(prompt.messages) for prompt in writer.prompts]
    assert step.text == "right"
    assert all("NEVER LEFT" in text and "UNRELATED" not in text for text in asked)
    assert "subtask: get to the door" in asked[1]
    assert "refused: it went left" in asked[4]


def test_plan_and_check_runs_on_a_model(lessons, model_folder):
    run = perstep.run(
        env=Corridor,
        model=model_folder,
        tasks=1,
        search="plan-and-check",
        lessons=lessons,
        rounds=1,
    )
    [episode] = results(run)
    told = ["NEVER LEFT" in step.meta["advice"] for step in episode.steps]
    assert told == [True] + [False] * (len(told) - 1)


def grader(prompt, _):
    if "new wording" in prompt:
        return lines({"criterion": 1, "text": "It says right."})
    if "Write a rubric" in prompt:
        return lines(
            *(
                {"criterion": n, "grade": "unmet" if "Be good" in prompt else "met"}
                for n in (1, 2, 3)
            )
        )
    grade = "met" if "\nright\n</action>" in prompt else "partly"
    return lines({"criterion": 1, "grade": grade, "reason": "Why.", "advice": "Say right."})


def test_a_rubric_is_revised_once_and_a_reply_until_it_reaches_the_level():
    chat, judge = Scripted(grader), partial(qualified_rubric, criteria=["Be good."])
    step, nodes = replied(
        refine, Writer(["left", "right"]), judge, chat=chat, threshold=1.0, pieces="none"
    )
    assert (step.text, nodes[0].feedback[0].meta["rubric"]) == ("right", ["It says right."])
    assert "(partly): Why. Say right." in step.meta["advice"]
    assert sum("new wording" in prompt for prompt in chat.prompts) == 1


def test_iruler_runs_on_a_model(model_folder, monkeypatch):
    monkeypatch.setattr("perstep.models.loading._open_local", lambda *_: Scripted(grader))
    given = {"search": "iruler", "criteria": ["Be good."], "rounds": 12, "max_steps": 1}
    run = results(perstep.run(env=Corridor, model=model_folder, tasks=4, judge_model="m", **given))
    assert [episode.steps[0].text for episode in run] == ["right"] * 4
