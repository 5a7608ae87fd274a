"""What a newcomer is likely to type either works or is explained."""

import numpy as np
import pytest
import storing

import perstep
from perstep.rollout.environment import Info

from games import Coins
from helpers import episode

TRAIN = "train --env frozen-lake --method a.toml"
PARTS = """
def f(given): ...
def g(batch): return batch.rewards
def h(tokens): ...
class Trls:
    def reset(self): ...
"""


@pytest.mark.parametrize(
    ("line", "toml", "cause"),
    [
        (TRAIN, 'stages = [{learn = "policy"}, {credit = "grpo"}]', "before a learn stage"),
        (TRAIN, 'stage = [{credit = "grpo"}]', "a.toml: unknown key 'stage'. Did you mean"),
        (TRAIN, 'stages = [{credit = "gigpo", gama = 0.5}]', "Did you mean 'gamma'"),
        (TRAIN, 'stages = [{credit = "gigpoo"}]', "Did you mean 'gigpo'"),
        (TRAIN, 'stages = [{learn = "policy", objectives = {"a.py:f" = 1}}]', "perstep.token_loss"),
        ("train a.toml", '[env]\nname = "frozen-lake"\nupdates = 2', "goes above [env]"),
        ("credit log.jsonl --method a.py:f", "", "returned nothing"),
        ("credit log.jsonl --method a.py:g", "", "a.py:g raised AttributeError"),
        ("train --env frozen-lake --method a.py:h", "", "put @perstep.token_loss above it"),
        ("credit log.jsonl --method a.py:h", "", "a.py:h is a loss"),
        ("train --env a.py:Trls", "", "goes in env.environment_factory"),
        ("train --data tasks.jsonl", "", "--env prompts --set env.data=FILE"),
        ("judge log.jsonl --judge a.py", "", "as a.py:NAME"),
        ("judge log.jsonl --judge runs/prn", "", "no such folder"),
        ("blame log.jsonl --judge runs/prn", "", "no such folder"),
        ("judge log.jsonl --set device=cpu", "", "a setting of --model"),
        ("train --data rated.jsonl --set labels=lable", "", "its sources are label."),
    ],
)
def test_it_is_refused_with_its_cause(cli, tmp_path, line, toml, cause):
    (tmp_path / "a.toml").write_text(toml)
    (tmp_path / "a.py").write_text(PARTS)
    (tmp_path / "tasks.jsonl").write_text('{"prompt": [{"role": "user", "content": "Hi"}]}')
    perstep.write(storing.labelled(), "rated.jsonl")
    status, _, errors = cli(line)
    assert status == 2
    assert cause in errors


def test_a_name_that_is_nearly_ours_is_pointed_out(tmp_path, caplog):
    assert Info(choice=["a"], score=1).choices is None
    (tmp_path / "a.toml").write_text('settings = {gama = 0.5}\nstages = [{credit = "gigpo"}]')
    perstep.assign_credit([episode(1, "sa"), episode(0, "sb")], f"{tmp_path}/a.toml")
    meant = [text.rpartition(" ")[2] for text in caplog.messages if "Did you mean" in text]
    assert meant == ["'choices'?", "'gamma'?"]


def test_a_function_serves_in_place_of_its_name(model_folder, tmp_path):
    def fine(episodes):
        for step in episodes[0].steps:
            yield step, np.bool_(step.text != "left")

    def count(batch, *, by: float = 1):
        return by * batch.turn

    [judged] = perstep.judge(storing.labelled()[:1], fine)
    assert [(s.feedback[-1].source, s.feedback[-1].score) for s in judged.steps] == [
        ("fine", -1),
        ("fine", 1),
    ]
    [credited] = perstep.assign_credit([{"steps": [{}, {}], "outcome": 1}], count, by=2)
    assert [step.advantage for step in credited.steps] == [0, 2]
    small = {"updates": 1, "tasks": 1, "eval_episodes": 1, "out": tmp_path / "run"}
    perstep.train(env=Coins, model=model_folder, method=count, judge=fine, **small)
    played = perstep.read(tmp_path / "run")[0]
    assert [(s.advantage, s.feedback[-1].source) for s in played.steps][2] == (2, "fine")
    with pytest.raises(perstep.InputError, match="define it with `def`"):
        perstep.judge([], lambda _: [])


def test_a_reward_model_judges_by_its_folder_and_is_no_player(cli, tmp_path, caplog):
    storing.copy_of(storing.STORED / "format-1", tmp_path)
    assert "prm_model" in cli("judge labelled.jsonl --judge prm")[1]
    assert "by label" in cli("blame labelled.jsonl")[1]
    perstep.run(env=Coins, model="prm", tasks=1)
    assert "is a reward model" in caplog.text


def test_step_labels_do_not_cost_a_chat_log_its_outcomes(tmp_path):
    messages = '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]'
    (log := tmp_path / "a.jsonl").write_text(
        f'{{"messages": {messages}, "outcome": 1, "step_labels": [1]}}'
    )
    assert perstep.read(log)[0].outcome == 1
