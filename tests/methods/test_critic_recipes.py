"""The recipes of critics and correctors, each run from end to end on a tiny model."""

import pytest

import perstep
from perstep.core.episode import text_of
from perstep.evaluate.success import results
from perstep.judges.critic.reviews import is_review

from scripted_judge import told
from training import imitations, shown, texts_of, trainer


class Call:
    """Call a coin twice, which always shows left. A wrong call gets a comment."""

    def reset(self, *, seed, options):
        self.calls = []
        return f"toss {seed % 7}", {"choices": ["left", "right"]}

    def step(self, action):
        self.calls.append(action)
        info = {"outcome": float(self.calls == ["left"] * 2)}
        info |= {"feedback": "UNSEEN"} if action == "right" else {}
        return "again", 0, len(self.calls) == 2, False, info


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    """Return the first row of metrics and its data. `learned` has what each stage was given."""
    once = trainer(model_folder, tmp_path, monkeypatch)

    def run(method, **changes):
        vars(run).update(vars(once(method, **{"env": Call, "eval_episodes": 8} | changes)))
        return run.row, run.data

    return run


@pytest.mark.parametrize("method", ["waltzrl", "stride"])
def test_actor_and_critic_each_learn_from_their_own_exact_ids(train, method):
    row, batch = train(method, critic_tokens=4, samples=8, review_samples=2)
    of_actor, of_critic = (given.episodes for given in train.learned)
    assert not any(map(is_review, of_actor))
    assert [is_review(episode) for episode in of_critic] == [True] * 32
    assert min(row["grad_norm"], row["critic_grad_norm"]) > 0
    assert max(row["logprob_gap"], row["critic_logprob_gap"]) < 1e-4
    assert "UNSEEN" not in shown(texts_of(batch))
    won = {episode.id for episode in batch.episodes if episode.success}
    redone = {episode.parent.episode for episode in batch.episodes if episode.parent}
    assert bool(won & redone) == (method == "waltzrl")
    assert (train.out / "critic" / "adapter_model.safetensors").exists()


def test_cafe_trains_one_model_on_actions_requests_and_pairs_of_advice(train):
    row, _ = train("cafe", critic_tokens=4)
    [batch] = train.learned
    asked = [e.steps[0].advantage for e in batch.episodes if is_review(e)]
    assert any(asked)
    assert any(step.advantage for e in batch.episodes if e.parent for step in e.own_steps)
    assert len(batch.pairs) == row["advice_pairs_pairs"] > 0
    assert row["logprob_gap"] < 1e-4


def test_refiner_teaches_comments_to_the_critic_alone_and_revisions_to_the_actor(train):
    row, _ = train("refiner", critic_tokens=4)
    of_critic, of_actor = (given.examples for given in train.learned)
    assert set(imitations(of_critic)) == {"Yes", "No", "UNSEEN"}
    assert set(imitations(of_actor)) == {"left"}
    assert all("A reviewer says" in shown([example.episode]) for example in of_actor)
    assert "UNSEEN" not in shown(example.episode for example in of_actor)
    assert min(row["grad_norm"], row["critic_grad_norm"]) > 0


@pytest.mark.slow
def test_a_critic_trained_on_a_log_judges_in_its_words(train, tmp_path):
    log = [told(said, task=f"{said} {n}") for n in range(5) for said in ("left", "right")]
    for episode in log:
        said = {"score": 1} if episode.steps[0].text == "left" else {"text": "go left"}
        episode.steps[0].feedback = [perstep.Feedback(source="human", **said)]
    perstep.write(log, tmp_path / "log.jsonl")
    quick = {"lora_rank": 0, "learning_rate": 0.003, "updates": 2, "epochs": 60, "tasks": 8}
    train("step-critic", env=None, data=tmp_path / "log.jsonl", **quick)
    assert train.summary.after.loss < train.summary.before.loss / 4
    judged = perstep.judge(log[:2], "critique", judge_model=train.out / "critic", judge_tokens=16)
    good, bad = (episode.steps[0].feedback[-1] for episode in judged)
    assert good.score > 0 > bad.score
    assert (good.text, bad.text) == (None, "go left")


def test_a_corrector_learns_from_a_frozen_generator_and_from_itself(train, model_folder):
    row, batch = train("self-correction", samples=8, learning_rate=0.003)
    first, second = map(texts_of, train.learned)
    assert {episode.steps[0].text for episode in first + second} == {"left"}
    assert len(second) > len(first)
    assert [shown([episode]).count("Your draft") for episode in second] == [1] * len(second)
    versions = {(bool(e.parent), e.own_steps[0].tokens.version) for e in batch.episodes}
    assert versions == {(False, 0), (True, 1)}
    assert "grad_norm" not in row
    assert train.summary.after.loss < train.summary.before.loss
    fixing = {"search": "corrector", "corrector": train.out / "corrector"}
    [fixed] = results(perstep.run(env=Call, model=model_folder, tasks=1, **fixing))
    assert ["Your draft" in text_of(step.context) for step in fixed.steps] == [True, True]


def test_meta_rewarding_learns_from_pairs_of_answers_and_of_judgements(train):
    row, batch = train("meta-rewarding", critic_tokens=4, judgements=3)
    kinds = [pair.chosen.steps[0].agent for pair in batch.pairs]
    assert kinds.count(None) == row["meta_rewarding_answer_pairs"] > 0
    assert kinds.count("critic") == row["meta_rewarding_judgement_pairs"] == 2
    assert row["grad_norm"] > 0
