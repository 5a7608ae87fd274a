"""Recipes that learn from second attempts, from foresight, or beside words that change."""

import json
from functools import partial

import pytest
from retried import Corridor, Guess

import perstep
from perstep.core.episode import text_of
from perstep.core.grouping import played
from perstep.core.steps import signal
from perstep.judges.critic.reviews import is_review
from perstep.trainer.run_folder import RunFolder

from games import Coins, Sums
from scripted_judge import Scripted, actions, lines, sensible, told, trusting
from searching import Writer
from training import imitated_steps, imitations, shown, texts_of


def pairs_in(data):
    return [[pair.chosen.steps[-1].text, pair.rejected.steps[-1].text] for pair in data.pairs]


def test_polo_ranks_the_attempts_of_one_episode_each_after_its_own_history(once):
    run = once("polo", env=Guess, samples=8)
    recovered = [e for e in run.data.episodes if e.success and len(e.steps) > 1]
    found = [(pair.chosen, pair.rejected) for pair in run.data.pairs]
    assert len(found) == sum(len(e.steps) - 1 for e in recovered) > 0
    for better, worse in found:
        assert better.meta["origin"] == worse.meta["origin"]
        assert better.steps[-1].text == text_of(better.messages) != worse.steps[-1].text
        assert len(better.steps) > len(worse.steps)
    assert {"pair_accuracy", "value_loss", "logprob_gap"} <= run.row.keys()


def test_reves_learns_from_single_turns_of_three_kinds(once):
    run = once("reves", env=Guess, samples=8)
    assert {len(episode.steps) for episode in run.data.episodes} == {1}
    revised, checked = (
        [e for e in run.data.episodes if kind in e.group] for kind in ("revised", "checked")
    )
    assert len(run.data.episodes) == 16 + len(revised) + len(checked)
    assert [shown([e]).count("Your draft") for e in revised] == [1] * run.row[
        "near_misses_revisions"
    ]
    assert all(e.outcome == (e.steps[0].text == text_of(e.messages)) for e in revised)
    for episode in checked:
        prompt, said = shown([episode]), episode.steps[0].text
        is_right = f"\n{actions(prompt)[0][1]}\n</task>" in prompt
        assert episode.outcome == (is_right == (said == "Yes"))
    assert all(any(e.steps[0].advantage for e in kind) for kind in (revised, checked))
    assert run.row["logprob_gap"] < 1e-4


def test_resim_thinks_through_real_futures_and_takes_the_better(once):
    examples = once("resim", env=Corridor, samples=8).data.examples
    assert set(imitations(examples)) == {"right"}
    taught = [s.action["reasoning_content"] for s in imitated_steps(examples)]
    assert any('"right" leads to: at 2. That way scores 1.' in text for text in taught)
    assert all('"left" leads to: at' in text for text in taught)


def test_dyna_grpo_imitates_the_better_replays_beside_grpo(once):
    run = once("dyna-grpo", env=Corridor, samples=16)
    assert 0 < run.row["foreseen_improved"] < run.row["foreseen_tried"]
    assert "leads to" in shown(texts_of(run.data))
    assert "leads to" not in shown(run.data.episodes)
    assert any(step.advantage for episode in run.data.episodes for step in episode.steps)


@pytest.mark.slow
def test_a_world_model_learns_a_log_and_then_stands_in_for_its_environment(
    once, model_folder, tmp_path
):
    def walk(n, *moves):
        steps = [{"action": move, "observation": f"went {move}"} for move in moves]
        return perstep.Episode(
            task=n,
            messages=[{"role": "user", "content": "go"}],
            steps=steps,
            outcome=moves[-1] == "right",
        )

    moves = [(a, b) for a in ("left", "right") for b in ("left", "right")]
    log = [walk(f"{n}{both}", *both) for n in range(2) for both in moves]
    quick = {"lora_rank": 0, "learning_rate": 0.003, "epochs": 150, "tasks": 8}
    world = once("world-model", log=log, **quick).out / "world"
    (tasks := tmp_path / "tasks.jsonl").write_text(
        json.dumps({"prompt": "go", "choices": ["left", "right"]})
    )
    env = {"name": "simulated", "world_model": world, "data": tasks, "result_tokens": 8}
    played = perstep.run(env=env, model=model_folder, tasks=1, samples=12)
    assert {e.success for e in played} == {True, False}
    for episode in played:
        first, last = episode.steps
        assert (text_of(first.observation), episode.success) == (
            f"went {first.text}",
            last.text == "right",
        )
    judged = perstep.judge(log[:4], "world_outcome", judge_model=world)
    assert [signal(e, "world_outcome") > 0 for e in judged] == [e.success for e in log[:4]]


def advising(prompt, _):
    graded = sensible(prompt, wrong=["left"])
    return graded.replace('"unmet"', '"unmet", "advice": "KEEP RIGHT"')


def test_agent_rrm_pools_second_tries_with_the_first_under_grade_and_outcome(once):
    run = once("agent-rrm", Scripted(advising), env=Corridor, samples=6, tasks=1, use_std=False)
    first, second = (
        [e for e in run.data.episodes if bool(e.parent) == side] for side in (False, True)
    )
    assert ["KEEP RIGHT" in shown([e]) for e in second] == [signal(e, "rubric") < 0 for e in first]
    worth = [e.score + 0.15 * signal(e, "rubric") for e in run.data.episodes]
    centred = [x - sum(worth) / 12 for x in worth]
    assert [e.steps[0].advantage for e in run.data.episodes] == pytest.approx(centred)


def vindicated(data):
    return [example for example in data.examples if example.made_by == "vindicated"]


@pytest.mark.parametrize("method", ["critic-cot", "critic-in-the-loop"])
def test_only_reviews_that_the_outcome_bears_out_are_imitated(once, method):
    run = once(method, env=Corridor, samples=8, critic_tokens=3, review_samples=2)
    by_id, kept = {e.id: e for e in run.data.episodes}, vindicated(run.data)
    helped = {e.meta["advised_by"] for e in run.data.episodes if e.parent and e.success}
    passed = {
        e.id
        for e in run.data.episodes
        if is_review(e)
        and e.meta["review"]["step"] is None
        and by_id[e.meta["review"]["of"]].success
    }
    assert {example.episode.meta["origin"] for example in kept} == helped | passed
    assert 0 < len(helped) < 32
    of_actor = [e.episode for e in run.learned[-1].examples if e.made_by != "vindicated"]
    assert ("A reviewer says" in shown(of_actor)) == (method == "critic-cot")
    assert len(vindicated(run.learned[0])) == len(kept)
    assert (run.out / "critic").exists() == (method == "critic-in-the-loop")


def test_multicritique_teaches_vetted_points_and_has_the_panel_revise(once, monkeypatch):
    def panelist(reason, move):
        def say(prompt, seed):
            judged = sensible(prompt, wrong=["left"]).replace(
                '"bad"', f'"bad", "reason": "{reason}"'
            )
            return judged if '"verdict"' in prompt else ["left", move][len(prompt) % 2]

        return Scripted(say)

    chats = {"a": panelist("go right", "right"), "b": panelist("NONSENSE", "left")}
    chats["vet"] = Scripted(believe=lambda prompt: float("NONSENSE" not in prompt))
    monkeypatch.setattr("perstep.models.loading._open_local", lambda name, _: chats.get(name))
    run = once(
        "multicritique",
        env=Corridor,
        panelists="a,b",
        judge_model="vet",
        critic_tokens=3,
        samples=8,
        review_samples=6,
        eval_episodes=8,
    )
    assert set(imitations(run.data.examples)) == {"Yes", "No", "go right"}
    assert all(any("A reviewer says" in prompt for prompt in chats[name].prompts) for name in "ab")
    assert pairs_in(run.learned[1])
    assert "grad_norm" not in run.row


def formalising(prompt, _):
    total = actions(prompt)[-1][1][-1]
    return f"<smt>(assert (= (+ 2 {'2' if 'could not use' in prompt else 'two'}) {total}))</smt>"


def test_rltpf_mends_a_script_from_its_error_and_prefers_what_is_proved(once):
    chat = Scripted(formalising)
    run = once("rltpf", chat, env=Sums, max_steps=1, samples=16)
    assert any("unknown constant two" in prompt for prompt in chat.prompts)
    assert pairs_in(run.data) == [["2 + 2 = 4", "2 + 2 = 5"]] * 2
    assert set(imitations(run.data.examples)) == {"2 + 2 = 4"}


@pytest.mark.parametrize(
    ("script", "score"),
    [
        ("(declare-const x Int) (assert (= x 3)) (assert (> x 2))", 1),
        ("(declare-const x Int) (assert (> x 2)) (assert (= x 3))", -1),
        ("(assert (= 1 2)) (assert (= 3 4))", None),
        ('(include "secrets") (assert true)', None),
        (" ", 0),
    ],
)
def test_a_step_is_proved_only_from_sound_premises(monkeypatch, script, score):
    monkeypatch.setattr(
        "perstep.models.loading._open_local", lambda *_: Scripted(lambda *_: f"<smt>{script}</smt>")
    )
    [episode] = perstep.judge([told("a")], "autoformal", judge_model="m")
    assert (signal(episode.steps[0], "autoformal"), signal(episode, "autoformal")) == (score, score)


def test_self_verified_dpo_redoes_the_steps_that_the_policy_itself_faults(once):
    given = {"rounds": 3, "branches": 3, "threshold": 2.0, "visit_smoothing": False}
    run = once("self-verified-dpo", env=Corridor, tasks=1, **given)
    assert sum(not episode.parent for episode in played(run.data.episodes)) == 2 * 3
    assert all(
        signal(e.steps[-1], "self_verified") is not None
        for e in run.data.episodes
        if "q" in e.steps[-1].meta
    )
    assert pairs_in(run.data)
    assert run.row["grad_norm"] > 0


def test_slea_rl_recalls_its_lessons_by_state_in_training_and_afterwards(once):
    chat = Scripted(lambda prompt, _: "AVOID" if "what to avoid" in prompt else "REPEAT")
    run = once("slea-rl", chat, env=Corridor, samples=8, updates=2, new_lessons=2, likeness=1)
    folder = RunFolder(run.out)
    assert "guidance" not in str([step.meta for e in run.data.episodes for step in e.steps])
    assert [row["experience_written"] <= 2 for row in folder.rows()] == [True, True]
    library = json.loads((run.out / "guidance.json").read_text())["lessons"]
    states = [lesson["state"] for lesson in library]
    assert 1 <= max(map(states.count, states)) <= 2
    for episode in perstep.read(folder.held_out(2)):
        seen = ["go", *(text_of(step.observation) for step in episode.steps[:-1])]
        assert ["guidance" in step.meta for step in episode.steps] == [s in states for s in seen]
    assert "AVOID" in (later := shown(perstep.read(folder.episodes(2)))) or "REPEAT" in later


@pytest.mark.parametrize("is_backed", [True, False])
def test_anyprefer_keeps_good_pairs_and_answers_poor_ones_with_new_prompts(once, is_backed):
    def say(prompt, _):
        if "Write new advice" in prompt:
            return "FOR THE AGENT" if "for the agent" in prompt else "FOR THE GRADER"
        return lines({"criterion": 1, "grade": "met" if "1: right" in prompt else "unmet"})

    chat = Scripted(say, partial(trusting, wrong="left" if is_backed else "right"))
    run = once(
        "anyprefer", chat, env=Coins, max_steps=1, samples=8, updates=2, criteria=["Go right."]
    )
    assert pairs_in(run.data) == [["right", "left"]] * 2 * is_backed
    later = perstep.read(RunFolder(run.out).episodes(2))
    graded = [prompt for prompt in chat.prompts if '"grade"' in prompt]
    assert ["FOR THE AGENT" in shown(later), "FOR THE GRADER" in graded[-1]] == [not is_backed] * 2


def test_wer_pays_a_skill_the_frozen_agents_returns_and_refines_from_a_matched_pair(once):
    def agent(prompt, seed):
        skill = prompt.split("\n")[0]
        return ["left", "right"][seed % 2 if len(skill) % 2 else 1]

    env = {"name": "skills", "inner": Corridor, "agent_model": "frozen", "runs": 6}
    run = once("wer", Scripted(agent), env=env, max_tokens=3, samples=4)
    refined = [episode.steps[1] for episode in run.data.episodes if len(episode.steps) > 1]
    assert refined
    for step in refined:
        assert [text_of(step.context).count(f"It {word}.") for word in ("succeeded", "failed")] == [
            1,
            1,
        ]
    roots = [episode for episode in run.data.episodes if not episode.parent]
    assert all((len(e.steps) == 2) == (0 < signal(e.steps[0], "turn_score") < 1) for e in roots)
    assert any(step.advantage for episode in run.data.episodes for step in episode.own_steps)


def test_tmas_learns_from_attempts_that_were_told_each_bank(once):
    chat = Scripted(believe=partial(trusting, wrong="left"))
    chat.policy = Writer(lambda prompt, rng: rng.choice(prompt.choices or ["go right"]))
    run = once("tmas", chat, env=Corridor, rounds=2, tasks=3, judge_model="m")
    told = [(e.meta.get("bank", {}).get("name"), shown([e])) for e in run.data.episodes]
    assert (
        sorted(str(name) for name, _ in told)
        == ["None"] * 12 + ["experience"] * 6 + ["strategies"] * 6
    )
    assert all(f"<{name}>" in prompt for name, prompt in told if name)
    assert run.row["grad_norm"] > 0
