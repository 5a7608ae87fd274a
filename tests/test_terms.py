"""TRL's and verl's names for settings are refused with ours."""

import dataclasses
import inspect

import pytest
import yaml

import perstep
from perstep.config.environment import TASK_SETTINGS
from perstep.config.terms import terms
from perstep.core.arguments import settings_of
from perstep.core.errors import InputError
from perstep.core.loading import load
from perstep.core.registry import ENVIRONMENTS
from perstep.core.settings import Compute, TrainSettings
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe_files import find

from helpers import ROOT

ALL = [term for table in terms().values() for term in table]
VERL = ROOT / ".venv/verl/verl/trainer/config/_generated_ppo_trainer.yaml"


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("--set num_generations=8", "num_generations is TRL's. Ours is `samples`."),
        ("--num_generations 8", "Ours is `samples`."),
        ("--output-dir=here", "Ours is `--out`."),
        ("actor_rollout_ref.rollout.n=8", "rollout.n is verl's. Ours is `samples`."),
        ("--set kl_loss_coef=0.1", "Ours is `kl`."),
        ("--set beta=0.1", "Ours is `kl`."),
        ("--set logging_steps=1", "metrics and episodes are kept"),
        ("--config grpo.toml", "Name the file with no flag"),
        ("--learning-rate 1e-5 --lora_alpha 8", "--set learning_rate=VALUE --set lora_alpha=VALUE"),
        ("updates=3 samples=2", "write --set samples=VALUE"),
        ("grpo.py", "--set env.data=grpo.py:DATASET"),
        ("--set smaples=4", "Did you mean 'samples'?"),
    ],
)
def test_a_refusal_gives_our_name(cli, given, said):
    status, _, errors = cli(f"train --env frozen-lake {given}")

    assert status == 2
    assert said in " ".join(errors.split())


def test_all_are_named_at_once_with_the_one_name_that_means_something_else_here():
    with pytest.raises(InputError) as refusal:
        perstep.train(env="frozen-lake", num_generations=8, max_steps=250, save_steps=10)

    lines = str(refusal.value).splitlines()[1:]
    assert [line.split("`")[1] for line in lines] == ["samples", "checkpoint_every", "updates"]


def test_their_names_are_given_before_an_environment_is_asked_for():
    with pytest.raises(InputError, match=r"Ours is `env\.rewards`"):
        perstep.train(reward_funcs=[len], learning_rate=1e-5)


def test_every_key_of_a_yaml_config_is_accounted_for(tmp_path):
    (config := tmp_path / "theirs.yaml").write_text(
        "max_steps: 500\nlora_alpha: 8\nchat_template_kwargs: {a: 1}\n"
        "actor_rollout_ref: {rollout: {n: 4}}\ntrainer: {project_name: mine}\n"
    )
    with pytest.raises(InputError) as refusal:
        perstep.train(config)

    _, steps, samples, shared, others = str(refusal.value).splitlines()
    assert "Ours is `updates`" in steps
    assert "Ours is `samples`" in samples
    assert shared.endswith("ours too: lora_alpha, chat_template_kwargs.")
    assert others.endswith(": trainer.project_name.")


@pytest.mark.parametrize(("more", "is_warned"), [("", True), ("--updates 2", False)])
def test_max_steps_in_place_of_updates_is_pointed_out(cli, more, is_warned):
    _, _, errors = cli(f"train --env prompts --set env.data=absent.jsonl --set max_steps=99 {more}")

    assert ("TRL's max_steps" in " ".join(errors.split())) == is_warned


def test_on_a_log_a_name_is_read_as_dpos():
    with pytest.raises(InputError, match="dpo_variant"):
        perstep.train(data=ROOT / "examples/lake.jsonl", method="dpo", loss_type="ipo")


def test_each_name_of_ours_is_a_setting():
    of_prompts = settings_of(load("prompts", "environment", ENVIRONMENTS))
    known = {
        *TrainSettings.model_fields,
        *(f"compute.{name}" for name in Compute.model_fields),
        *(f"env.{name}" for name in TASK_SETTINGS | of_prompts),
        *(
            key
            for name in ("auto", "grpo", "dpo")
            for key in Pipeline(find(name), learns=True).offered
        ),
    }
    ours = {
        term.ours.partition("=")[0] for term in ALL if not term.ours.startswith(("-", "perstep"))
    }

    assert ours - known == {""}


@pytest.mark.slow
def test_each_name_of_trls_is_in_trl():
    import trl

    configs = (trl.GRPOConfig, trl.DPOConfig, trl.SFTConfig, trl.ModelConfig, trl.ScriptArguments)
    known = {field.name for config in configs for field in dataclasses.fields(config)}
    known |= inspect.signature(trl.GRPOTrainer).parameters.keys()
    known |= {"config"}  # a flag of its parser
    of_older_scripts = {"max_prompt_length", "warmup_ratio"}

    assert {name for term in ALL for name in term.trl} - known <= of_older_scripts


@pytest.mark.slow
@pytest.mark.skipif(not VERL.exists(), reason="verl is installed by `make test-slow`")
def test_each_name_of_verls_is_in_verl():
    def keys(table, prefix=""):
        for key, value in table.items():
            yield from keys(value, f"{prefix}{key}.") if isinstance(value, dict) else [prefix + key]

    known = {
        key.removeprefix("actor_rollout_ref.") for key in keys(yaml.safe_load(VERL.read_text()))
    }

    assert {name for term in ALL for name in term.verl} - known == set()
