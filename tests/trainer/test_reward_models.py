"""Whole runs that train a reward model, on a tiny model."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import perstep
from perstep.api.judging import judge
from perstep.core.steps import signal
from perstep.evaluate.labels import auc
from perstep.trainer.run_folder import RunFolder
from perstep.viewer import runs

import planted
import tiny
from helpers import ROOT, advantages

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_float64")]

SILENT = {"reward.reasoning_tokens": 0}
COINS = f"{ROOT}/tests/games.py:ForkedCoins"


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    made = {
        "corrected": planted.corrected(40),
        "outcomes": planted.log(40, labelled=False),
        "short": planted.log(40, steps=1),
        "wordy": planted.wordy(120),
    }
    for name, episodes in made.items():
        perstep.write(episodes, folder / f"{name}.jsonl")
    return {name: folder / f"{name}.jsonl" for name in made}


@pytest.fixture(scope="module")
def small(model_folder):
    quick = {"updates": 20, "tasks": 4, "learning_rate": 0.005, "eval_episodes": 16}
    return quick | {"model": model_folder, "dtype": "float32", "checkpoint_every": 99}


@pytest.fixture(scope="module")
def trained(small, logs, tmp_path_factory):
    @cache
    def train(method, log=None, **changes):
        source = {"data": logs[log]} if log else {"env": COINS}
        out = tmp_path_factory.mktemp("run")
        return perstep.train(**small | source | changes, method=method, out=out)

    return train


def scores(episodes, **settings):
    judged = judge(episodes, ["reward_model"], settings | {"dtype": "float32"}).episodes
    return np.array([signal(step, "reward_model") for e in judged for step in e.steps], float)


@pytest.mark.parametrize(
    ("method", "log", "changes"),
    [
        ("prm", "corrected", {}),
        ("ranking", "corrected", {}),
        ("token-edits", "corrected", {}),
        ("implicit-prm", "outcomes", {}),
        ("sweet-critic", "outcomes", {}),
        ("progress-model", "outcomes", {}),
        ("generative-prm", "short", SILENT),
        (
            "prints",
            "short",
            SILENT | {"learning_rate": 0.001, "verdict_samples": 16},
        ),
    ],
)
def test_each_kind_learns_a_planted_rule_and_finds_it_in_new_tasks(trained, method, log, changes):
    summary = trained(method, log, **changes)
    assert summary.after.headline > summary.before.headline
    new = planted.log(12, first=1000, steps=1 if log == "short" else 3, labelled=False)
    good = np.array(["hole" not in step.text for e in new for step in e.steps])
    assert auc(scores(new, model=str(summary.out)), good)(np.ones(len(good))) > 0.85


def test_odin_keeps_the_rule_and_loses_the_length_that_plain_ranking_learns(trained):
    new = planted.wordy(40, first=1000)
    texts = [episode.steps[0].text for episode in new]
    good, sizes = np.array(["hole" not in t for t in texts]), [t.count(".") for t in texts]
    bias = {}
    for method in ("ranking", "odin"):
        run = trained(method, "wordy", pair_level="episode", tasks=12)
        found = scores(new, model=str(run.out))
        assert auc(found, good)(np.ones(len(good))) > 0.9
        within = found - np.where(good, found[good].mean(), found[~good].mean())
        bias[method] = np.corrcoef(within, sizes)[0, 1]
    assert bias["ranking"] > 0.6 > 0.3 > bias["odin"]


def test_the_export_scores_alike_in_stock_libraries(trained):
    [episode] = planted.log(1, samples=1, steps=1)
    tokenizer = AutoTokenizer.from_pretrained(trained("prm", "corrected").out / "reward")
    prompt = tokenizer.apply_chat_template(episode.messages, add_generation_prompt=True)
    context, action = prompt["input_ids"], tokenizer.encode(episode.steps[0].text)

    folder = trained("prm", "corrected").out / "reward"
    stock, head = (
        AutoPeftModelForCausalLM.from_pretrained(folder),
        load_file(folder / "head.safetensors"),
    )
    hidden = stock(torch.tensor([context + action]), output_hidden_states=True).hidden_states[-1]
    mean, square = head["moments"][1:] / head["moments"][0]
    z = (torch.layer_norm(hidden[0, -1], [32]) - mean) / (square - mean**2 + 1e-3).sqrt()
    chance = (head["weight"][0] + (head["weight"][1:] * z).mean()).sigmoid().item()
    assert scores([episode], model=str(folder)) == pytest.approx([2 * chance - 1], abs=1e-4)

    for rank in (16, 0):
        folder = trained("implicit-prm", "outcomes", lora_rank=rank, updates=2).out / "reward"
        stock = (AutoPeftModelForCausalLM if rank else AutoModelForCausalLM).from_pretrained(folder)
        new, old = (tiny.stock_logprobs(m, context, action).sum() for m in (stock, tiny.model()))
        expected = pytest.approx([0.05 * (new - old).item()], abs=1e-5)
        assert scores([episode], model=str(folder.parent)) == expected != [0]


def test_only_a_privileged_model_reads_the_reference(trained):
    told, other = planted.log(1), [e.model_copy(update={"reference": "up"}) for e in planted.log(1)]
    for method, differs in (("sweet-critic", True), ("implicit-prm", False)):
        model = str(trained(method, "outcomes").out)
        assert (scores(told, model=model) != scores(other, model=model)).any() == differs


def test_a_step_scores_the_same_in_an_unfinished_episode_and_not_at_all_if_too_long(trained):
    model, [whole] = str(trained("prm", "corrected").out), planted.log(1, samples=1)
    steps = [whole.steps[0], perstep.Step(action=whole.steps[1].action)]
    begun = perstep.Episode(messages=whole.messages, steps=steps, status="open")
    assert scores([begun], model=model) == pytest.approx(scores([whole], model=model)[:2], abs=1e-5)
    begun.steps[1].action = "#" * 3000
    assert np.isnan(scores([begun], model=model)).tolist() == [False, True]
    judged = perstep.judge([begun], "reward_model", model=model)
    judged[0].outcome = 0  # `missing` fills in for silence, and never for a score that was lost
    assert advantages(judged, "istar", signal="reward_model", missing=0) == [[None, None]]


def test_an_episodes_score_aggregates_its_steps(trained):
    given = {"model": str(trained("prm", "corrected").out)}
    for how, expected in ((None, min), ("product", np.prod), ("last", lambda p: p[-1])):
        episode = judge(planted.log(1), ["reward_model"], given | {"aggregate": how}).episodes[1]
        chances = [step.feedback[-1].meta["probability"] for step in episode.steps]
        assert signal(episode, "reward_model") == pytest.approx(2 * expected(chances) - 1)


@pytest.mark.parametrize(
    ("method", "log", "changes"),
    [
        ("odin", "wordy", {}),
        ("generative-prm", "short", {"reward.reasoning_tokens": 2, "tasks": 1, "eval_episodes": 4}),
        ("prime", None, {"eval_episodes": 2, "tasks": 2}),
        ("spa", None, {"eval_episodes": 2, "tasks": 2, "reward.lora_rank": 0}),
    ],
)
def test_it_resumes_exactly(trained, tmp_path, method, log, changes):
    whole, begun = (trained(method, log, updates=n, **changes).out for n in (3, 2))
    perstep.train(out=shutil.copytree(begun, tmp_path / "run"), resume=True, updates=3)
    made = [*whole.glob("[ar]*/*.safetensors"), RunFolder(whole).episodes(3)]
    assert len(made) > 2
    for path in made:
        assert (tmp_path / "run" / path.relative_to(whole)).read_bytes() == path.read_bytes()
    assert all(row["reward_grad_norm"] > 0 for row in RunFolder(whole).rows()[1:])


def test_a_run_from_before_its_method_had_a_reward_model_resumes(trained, tmp_path, caplog):
    begun = trained("prime", None, updates=2, eval_episodes=2, tasks=2)
    folder = RunFolder(shutil.copytree(begun.out, tmp_path / "run"))
    with safe_open(folder.checkpoint, "pt") as file:
        metadata = {key: value for key, value in file.metadata().items() if ":" not in key}
    tensors = {k: v.clone() for k, v in load_file(folder.checkpoint).items() if ":" not in k}
    save_file(tensors, folder.checkpoint, metadata)
    assert perstep.train(out=folder.path, resume=True, updates=3).updates == 3
    assert "no reward model, so that starts untrained" in caplog.text


@pytest.mark.parametrize(("method", "log"), [("prm", "corrected"), ("implicit-prm", "outcomes")])
def test_training_goes_on_from_an_earlier_reward_model(trained, method, log):
    first = trained(method, log)
    assert trained(method, log, model=first.out, updates=0).before == first.after


def test_a_reward_model_learns_in_an_environment_with_the_policy_frozen(trained):
    summary = trained(
        "progress-model", None, updates=6, samples=4, eval_episodes=32, **{"env.pay": 0}
    )
    assert summary.after.loss < summary.before.loss
    assert not (summary.out / "adapter").exists()


def test_dpo_trains_a_policy_too(trained, tmp_path):
    (recipe := tmp_path / "a.toml").write_text('stages = [{learn = "policy", objectives.dpo = 1}]')
    env = f"{ROOT}/tests/planted.py:FirstWord"
    summary = trained(str(recipe), None, env=env, updates=8, eval_episodes=40)
    assert summary.after.success > summary.before.interval[1]


def test_a_policy_is_paid_the_weighted_scores_of_several_reward_models(trained):
    models = trained("prm", "corrected").out, trained("progress-model", "outcomes").out / "reward"
    few = {"updates": 1, "eval_episodes": 1, "reward_model": models, "segment_weight": (2, 0.5)}
    played = perstep.read(trained("fine-grained-rlhf", None, **few, gamma=0).out)
    first, second = (scores(played, model=str(model)) for model in models)
    own = [s.reward + e.outcome * (s is e.steps[-1]) for e in played for s in e.steps]
    given = [step.tokens.advantages[-1] for episode in played for step in episode.steps]
    paid = own + 2 * np.sign(first) + 0.5 * second
    assert given == pytest.approx(paid, abs=1e-3)  # values start at 0


def test_the_commands_from_a_log_to_blame(cli, logs, model_folder, tmp_path, picture):
    sets = "--updates 20 --set tasks=4 --set reward.learning_rate=0.005 --set checkpoint_every=20"
    status, out, _ = cli(f"train --data {logs['corrected']} --model {model_folder} {sets}")
    assert (status, "step AUC" in out) == (0, True)
    run = RunFolder(tmp_path / "runs" / "prm-1")
    after = json.loads(run.summary.read_text())["after"]
    assert after == run.rows()[-1]["held_out"]
    assert after["interval"] == after["figures"]["step_auc"]["interval"]
    held_out = {episode.task for episode in perstep.read(run.held_out(0))}
    assert len(held_out) == 8
    assert held_out.isdisjoint(episode.task for episode in perstep.read(run.path))
    assert run.curve.exists()
    shown = [point[1] for point in runs.curves(run)["held_out"]["step_auc"]]
    assert shown == [0.5, after["figures"]["step_auc"]["value"]]
    perstep.write(new := planted.log(10, first=1000, labelled=False), "new.jsonl")
    status, out, _ = cli(f"blame new.jsonl --judge reward_model --model {run.path} --json")
    assert status == 0
    wrong = [n for e in new for n, step in enumerate(e.steps) if "hole" in step.text]
    blamed = [failure["step"] for failure in json.loads(out)["failures"]]
    assert np.mean(np.array(blamed) == wrong) > 0.7


def test_bad_input_is_refused_before_any_model_loads(logs, tmp_path):
    perstep.write(planted.log(1), one := tmp_path / "one.jsonl")
    refused = [
        ({"data": logs["outcomes"]}, "prm needs good and bad labels"),
        ({"data": logs["short"], "method": "grpo"}, "learns from what the policy plays"),
        ({"data": logs["short"], "eval_data": one}, "in data too"),
        ({"data": one}, "two different tasks"),
        ({"data": one, "reward.lora": 1}, "Did you mean 'reward.lora_rank'"),
        ({"data": one, "reward": {"lora_rank": -1}}, "setting reward.lora_rank"),
        ({"data": one, "format": "csvv"}, "unknown format"),
        ({"data": one, "merge": True}, "merge is for a policy"),
    ]
    for given, message in refused:
        with pytest.raises(perstep.InputError, match=message):
            perstep.train(model="./none", out=tmp_path / "run", **given)


def test_a_changed_log_and_a_model_that_is_no_reward_model_are_refused(small, tmp_path):
    perstep.write(planted.log(5), log := tmp_path / "log.jsonl")
    perstep.train(**small | {"updates": 0}, data=log, out=tmp_path / "run")
    perstep.write(planted.corrected(5), log)
    with pytest.raises(perstep.InputError, match="has changed"):
        perstep.train(out=tmp_path / "run", resume=True, updates=1)
    with pytest.raises(perstep.InputError, match="holds no reward model"):
        scores(planted.log(1), model=small["model"])
    (tmp_path / "run" / "reward" / "head.safetensors").write_text("no")
    with pytest.raises(perstep.InputError, match="damaged"):
        scores(planted.log(1), model=str(tmp_path / "run"))
