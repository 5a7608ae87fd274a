"""EDU-PRM's tree, and the labels that its leaves give."""

import json

import pytest

import perstep
from perstep.core.settings import ModelSettings
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.methods import edu_prm
from perstep.trainer.run_folder import RunFolder

ASKED = [{"role": "user", "content": "What is 3 + 4?"}]


def leaf(fragments, outcome):
    steps = [{"action": text} for text in fragments]
    return perstep.Episode(messages=ASKED, steps=steps, outcome=outcome)


@pytest.mark.parametrize(("labelling", "inner"), [("soft", [-0.5, 0]), ("hard", [1, 1])])
def test_each_fragment_is_labelled_once_by_the_leaves_below_it(labelling, inner):
    leaves = [leaf("abx", 1), leaf("aby", 0), leaf("acx", 0), leaf("acy", 0)]
    found = [(s.text, said.score) for s, said in edu_prm.completions(leaves, labelling=labelling)]
    assert found[:2] == list(zip("ab", inner, strict=True))
    assert found[2:] == [("x", 1), ("y", -1), ("c", -1), ("x", -1), ("y", -1)]


def test_the_first_fork_takes_the_runner_up_where_entropy_is_highest(model_folder, monkeypatch):
    engine, trees = Engine.load(ModelSettings(model=model_folder, dtype="float32")), []
    monkeypatch.setattr(edu_prm, "_episodes", lambda _, tree: trees.append(tree) or [])
    task = perstep.Episode(messages=ASKED, steps=[], reference="7")
    edu_prm.entropy_tree([task, task], engine, value_rollouts=2, completion_tokens=8)
    [(greedy, other)] = (tree.leaves for tree in trees)
    request = ScoreRequest(greedy.context, greedy.ids)
    place = int(engine.scorer.entropies([request])[:-1].argmax())
    ranked = engine.scorer.likeliest([request], 2)
    assert greedy.ids == tuple(first for first, _ in ranked)
    assert other.ids[: place + 1] == (*greedy.ids[:place], ranked[place][1])
    assert greedy.forks == other.forks == [place]
    assert len(other.ids) <= 8


def test_the_recipe_learns_from_each_fragment_of_its_trees(model_folder, tmp_path):
    rows = [json.dumps({"prompt": f"Say {word}.", "answer": word}) for word in ("this", "that")]
    (data := tmp_path / "tasks.jsonl").write_text("\n".join(rows))
    env = {"name": "retry", "attempts": 1, "data": data}
    few = {"updates": 1, "tasks": 1, "samples": 2, "eval_episodes": 1, "max_tokens": 2}
    tree = {"split_share": 0.9, "value_rollouts": 4, "completion_tokens": 8}
    run = perstep.train(
        env=env, model=model_folder, method="edu-prm", out=tmp_path / "r", **few | tree
    )
    [row] = RunFolder(run.out).rows()
    assert row["entropy_tree_leaves"] == 4
    assert 4 < row["reward_examples"] == row["completions_verdicts"] <= 7
