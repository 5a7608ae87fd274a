"""`words-first`: failed groups are redone with the words in view, and imitated without them."""

from contextlib import contextmanager

import perstep
from perstep.core.episode import text_of
from perstep.core.settings import RunSettings
from perstep.methods.words_first import advised_successes
from perstep.rollout.groups import Rollouts
from perstep.rollout.tasks import Task

from training import weighted


class Password:
    """Say three words in order. A wrong one ends the episode, and a comment names the right one."""

    WORDS = ("open", "the", "door")

    def reset(self, *, seed, options):
        self.said = 0
        return "Speak.", {}

    def step(self, action):
        if action != self.WORDS[self.said]:
            return None, 0.0, True, False, {"feedback": f"Say <{self.WORDS[self.said]}>."}
        self.said += 1
        praise = {"feedback": {"text": "Well done, <never> stop.", "score": 1}}
        return "Go on.", float(self.said == 3), self.said == 3, False, praise


class Obedient:
    """Says what its last message tells it to, and else what it knows by heart."""

    def __init__(self, knows=()):
        self.knows = knows

    @contextmanager
    def conversation(self, seed, past=()):
        async def act(messages, tools, choices):
            told = text_of(messages[-1]).partition("<")[2].partition(">")[0]
            known = self.knows[len(messages) // 2 :][:1]
            return perstep.Step(action=told or "".join(known) or "what")

        yield act


def redone(policy, **settings):
    rollouts = Rollouts(policy, Password, "password", RunSettings())
    episodes = rollouts.collect([Task("a", 0), Task("b", 1)], 2, "u1")
    data, counts = advised_successes(episodes, rollouts, **settings)
    assert data.episodes == episodes
    return data.examples, counts, rollouts.spent["branches"]


def test_one_comment_after_another_leads_to_a_success_that_shows_none_of_them():
    examples, counts, branches = redone(Obedient())
    assert (counts, branches) == ({"tasks": 2, "solved": 2}, 2 * 3 * 2)
    assert list(map(weighted, examples)) == [[("open", 1), ("the", 1), ("door", 1)]] * 2
    shown = [text_of(seen) for e in examples for seen in perstep.contexts(e.episode)]
    assert shown[-1] == "Speak.\nopen\nGo on.\nthe\nGo on."
    assert not any("<" in text for text in shown)


def test_too_few_rounds_give_no_example():
    assert redone(Obedient(), rounds=2)[:2] == ([], {"tasks": 2, "solved": 0})


def test_a_group_with_a_success_is_left_to_rl():
    assert redone(Obedient(Password.WORDS)) == ([], {"tasks": 0, "solved": 0}, 0)


def test_failures_without_words_are_named(caplog, monkeypatch):
    monkeypatch.setattr(Password, "step", lambda *_: (None, 0.0, True, False, {}))
    assert redone(Obedient())[2] == 0
    assert "has an error or a comment" in caplog.text


def test_a_step_that_was_condemned_on_the_way_is_not_imitated(monkeypatch):
    step = Password.step

    def rude_door(self, action):
        *answer, info = step(self, action)
        return *answer, {"feedback": {"text": "Rude.", "score": -1}} if answer[1] else info

    monkeypatch.setattr(Password, "step", rude_door)
    assert weighted(redone(Obedient())[0][0]) == [("open", 1), ("the", 1), ("door", 0)]


def test_without_verdicts_nothing_is_redone(caplog, monkeypatch):
    monkeypatch.setattr(Password, "step", lambda *_: (None, 0.3, True, False, {"feedback": "No."}))
    assert redone(Obedient())[2] == 0
    assert "whether it succeeded" in caplog.text
