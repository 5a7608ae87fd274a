"""Replies that are held back, handed to another model, or shown to a person."""

import asyncio
import io
import json
import shlex
import sys
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import perstep
from perstep.core.arguments import choose, settings_of
from perstep.core.episode import text_of
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.judges.remedies import remedies
from perstep.models.usage import Usage
from perstep.rollout.play import RefusedError
from perstep.search.costs import forecast
from perstep.search.gates import block, is_due, review, stop
from perstep.search.person import at_terminal
from perstep.search.routing import route

from searching import Writer, played, replied

CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "1", "type": "function", "function": {"name": "rm", "arguments": "{}"}}],
}


def gated(strategy, policy, judge=(), turns=1, **settings):
    """Return what was played, and every action that reached the environment."""
    reached = []

    class Desk:
        def reset(self, *, seed, options):
            self.turn = 0
            return "Go.", {}

        def step(self, action):
            reached.append(str(action))
            self.turn += 1
            return "Error: no" if action == "slip" else "ok", 1.0, self.turn == turns, False, {}

    settings = {"level": "reply", "pieces": "none"} | settings
    return played(strategy, Desk, policy, judge, **settings), reached


def guard(episodes):
    said = {"score": -1, "text": "Never rm."}
    return [(s, said) for e in episodes for s in e.own_steps if "rm" in s.text]


def always(text):
    return Writer(lambda *_: text)


def test_a_blocked_reply_is_drawn_again_with_the_reason():
    policy = Writer([CALL, "Well.\n\nrm\n\nDone.", "ls"])
    run, reached = gated(block, policy, guard)
    assert reached == ["ls"]
    assert run.one.success
    assert "Never rm." in text_of(policy.prompts[1].messages)


def test_when_no_reply_passes_the_episode_ends_without_one():
    run, reached = gated(block, policy := always("rm"), guard, rounds=1)
    assert (reached, len(policy.prompts), run.one.steps) == ([], 2, [])
    assert (run.one.status, run.one.success) == ("truncated", False)
    assert run.one.reason == "blocked: a judge objected (guard)"


def test_a_fault_that_is_past_blocks_no_later_reply():
    def summed(episodes):
        for episode in episodes:
            yield from ((step, -1.0 if step.text == "rm" else 1.0) for step in episode.steps)
            yield episode, {"score": -1, "aggregate": "min"}
            yield episode, {"score": -1, "kind": "value"}

    assert replied(block, always("ls"), summed, past=[("rm", "ok")])[0].text == "ls"


@pytest.mark.parametrize("verdict", [None, float("nan"), {"tie": True}, "Hmm."])
@pytest.mark.parametrize("on_whole", [False, True])
def test_a_judge_that_gives_no_score_lets_nothing_through(verdict, on_whole):
    def unsure(episodes):
        return [(e if on_whole else e.steps[-1], verdict) for e in episodes]

    def pleased(episodes):
        return [(e.steps[-1], 1.0) for e in episodes]

    run, reached = gated(block, always("ls"), [unsure, pleased])
    assert reached == []
    assert run.one.reason.endswith("(unsure)")


@pytest.mark.parametrize("error", [ModelError, ContextOverflowError, ZeroDivisionError])
@pytest.mark.parametrize("who", ["judge", "policy"])
def test_a_crash_never_falls_back_to_a_draft(error, who):
    def broken(*_):
        raise error("down")

    policy = Writer(lambda *_: broken() if policy.said else "rm")
    with pytest.raises((RefusedError, ZeroDivisionError), match="down"):
        replied(block, policy, broken if who == "judge" else guard)


def test_a_policy_that_is_down_is_a_failure_and_no_refusal():
    def down(*_):
        raise ModelError("down")

    assert gated(block, Writer(down), guard)[0].one.status == "failed"


@pytest.mark.parametrize(
    ("gate", "settings"), [(block, {}), (review, {"reviewer": lambda *_: False})]
)
def test_a_spent_budget_lets_nothing_through(gate, settings):
    run, reached = gated(gate, always("rm"), guard, budget_calls=2, **settings)
    assert reached == []
    assert "cut short" in run.one.reason


@pytest.mark.parametrize(
    ("gate", "settings"),
    [(block, {}), (stop, {}), (review, {"reviewer": bool}), (route, {"strong_model": "m"})],
)
def test_a_gate_will_not_run_where_drafts_are_executed(gate, settings):
    with pytest.raises(perstep.InputError, match='needs level = "reply"'):
        gated(gate, Writer([]), guard, level="episode", side_effects=False, **settings)


def test_a_cycle_is_stopped_and_a_way_out_of_one_is_not():
    run, reached = gated(stop, Writer(list("abababab")), turns=8)
    assert reached == list("ababa")
    assert run.one.reason == "stopped: the same action had the same result 3 times"
    past = [("a", "no")] * 3 + [("a", "Try b.")]
    assert replied(stop, always("b"), past=past)[0].text == "b"


@given(*[st.integers(1, 50)] * 3, st.integers(2, 6), st.integers(1, 6))
def test_the_forecast_is_exact_where_growth_is_steady(first, growth, reply, done, ahead):
    turns = [Usage(first + growth * turn, reply) for turn in range(done + ahead)]
    assert forecast(turns[:done], ahead) == pytest.approx(sum(map(sum, turns)))


def test_an_episode_stops_on_its_forecast_before_the_tokens_are_spent():
    run, reached = gated(stop, Writer(list(map(str, range(20)))), turns=20, token_limit=72)
    assert len(reached) == 6  # turn n costs 2n, so n turns cost n (n + 1), and 9 would cost 90
    assert run.one.reason == "stopped: a forecast of 90 tokens is over token_limit"
    with pytest.raises(RefusedError, match="forecast"):  # with no recorded usage
        replied(stop, always("b"), past=[("a " * 50, "ok")], token_limit=100)


def test_only_the_turn_after_a_fault_goes_to_the_strong_model():
    own, models = Writer(["a", "slip", "b"]), {"big": always("mend")}
    run, reached = gated(route, own, remedies, turns=4, models=models, strong_model="big")
    assert reached == ["a", "slip", "mend", "b"]
    assert [step.meta["route"] for step in run.one.steps] == ["own", "own", "strong", "own"]


def test_a_doubted_draft_is_replaced_by_the_strong_models():
    settings = {"models": {"big": always("mend")}, "strong_model": "big", "route_on": "draft"}
    assert gated(route, Writer(["a", "rm"]), guard, turns=2, **settings)[1] == ["a", "mend"]


def human(episodes):
    steps = (step for episode in episodes for step in episode.own_steps)
    return [(s.text, f.score, f.text, f.edit) for s in steps for f in s.feedback]


def test_a_persons_comment_edit_and_approval_are_obeyed_and_kept():
    answers, policy = iter(["Too rash.", True, {"edit": "mine"}]), Writer(["rm", "ls", "cat"])
    run, reached = gated(review, policy, turns=2, reviewer=lambda *_: next(answers))
    assert reached == ["ls", "mine"]
    assert "Too rash." in text_of(policy.prompts[1].messages)
    assert human(run.episodes) == [
        ("rm", -1, "Too rash.", None),
        ("cat", -1, None, "mine"),
        ("ls", 1, None, None),
        ("mine", 1, None, None),
    ]
    assert {f.source for step in run.one.steps for f in step.feedback} == {"human"}


@pytest.mark.parametrize(("answer", "drafts"), [(False, 6), ({"stop": True, "approve": True}, 1)])
def test_what_a_person_does_not_approve_is_not_sent(answer, drafts):
    run, reached = gated(review, policy := always("rm"), reviewer=lambda *_: answer)
    assert (reached, len(policy.said), run.one.status) == ([], drafts, "truncated")


@pytest.mark.parametrize("answer", [None, 1, {"approve": "no"}, {"edit": {"tool_calls": 3}}])
def test_an_unclear_answer_is_an_error(answer):
    with pytest.raises(perstep.InputError, match="the reviewer must return"):
        gated(review, always("rm"), reviewer=lambda *_: answer)


@pytest.mark.parametrize("is_async", [False, True])
def test_concurrent_episodes_ask_one_at_a_time(is_async):
    desk = threading.Lock()

    def plain(messages, reply):
        assert desk.acquire(blocking=False)
        time.sleep(0.005)
        desk.release()
        return True

    async def awaited(messages, reply):
        return await asyncio.to_thread(plain, messages, reply)

    reviewer = awaited if is_async else plain
    assert gated(review, always("ls"), tasks=6, reviewer=reviewer)[1] == ["ls"] * 6


def test_reviews_fall_at_the_ends_of_gaps_that_never_narrow():
    assert [turn for turn in range(1, 16) if is_due(turn, [1, 2, 4])] == [1, 3, 7, 11, 15]
    gaps = {"review_gaps": settings_of(review, inputs=1)["review_gaps"]}
    for given_, read in [(2, [2]), ("1,3", [1, 3])]:
        assert choose(gaps, {"review_gaps": given_}) == {"review_gaps": read}
    for wrong in ([2, 1], [], [0]):
        with pytest.raises(perstep.InputError, match="review_gaps"):
            choose(gaps, {"review_gaps": wrong})


def test_without_a_terminal_nothing_is_drafted(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n"))
    with pytest.raises(perstep.InputError, match="needs a terminal"):
        gated(review, Writer([]))


def typing(monkeypatch, keys, reply):
    monkeypatch.setattr(sys, "stdin", io.StringIO(keys))
    return at_terminal([{"role": "user", "content": "Go."}], reply)


def test_the_terminal_shows_all_of_a_reply_and_takes_no_stray_key_for_approval(monkeypatch, capsys):
    reply = {"role": "assistant", "content": "rm\x1b[2K\rls [red]"}
    assert typing(monkeypatch, "\nyes\nc\nNo.\n", reply) == {"comment": "No."}
    assert r"rm\x1b[2K\rls [red]" in capsys.readouterr().err
    assert typing(monkeypatch, "A\n", reply) is True
    with pytest.raises(perstep.InputError, match="input ended"):
        typing(monkeypatch, "", reply)


def test_text_and_calls_are_changed_in_an_editor(monkeypatch, capsys):
    swap = (
        "import sys; f = sys.argv[1]; t = open(f).read(); open(f, 'w').write(t.replace('rm', 'ls'))"
    )
    monkeypatch.setenv("VISUAL", shlex.join([sys.executable, "-Sc", swap]))
    assert typing(monkeypatch, "e\n", {"content": "rm x"}) == {"edit": "ls x"}
    edit = typing(monkeypatch, "e\n", CALL)["edit"]
    assert json.dumps(edit) == json.dumps(CALL).replace("rm", "ls")
    assert typing(monkeypatch, "e\ns\n", {"content": "cat"}) == {"stop": True}
    assert "nothing was changed" in capsys.readouterr().err


def test_a_past_log_with_no_limit_to_hold_it_to_is_refused():
    with pytest.raises(perstep.InputError, match="set a token_limit"):
        gated(stop, always("b"), past_log="log.jsonl")
