"""An SFT example stays with its episode through later stages, and data reaches the right model."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

import perstep
from perstep import Data, Episode, Step
from perstep.core.data import PreferencePair, SFTExample
from perstep.formats.training_data import from_log, to_log
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import Recipe
from perstep.pipeline.stages import data_for
from perstep.trainer.context import Context, run_stages
from perstep.transforms import filter_by, make_pairs, make_sft


def staged(episodes, *stages):
    pipeline = Pipeline(Recipe(name="mine", stages=stages), learns=False)
    return run_stages(pipeline.stages(pipeline.choose({}), Context()), Data(episodes), Context())


def training(**is_reward_model):
    engines = {name: SimpleNamespace(readout=reads) for name, reads in is_reward_model.items()}
    return Context(learners={name: SimpleNamespace(engine=e) for name, e in engines.items()})


@pytest.mark.parametrize("names", [("a", "b"), (None, None)])
def test_an_example_follows_its_episode_through_a_judge_and_a_mask(names):
    log = [
        Episode(id=name, task="t", status=status, steps=[Step(action="x", meta={"imitate": 1})])
        for name, status in zip(names, ("done", "truncated"), strict=True)
    ]
    later = [{"judge": "errors"}, {"transform": "mask_truncated"}]
    data = staged(log, {"transform": "make_sft"}, *later)
    examples = data_for("policy", data, training(policy=False)).examples
    assert [example.step_weights for example in examples] == [[1], [0]]
    assert not data.has_new_text


@pytest.mark.parametrize(
    ("agent", "owners"),
    [
        (None, ["policy", "reward"]),
        ("policy", ["policy", "reward"]),
        ("reward", ["policy", "reward"]),
        ("critic", ["critic"]),
    ],
)
def test_only_another_language_model_claims_the_episodes_of_its_name(agent, owners):
    context = training(policy=False, reward=True, critic=False)
    data = Data([Episode(steps=[Step(action="x", agent=agent)])])
    assert [name for name in context.learners if data_for(name, data, context)] == owners


@pytest.mark.parametrize(
    ("transform", "key"), [(filter_by, "where"), (make_pairs, "score"), (make_sft, "select")]
)
def test_a_signal_that_no_episode_has_is_named(transform, key, caplog):
    log = [Episode(task="t", outcome=1, steps=[Step(action="x")], meta={"grade": 1})]
    transform(log, **{key: "grade"})
    assert not caplog.text
    transform(log, **{key: "grde"})
    assert "No episode of a batch has the signal 'grde'" in caplog.text


def test_an_open_episode_that_is_no_example_stays_an_episode():
    line = Episode(status="open", steps=[Step(action="x")], meta={"lesson": "algebra"})
    assert from_log([line]) == Data([line])


def test_a_runs_examples_and_pairs_export_as_what_they_are(cli):
    def reply(text):
        return Episode(
            task="t", messages=[{"role": "user", "content": "Hi"}], steps=[Step(action=text)]
        )

    def exported(kind, key):
        assert cli(f"export made.jsonl --as {kind} --out {kind}.jsonl")[0] == 0
        rows = map(json.loads, Path(f"{kind}.jsonl").read_text().splitlines())
        return sorted(row[key][0]["content"] for row in rows)

    pair = PreferencePair(reply("better"), reply("worse"))
    perstep.write(to_log(Data([], [SFTExample(reply("unweighted"), 0)], [pair])), "made.jsonl")
    assert (exported("sft", "completion"), exported("dpo", "rejected")) == (["better"], ["worse"])


@pytest.mark.parametrize(("objective", "warns"), [("policy_gradient", True), ("likelihood", False)])
def test_examples_that_no_objective_reads_are_warned_of(objective, warns, caplog):
    stages = [{"transform": "make_sft"}, {"learn": "policy", "objectives": {objective: 1}}]
    pipeline = Pipeline(Recipe(name="mine", stages=stages), learns=True)
    context = training(policy=False)
    context.learners["policy"].learn = lambda *_: {}
    data = Data([Episode(steps=[Step(action="x")])])
    run_stages(pipeline.stages(pipeline.choose({}), context), data, context)
    assert ("No objective learns from the SFT examples" in caplog.text) == warns
