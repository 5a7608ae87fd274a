"""Critics and correctors, with scripted models: what they are shown, taught and paid."""

import re
from contextlib import contextmanager
from functools import partial
from unittest.mock import Mock

import pytest

import perstep
from perstep.core.episode import text_of
from perstep.core.seeds import episode_seed
from perstep.judges.critic import reviews, revisions, training
from perstep.judges.llm.client import JudgeClient
from perstep.methods import agent_rrm, cafe, meta_rewarding, self_correction
from perstep.pipeline.stages import data_for
from perstep.rollout import advised_steps
from perstep.trainer.context import Context

from players import rollouts_in, roots
from scripted_judge import Scripted, actions, judged, told
from searching import Writer, played, replied
from training import sides_of, weighted


class Voice:
    """A policy that answers by `say(prompt, choices, seed)`, and keeps its prompts."""

    def __init__(self, say):
        self.say, self.prompts = say, []

    @contextmanager
    def conversation(self, seed, past=()):
        async def act(messages, tools, choices):
            self.prompts.append(prompt := text_of(messages))
            said = self.say(prompt, choices, seed)
            return perstep.Step(action={"role": "assistant", "content": said})

        yield act


class Doors:
    """Two moves, and the second must be "open". It keeps secrets from everybody."""

    def reset(self, *, seed, options):
        self.moves = 0
        return "hall", {"reference": "SECRET"}

    def step(self, action):
        self.moves += 1
        if action == "smash":
            raise RuntimeError("it broke")
        if self.moves == 1:
            return "door", 0, False, False, {"feedback": "SECRET"}
        return "SECRET", float(action == "open"), True, False, {}


def obedient(usual):
    """Walks, and then does `usual`, or whatever a reviewer says."""

    def say(prompt, *_):
        heard = re.search(r"A reviewer says:\n(\w+)", prompt)
        return heard[1] if heard else usual if "door" in prompt else "walk"

    return Voice(say)


def speak_as(monkeypatch, module, voice, chat=None):
    client = JudgeClient(chat or Scripted(), "critic", judge_tokens=64)
    monkeypatch.setattr(module, "as_critic", lambda *_: (voice, client))


@pytest.fixture
def reviewed(monkeypatch):
    """One episode, and for each word a review that advises it at step 2. None declines."""

    def run(usual, *words, **settings):
        rollouts = rollouts_in(Doors, obedient(usual))
        [root] = roots(rollouts)
        by_seed = {episode_seed(root, n): word for n, word in enumerate(words)}

        def say(prompt, choices, seed):
            stops = by_seed[seed] and len(actions(prompt)) == 2
            return ("No" if stops else "Yes") if choices else by_seed[seed]

        run.critic = Voice(say)
        speak_as(monkeypatch, reviews, run.critic)
        batch = reviews.reviews([root], None, review_samples=len(words))
        return revisions.revisions(batch, rollouts, **settings)

    return run


def outcomes(batch):
    return [episode.outcome for episode in batch if reviews.is_review(episode)]


def revised(batch):
    return [episode for episode in batch if episode.parent]


def test_a_review_stops_at_its_first_objection_and_play_restarts_there_with_its_words(reviewed):
    root, advising, declining, revision = reviewed("wait", "open", None)
    assert [step.text for step in advising.steps] == ["Yes", "No", "open"]
    assert [step.text for step in declining.steps] == ["Yes", "Yes"]
    assert (revision.parent.episode, revision.shared, revision.outcome) == (root.id, 1, 1)
    assert "draft of the next action:\nwait" in text_of(revision.steps[1].context)
    assert [e.steps[0].agent for e in (root, advising, revision)] == [None, "critic", None]
    assert len({root.group, advising.group, revision.group}) == 3


def test_a_critic_sees_no_outcome_reference_feedback_or_result_of_the_step(reviewed):
    reviewed("wait", "open", None)
    assert len(reviewed.critic.prompts) == 5
    assert not re.search("SECRET|failed", "".join(reviewed.critic.prompts))


@pytest.mark.parametrize(
    ("usual", "paid"), [("wait", [1.25, 0.25, 0, None]), ("open", [0, -1, 0.25, None])]
)
def test_a_critic_earns_the_improvement_and_a_little_for_the_right_verdict(reviewed, usual, paid):
    batch, _ = training.improvement(reviewed(usual, "open", "sing", None, "smash"))
    assert outcomes(batch) == paid


@pytest.mark.parametrize(("usual", "count"), [("wait", 3), ("open", 0)])
def test_only_failures_may_be_redirected(reviewed, usual, count):
    assert len(revised(reviewed(usual, "sing", only_failures=True, branches=3))) == count


def test_every_request_of_a_task_earns_their_mean_gain_and_its_words_earn_nothing(reviewed):
    batch, _ = cafe.requests(reviewed("wait", "open", "sing", None))
    assert outcomes(batch) == [0.5, 0.5, 0]
    assert [[step.train for step in e.steps] for e in batch[2:4]] == [
        [True, True, False],
        [True] * 2,
    ]
    alone = Context(learners={"policy": Mock(engine=Mock(readout=None))})
    assert data_for("policy", perstep.Data(batch), alone).episodes == batch


def test_advice_that_helped_is_preferred_to_advice_that_did_not(reviewed):
    chosen, rejected = sides_of(training.advice_pairs(reviewed("wait", "sing", "open")).pairs)
    assert (chosen.steps[0].text, rejected.steps[0].text) == ("open", "sing")
    assert chosen.steps[0].context == rejected.steps[0].context
    assert not training.advice_pairs(reviewed("wait", "sing", "hum")).pairs


def test_advantages_shift_from_before_a_request_to_after_it(reviewed):
    batch = reviewed("wait", "open")
    for step in (step for episode in batch for step in episode.own_steps):
        step.advantage = 2.0
    given = [[step.advantage for step in e.steps] for e in cafe.reweighted(batch)]
    assert given == [[1, 2], [2, 2, 2], [None, 3]]


def test_only_revisions_that_gained_are_imitated_and_with_the_advice_in_view(reviewed):
    [taught] = revisions.better_revisions(reviewed("wait", "open", "sing")).examples
    assert weighted(taught) == [("walk", 0), ("open", 1)]
    assert "A reviewer says:\nopen" in text_of(taught.episode.steps[1].context)


def taught_to_critic(episode, **settings):
    examples = reviews.critic_lessons([episode], **settings)[0].examples
    assert {(example.model, *example.step_weights) for example in examples} <= {("critic", 1)}
    made = (example.episode for example in examples)
    return [(actions(text_of(e.messages))[-1][1], e.steps[0].text) for e in made]


def commented(*feedback, **keys):
    episode = told(*"abcd"[: len(feedback)], **keys)
    for step, said in zip(episode.steps, feedback, strict=True):
        step.feedback = [perstep.Feedback(**{"source": "human"} | said)] if said else []
    return episode


def test_ratings_comments_and_edits_become_a_critics_examples():
    log = commented({"score": 1, "text": "Nice."}, {"text": "Too soon."}, None, {"edit": "e"})
    assert taught_to_critic(log) == [
        ("a", "Yes"),
        ("b", "No"),
        ("b", "Too soon."),
        ("d", "No"),
        ("d", "Do this instead:\ne"),
    ]


def test_in_a_success_the_last_comment_is_no_objection_and_an_earlier_one_is():
    log = commented({"text": "Too low."}, {"text": "Right."}, outcome=1)
    assert taught_to_critic(log) == [("a", "No"), ("a", "Too low."), ("b", "Yes")]


@pytest.mark.parametrize(
    "part",
    [
        reviews.critic_lessons,
        partial(agent_rrm.second_tries, rollouts=Mock(branch=lambda *_, **__: [])),
    ],
)
def test_a_misspelt_source_of_comments_is_warned_of(part, caplog):
    part([commented({"text": "Too soon."})], comments="humans")
    assert "No comment is from 'humans'. Sources: human." in caplog.text


def test_a_log_of_objections_alone_is_warned_of(caplog):
    taught_to_critic(commented({"score": -1}))
    assert "learns only to object" in caplog.text


def test_the_judge_puts_the_very_questions_that_a_critic_was_taught():
    log = told("fine", "oops")
    [found] = judged("critique", chat := Scripted(lambda *_: "<think>hm</think> Say sorry."), log)
    assert [(s.feedback[0].score, s.feedback[0].text) for s in found.steps] == [
        (pytest.approx(0.8), None),
        (pytest.approx(-0.8), "Say sorry."),
    ]
    examples = reviews.critic_lessons([found])[0].examples
    assert sorted(chat.prompts) == sorted(text_of(e.episode.messages) for e in examples)


def scored(outcome, *said):
    return told(*said, outcome=outcome, group="g")


@pytest.mark.parametrize(("closeness", "target"), [(0, "x y z"), (1, "a b d")])
def test_a_corrector_is_taught_the_best_near_improvement_where_two_episodes_part(closeness, target):
    log = [scored(0, "go", "a b c"), scored(0.9, "go", "a b d"), scored(1, "go", "x y z")]
    first, second = self_correction.improving_pairs(perstep.Data(log), closeness=closeness).examples
    assert [(e.episode.steps[0].text, e.model) for e in (first, second)] == [
        (target, "corrector"),
        ("x y z", "corrector"),
    ]
    prompt = text_of(first.episode.messages)
    assert re.search(r"go\nseen 0\s+Your draft of the next action:\na b c", prompt)


def test_episodes_that_chance_parted_teach_a_corrector_nothing():
    log = [scored(0, "go", "a"), scored(1, "go", "b")]
    log[1].steps[0].observation = "luck"
    assert self_correction.improving_pairs(perstep.Data(log)) == perstep.Data(log)


def test_a_corrector_rewrites_a_whole_reply_and_then_its_own():
    policy, fixer = Writer(["a\n\nb"]), Writer(["c", "d"])
    settings = {"models": {"fixer": fixer}, "corrector": "fixer", "rounds": 2}
    step, _ = replied(self_correction.corrected, policy, **settings)
    assert step.text == "d"
    assert [text_of(prompt.messages) for prompt in fixer.prompts] == [
        f"Go.\n\n{advised_steps.advice(perstep.Step(action=draft))}" for draft in ("a\n\nb", "c")
    ]


def test_a_corrector_rewrites_every_step_of_an_episode():
    models = {"fixer": Writer(["run", "open"])}
    settings = {"models": models, "corrector": "fixer", "side_effects": False}
    chosen = played(self_correction.corrected, Doors, Writer(["walk", "wait"]), **settings).one
    assert ([step.text for step in chosen.steps], chosen.outcome) == (["run", "open"], 1)


@pytest.mark.parametrize(("rho", "pair"), [(0, (0, 3)), (0.3, (1, 2))])
def test_length_control_takes_the_shortest_good_answer_and_the_longest_bad_one(rho, pair):
    assert meta_rewarding.controlled([5, 4.5, 2, 1, 3], [90, 10, 80, 20, 1], rho) == pair


def test_meta_rewarding_pairs_answers_by_grades_and_judgements_by_the_meta_judge(monkeypatch):
    log = [told(said, group="g", id=said, outcome=said == "bad") for said in ("bad", "odd", "good")]
    odd = {episode_seed(log[1], n): grade for n, grade in enumerate("2435")}

    def say(prompt, choices, seed):
        grade = odd.get(seed) or {"bad": "1", "good": "5"}[actions(prompt)[0][1]]
        return grade if choices else f"It is worth {grade}."

    def believe(prompt):
        """It likes the first position best, and after that a grade near 3."""
        a, b = (abs(int(grade) - 3) for grade in re.findall(r"Grade: (\d)", prompt))
        return 0.8 + 0.05 * (b - a)

    speak_as(monkeypatch, meta_rewarding, voice := Voice(say), Scripted(believe=believe))
    batch, counts = meta_rewarding.meta_rewarding(log, None)
    answers, judgements = ([[s.text for s in e.steps] for e in sides_of([p])] for p in batch.pairs)
    assert answers == [["good"], ["bad"]]
    assert judgements == [["It is worth 3.", "3"], ["It is worth 5.", "5"]]
    assert counts == {"answer_pairs": 1, "judgement_pairs": 1}
    assert not re.search("seen 0|succeeded", "".join(voice.prompts))
