"""Each recipe that builds pairs trains, on the pairs that set it apart."""

import json
import math
import shutil
from random import Random

import pytest

import perstep
from perstep.core.decision import decisions
from perstep.trainer.run_folder import RunFolder

from helpers import ROOT
from scripted_judge import Scripted, sensible, trusting
from training import recorded, sides_of, texts_of

GAME = f"{ROOT}/tests/games.py:ForkedCoins"
CRITIQUE = "Keep right."


def answering(prompt, _):
    """Faults "left", rewrites it as "right", and finds the key to be two steps."""
    if "<rewrite>" in prompt:
        return "<rewrite>right</rewrite>"
    if '"last"' in prompt:
        return json.dumps({"last": int(prompt.split("From step ")[1][0]) + 1})
    if '"facts"' in prompt:
        return json.dumps({"contradiction": None, "facts": []})
    said = [json.loads(line) for line in sensible(prompt, ["left"]).splitlines()]
    return "\n".join(json.dumps(line | {"reason": CRITIQUE}) for line in said)


def doubting(prompt):
    return trusting(prompt, "left")


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "perstep.models.loading._open_local", lambda *_: Scripted(answering, doubting)
    )
    monkeypatch.setattr("perstep.methods.rlrf.LocalModel", lambda _: Scripted(answering))

    def run(method, out="run", **settings):
        small = {"updates": 1, "tasks": 2, "eval_episodes": 1, "learning_rate": 0.003}
        small |= {} if "data" in settings else {"env": GAME}
        perstep.train(model=model_folder, method=method, out=tmp_path / out, **small | settings)
        return RunFolder(tmp_path / out)

    return run


def learned(side):
    return [step.text for step in side.steps if step.train]


def contrasts(pairs):
    return [(*learned(pair.chosen), *learned(pair.rejected)) for pair in pairs]


def pairs_of(folder, update=1):
    """The update's pairs, which all share a prompt, and of which the policy learned."""
    found = recorded(folder, update).pairs
    assert found
    assert folder.rows()[update - 1]["grad_norm"] > 0
    for pair in found:
        first, second = (
            next(d for d in decisions(side) if d.step.train) for side in sides_of([pair])
        )
        assert first.prompt == second.prompt
        assert learned(pair.chosen) != learned(pair.rejected)
        assert CRITIQUE not in pair.chosen.model_dump_json() + pair.rejected.model_dump_json()
    return found


def is_right(side):
    """Whether the first step that is learned says the coin that it was shown."""
    decision = next(d for d in decisions(side) if d.step.train)
    return decision.step.text == decision.prompt[-1]["content"]


def test_segments_are_equally_long_and_start_at_the_first_error(train):
    found = pairs_of(train("segment-dpo", tasks=4))
    assert {(len(learned(p.chosen)), len(learned(p.rejected))) for p in found} <= {(1, 1), (2, 2)}
    assert {learned(pair.rejected)[0] for pair in found} == {"left"}
    assert any(len(learned(pair.chosen)) == 2 for pair in found)


def test_scdpo_adds_failed_endings_of_successes_to_the_pairs_of_whole_episodes(train):
    folder = train("scdpo", tasks=4)
    found = pairs_of(folder)
    episodes = {e.id: e for e in perstep.read(folder.episodes(1))}
    assert all(episodes[pair.chosen.meta["origin"]].success for pair in found)
    assert all(len(pair.rejected.steps) == 3 for pair in found)
    assert folder.rows()[0]["examples"] > len(found)


def test_a_negative_is_one_step(train):
    found = pairs_of(train("step-negatives", value_rollouts=8, samples=2))
    assert {len(learned(side)) for side in sides_of(found)} == {1}
    assert sum(is_right(p.chosen) and not is_right(p.rejected) for p in found) > len(found) / 2


def test_ecpo_prefers_rewrites_and_plays_nothing_more(train):
    folder = train("ecpo", tasks=4)
    assert set(contrasts(pairs_of(folder))) == {("right", "left")}
    assert (folder.rows()[0]["episodes"], folder.rows()[0]["branches"]) == (4, 0)


def test_rlrf_prefers_a_refinement_once_it_is_graded_higher(train):
    folder = train("rlrf", samples=2)
    assert set(contrasts(pairs_of(folder))) == {("right", "left")}
    assert any("/refined/" in pair.chosen.meta["origin"] for pair in pairs_of(folder))


@pytest.fixture
def expert(tmp_path):
    """A log in which every coin is called right. It has none of the environment's `state` keys."""
    episodes = []
    for seed in range(3):
        coins = Random(seed).choices(["left", "right"], k=3)
        seen = zip(coins, [*coins[1:], "end"], strict=True)
        steps = [{"action": coin, "observation": then, "reward": 0.1} for coin, then in seen]
        opening = [{"role": "user", "content": coins[0]}]
        names = {"id": f"e{seed}", "task": f"t{seed}", "seed": seed}
        episodes.append(perstep.Episode(messages=opening, steps=steps, outcome=1, **names))
    perstep.write(episodes, tmp_path / "expert.jsonl")
    return tmp_path / "expert.jsonl"


def test_ipr_prefers_the_experts_endings_from_several_of_its_states(train, expert):
    found = pairs_of(train("ipr", data=expert, env=GAME, tasks=3, value_rollouts=2))
    assert all(pair.chosen.meta["origin"][0] == "e" for pair in found)
    assert len({len(learned(pair.chosen)) for pair in found}) > 1


def test_stepagent_needs_no_environment_and_draws_anew_in_each_update(train, expert):
    folder = train("stepagent", data=expert, updates=2, draw_tokens=4)
    first, second = pairs_of(folder), pairs_of(folder, 2)
    assert len(first) == 2 * 3
    assert all(is_right(pair.chosen) for pair in first)
    assert not {learned(p.rejected)[0] for p in first} & {learned(p.rejected)[0] for p in second}


def test_ditto_warms_up_then_mixes_its_rounds_and_resumes_exactly(train, expert, tmp_path):
    small = {"data": expert, "draws": 2, "draw_tokens": 4, "draw_every": 2, "comparisons": 10}
    nll = train("ditto", "cold", **small).rows()[0]["demonstrations_nll"]
    small["warm_until"] = nll - 1e-3
    whole = train("ditto", updates=4, **small)
    assert not recorded(whole).pairs
    assert whole.rows()[0]["nll"] == pytest.approx(nll, abs=0.05)
    demonstrated = [sum(is_right(p.chosen) for p in pairs_of(whole, n)) for n in (2, 3, 4)]
    assert demonstrated == [7, 7, 9]

    stopped = train("ditto", "stopped", updates=3, **small)
    killed = RunFolder(shutil.copytree(whole.path, tmp_path / "killed"))
    shutil.copy(stopped.checkpoint, killed.checkpoint)
    perstep.train(out=killed.path, resume=True)
    assert killed.episodes(4).read_bytes() == whole.episodes(4).read_bytes()
    assert killed.examples(4).read_bytes() == whole.examples(4).read_bytes()


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("ditto", {"draws": 1, "draw_tokens": 2, "warm_until": 100}),
        ("ditto", {"warm_until": 1e-3}),
        ("stepagent", {"draw_tokens": 2}),
        ("ipr", {"env": GAME, "value_rollouts": 1}),
    ],
)
def test_a_failed_episode_never_passes_for_an_experts(train, expert, method, settings):
    log = perstep.read(expert)
    for episode in perstep.read(expert):
        episode.id, episode.outcome, episode.success = f"failed {episode.id}", 0, False
        episode.steps[-1].action = "blunder"
        log.append(episode)
    perstep.write(log, expert)
    data = recorded(train(method, data=expert, **settings))
    assert data.pairs or data.examples
    assert "blunder" not in {step.text for episode in texts_of(data) for step in episode.steps}


def nodes_of(folder):
    return {e.id: e for e in perstep.read(folder.episodes(1))}


def test_mcts_dpo_doubts_a_pair_by_its_visits(train):
    folder = train("mcts-dpo", rounds=8, tasks=1, branches=4)
    nodes = nodes_of(folder)
    for pair in pairs_of(folder):
        both = sides_of([pair])
        won, lost = (nodes[side.meta["origin"]].steps[len(side.steps) - 1].meta for side in both)
        assert won["q"] > lost["q"]
        assert pair.label_smoothing == min(0.5, lost["visits"] / (lost["visits"] + won["visits"]))


def test_mcts_dpo_can_value_steps_by_a_verifier(train):
    found = pairs_of(train("mcts-dpo", judge="stepwise", rounds=2, depth=1, branches=4))
    assert set(contrasts(found)) == {("right", "left")}


def test_sport_goes_on_from_the_verifiers_best(train):
    found = pairs_of(train("sport", branches=8))
    assert set(contrasts(found)) == {("right", "left")}
    assert {step.text for pair in found for step in pair.rejected.steps[:-1]} == {"right"}
    assert all(side.steps[-1].observation for side in sides_of(found))


def test_sports_verifier_can_be_replaced(train):
    folder = train("sport", judge="stepwise", sibling_value="stepwise")
    said = {f.source for e in nodes_of(folder).values() for s in e.steps for f in s.feedback}
    assert said == {"stepwise"}
    assert {learned(pair.chosen)[0] for pair in pairs_of(folder)} == {"right"}


def test_long_form_dpo_rescues_a_fork_that_has_only_weak_parts(train):
    folder = train("long-form-dpo", rounds=3, branches=1, tasks=4)
    found = pairs_of(folder)
    assert set(contrasts(found)) == {("right", "left")}
    assert any("/refined/" in pair.chosen.meta["origin"] for pair in found)


def test_svpos_value_model_is_told_the_policys_margins_and_steers_a_search(train):
    folder = train("svpo", rounds=4, epochs=3)
    margins = [pair.margin for pair in pairs_of(folder)]
    assert sum(margins) > 0
    gap = sum(margin**2 for margin in margins) / len(margins)  # a new head gives 0
    assert folder.rows()[0]["reward_gap"] == pytest.approx(gap, rel=1e-3)
    values = [s.meta["q"] for e in nodes_of(folder).values() for s in e.own_steps if "q" in s.meta]
    error = sum(q**2 for q in values) / len(values)
    assert folder.rows()[0]["reward_loss"] == pytest.approx(math.log(2) + 0.25 * (gap + error))
    sides = sides_of(pairs_of(folder))
    judged = perstep.judge(sides, "reward_model", model=str(folder.trained("reward")))
    scores = [side.steps[-1].feedback[0].score for side in judged]
    assert sum(scores[::2]) > sum(scores[1::2])
    steered = perstep.run(env=GAME, model=folder.path, search="beam", judge=folder.path, tasks=1)
    assert {f.source for step in steered[0].steps for f in step.feedback} == {"run_model"}
