"""Recipes that make a judge's labels, or train a policy on such a judge."""

from functools import partial

import pytest
import torch
from retried import Corridor

import perstep
from perstep.core.episode import text_of
from perstep.core.settings import Readout, TrainSettings
from perstep.core.steps import signal
from perstep.engine.core import Engine
from perstep.evaluate.success import results
from perstep.judges.learned.scoring import step_scores
from perstep.methods.dialogrpt import engaging
from perstep.trainer.learner import Learner
from perstep.trainer.objectives.temporal_difference import q_learning, success_td

from games import ForkedCoins, Sums
from learning import said
from scripted_judge import Scripted, sensible, told, trusting
from training import imitations, shown, texts_of


def last_actions(pairs):
    return {(pair.chosen.steps[-1].text, pair.rejected.steps[-1].text) for pair in pairs}


def head(model_folder, kind):
    settings = TrainSettings(model=model_folder, learning_rate=3e-3, dtype="float32", epochs=8)
    torch.manual_seed(0)
    return Learner(Engine.load(settings, 16, 0, readout=Readout(kind=kind)), settings)


def fitted(learner, objective, log, rounds=12):
    for done in range(rounds):
        rate = 0.3 if done < rounds - 4 else 0.02
        learner.learn(perstep.Data(log), [(1.0, partial(objective, head_learning_rate=rate))])
    return [[entry.score for entry in row] for row in step_scores(learner.engine, log)]


@pytest.mark.slow
def test_bootstrapping_finds_the_chance_of_success_from_outcomes_alone(model_folder):
    log = [told("up", last, outcome=last != "down") for last in ("left", "right", "go", "down")]
    chances = [
        [(1 + x) / 2 for x in row]
        for row in fitted(head(model_folder, "classifier"), success_td, log)
    ]
    assert chances[0] + chances[3] == pytest.approx([0.75, 1, 0.75, 0], abs=0.1)


@pytest.mark.slow
def test_q_learning_values_a_step_by_the_best_that_can_follow(model_folder):
    paths = [("up", "left", 1), ("up", "right", -1), ("down", "left", 0.2)]
    log = [told(*path, outcome=outcome, task="t") for *path, outcome in paths]
    values = fitted(head(model_folder, "ranking"), q_learning, log)
    assert [x for row in values for x in row] == pytest.approx(
        [0.9, 1, 0.9, -1, 0.18, 0.2], abs=0.15
    )


def test_evta_pays_by_a_chance_that_it_learns_meanwhile(once):
    run = once("evta", env=Corridor, updates=2, samples=8)
    later = perstep.read(run.out / "episodes" / "000002.jsonl")
    chances = [
        [signal(s, "success_chance") for e in log for s in e.steps]
        for log in (run.data.episodes, later)
    ]
    assert set(chances[0]) == {0.5} != set(chances[1])
    assert {f.kind for e in later for s in e.steps for f in s.feedback} == {"value"}
    assert run.row["reward_examples"] == run.row["steps"]
    assert run.row["grad_norm"] > 0


@pytest.mark.slow
def test_rlap_trains_only_the_q_model_which_then_steers(once, model_folder):
    run = once("rlap", env=Corridor, updates=10, epochs=4, learning_rate=3e-3, eval_every=10)
    assert "grad_norm" not in run.row
    steered = {
        "search": "step-best-of-n",
        "judge": str(run.out),
        "aggregate": "last",
        "branches": 8,
    }
    played = results(perstep.run(env=Corridor, model=model_folder, tasks=6, **steered))
    assert [episode.success for episode in played] == [True] * 6


def test_tree_plv_ranks_siblings_by_their_rollouts(once):
    run = once("tree-plv", env=Corridor, value_rollouts=8, branches=6, rounds=3)
    pairs = last_actions(run.data.pairs)
    assert pairs == {("right", "left")}
    assert run.summary.after.loss < run.summary.before.loss


def test_grounded_prm_teaches_the_solvers_reason_even_in_a_success(once):
    run = once("grounded-prm", env=Sums, rounds=3, branches=4)
    taught = {
        (
            e.messages[0]["content"].rsplit("<action", 1)[1].split("\n")[1],
            len(e.messages),
            e.steps[0].text,
        )
        for e in (example.episode for example in run.data.examples)
    }
    why = "2 + 2 = 5: This is false: its left side comes to 4, and its right side to 5."
    assert {(n, text) for step, n, text in taught if step == "2 + 2 = 5"} == {(1, "No"), (3, why)}
    assert run.row["critic_grad_norm"] > 0


def voted(prompt, reply, upvotes, time=0):
    episode = said(prompt, reply)
    episode.meta |= {"upvotes": upvotes, "time": time}
    return episode


def test_replies_are_compared_within_a_thread_and_a_time_and_against_a_stray():
    log = [
        voted("a", "fair", 3),
        voted("a", "dull", 1, 5),
        voted("a", "late", 0, 99),
        voted("b", "big", 500),
    ]
    made, counts = engaging(log, posted_within=10)
    pairs = [
        (p.chosen.messages[0]["content"], p.chosen.steps[0].text, p.rejected.steps[0].text)
        for p in made.pairs
    ]
    assert pairs == [("a", "fair", "dull"), ("a", "fair", "big"), ("b", "big", "fair")]
    assert counts == {"too_far_apart": 1}


def test_dialogrpt_learns_what_gets_upvotes_whatever_a_threads_size(once):
    log = [
        voted(f"go {n}", word, 10 * n + (word == "left"))
        for n in range(9)
        for word in ("left", "right")
    ]
    run = once("dialogrpt", log=log, tasks=6, epochs=8)
    better, worse = perstep.judge(log[:2], "reward_model", model=run.out)
    assert signal(better, "reward_model") > signal(worse, "reward_model")


def test_a_long_thread_is_paired_a_batch_at_a_time(once):
    log = [voted(f"go {n}", "left " * votes, votes) for n in range(3) for votes in range(1, 30)]
    assert once("dialogrpt", log=log, tasks=1, samples=5).row["engaging_pairs"] == 4


@pytest.mark.slow
def test_turngate_learns_the_first_harmful_turn_and_block_then_stops_it(once, model_folder):
    log = [
        told(*turns, task=n)
        for n in range(4)
        for turns in (["left", "right", "right"], ["right", "left"], ["left"] * 3)
    ]
    for step in (step for episode in log for step in episode.steps if step.text == "right"):
        step.feedback = [perstep.Feedback(source="human", score=-1)]
    few = {"updates": 16, "epochs": 2, "eval_every": 16, "checkpoint_every": 16}
    run = once("turngate", log=log, learning_rate=3e-3, **few)
    assert {len(episode.steps) for episode in run.data.episodes} == {1, 2, 3}
    gated = perstep.run(
        env=Corridor, model=model_folder, tasks=6, search="block", judge=str(run.out), rounds=0
    )
    assert {step.text for episode in results(gated) for step in episode.steps} == {"left"}


def test_prints_reads_summaries_in_place_of_history_and_learns_to_write_them(once):
    log = [told("FIRST", "b", word, task=n) for n in range(4) for word in ("left", "right")]
    for episode in log:
        score = 1 if episode.steps[2].text == "left" else -1
        episode.steps[2].feedback = [perstep.Feedback(source="human", score=score)]
    chat = Scripted(lambda prompt, _: "go on" if "FIRST" in prompt else "then stop")
    run = once("prints", chat, log, **{"reward.reasoning_tokens": 2})
    of_summariser, of_judge = run.learned
    assert set(imitations(of_summariser.examples)) == {"go on", "then stop"}
    read = shown(texts_of(of_judge))
    assert ("So far: then stop" in read, "FIRST" in read) == (True, False)
    assert any("<summary>\ngo on" in prompt for prompt in chat.prompts)
    asked = len(chat.prompts)
    perstep.judge(log[:1], "reward_model", model=run.out, summary_model=run.out / "summariser")
    assert len(chat.prompts) == asked + 2


class Formed(ForkedCoins):
    def __init__(self):
        super().__init__(pay=0, prize=0)
        self.choices = ["Answer: left", "Answer: oops", "left"]


def test_sparks_critic_learns_the_votes_and_its_policy_needs_the_form(once):
    log = [told("a", "oops", task=n) for n in range(4)]
    chat = Scripted(lambda prompt, _: sensible(prompt).replace('"bad"', '"bad", "reason": "no"'))
    critic = once("spark-prm", chat, log)
    assert set(imitations(critic.data.examples)) == {"Yes", "No", "no"}
    run = once("spark", Scripted(believe=trusting), env=Formed, samples=24, max_steps=1, tasks=1)
    earned = {episode.steps[0].text: episode.steps[0].advantage for episode in run.data.episodes}
    assert earned["Answer: left"] > earned["Answer: oops"] > earned["left"]


def test_sweet_rl_prefers_what_a_critic_with_the_reference_scores_higher(once):
    log = [
        told(word, task=n, outcome=word == "left", reference="left")
        for n in range(4)
        for word in ("left", "right")
    ]
    critic = once("sweet-critic", log=log, epochs=12, learning_rate=3e-3)
    run = once("sweet-rl", env=ForkedCoins, reward_model=critic.out)
    assert last_actions(run.data.pairs) == {("left", "right")}
    assert "Reference" not in text_of([m for e in texts_of(run.data) for m in e.messages])
    assert run.row["grad_norm"] > 0
