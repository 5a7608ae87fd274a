"""Default settings do no harm, and the optimiser's settings do what AdamW's do."""

import pytest
import torch
from safetensors.torch import load_file

import perstep
from perstep.core.settings import TrainSettings
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe_files import builtin
from perstep.trainer.learner import Learner, scheduled
from perstep.trainer.run_folder import RunFolder

import families


class Words:
    """Two turns. The return is the same for all, or else depends on what was written."""

    def __init__(self, flat: bool = False, choices: bool = False):
        self.flat, self.choices = flat, ["left", "right"] if choices else None

    def reset(self, *, seed, options):
        self.said = []
        return f"Task {seed}.", {"choices": self.choices}

    def step(self, action):
        self.said.append(action)
        is_over, score = len(self.said) == 2, 1 if self.flat else len("".join(self.said)) / 20
        return "Go on.", score * is_over, is_over, False, {}


@pytest.fixture
def train(model_folder, tmp_path):

    def trained(name="run", env=Words, **changes):
        small = {"updates": 1, "tasks": 2, "eval_episodes": 2, "max_tokens": 3, "dtype": "float32"}
        perstep.train(**{"model": model_folder} | small | changes, env=env, out=tmp_path / name)
        return RunFolder(tmp_path / name)

    return trained


def adapter(folder):
    return load_file(folder / "adapter_model.safetensors")


def same(first, second):
    return all(torch.equal(tensor, second[name]) for name, tensor in first.items())


@pytest.mark.parametrize("choices", [False, True])
@pytest.mark.parametrize("asked", [{}, {"entropy": 0.1, "kl": 0.1, "weight_decay": 0.1}])
def test_a_batch_with_no_signal_leaves_the_weights_and_the_optimiser_alone(train, choices, asked):
    env = {"name": Words, "flat": True, "choices": choices}
    run = train(env=env, updates=2, keep_checkpoints=3, **asked)
    start, end = load_file(run.checkpoint.with_stem("000000")), load_file(run.checkpoint)
    assert start.keys() == end.keys()
    assert same(start, end)
    assert [row["flat_groups"] for row in run.rows()] == [2, 2]


@pytest.mark.parametrize(
    ("choices", "asked", "explores"),
    [(False, {}, False), (False, {"entropy": 0.05}, True), (True, {}, True)],
)
def test_exploration_is_for_choices_unless_it_is_asked_for(train, choices, asked, explores):
    env = {"name": Words, "choices": choices}
    plain, given = train("plain", env, entropy=0, barrier=0), train("given", env, **asked)
    assert same(adapter(plain.adapter), adapter(given.adapter)) != explores


@pytest.mark.parametrize(("choices", "rate"), [(True, 1.2e-4), (False, 4e-5)])
def test_free_text_is_learned_at_a_lower_rate(train, choices, rate):
    run = train(env={"name": Words, "choices": choices})
    largest = max(t.abs().max() for name, t in adapter(run.adapter).items() if "lora_B" in name)
    assert (run.rows()[0]["learning_rate"], largest) == pytest.approx((rate, rate), rel=1e-3)


def test_no_recipe_of_a_paper_has_our_additions_to_the_loss():
    papers = [recipe for recipe in builtin() if recipe.source != "perstep"]
    for recipe in papers:
        offered = Pipeline(recipe, learns=True).offered
        if offered.keys() & {"policy_gradient", "cispo"}:
            ours = ("entropy", "barrier", "normalize_advantages")
            assert not any(offered[name].default for name in ours if name in offered), recipe.name
    assert len(papers) > 150


def test_mostly_flat_failures_are_reported(train, caplog, capsys):
    class Hard:
        def reset(self, *, seed, options):
            self.wins = seed % 4 == 0 and options["sample"] == 0
            return "Try.", {}

        def step(self, action):
            return None, float(self.wins), True, False, {}

    train(env=Hard, tasks=4)
    assert "In 3 of 4 groups every episode failed" in caplog.text
    assert "flat groups 3/4" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("name", ["linear", "cosine", "constant"])
def test_the_schedule_is_that_of_transformers(name):
    from transformers import get_scheduler

    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    theirs = get_scheduler(name.replace("constant", "constant_with_warmup"), optimiser, 3, 11)
    settings = TrainSettings(lr_scheduler=name, warmup_updates=2, updates=10)
    for update in range(1, 11):  # theirs begins with a step at the rate 0
        optimiser.step()
        theirs.step()
        assert scheduled(settings, update) == pytest.approx(theirs.get_last_lr()[0])


def test_warm_up_and_adamws_settings_reach_the_step(train):
    """The first step of Adam moves a weight by the rate. B starts at 0, and A has no gradient."""
    given = {"learning_rate": 0.01, "warmup_updates": 3, "weight_decay": 2.0, "keep_checkpoints": 2}
    run = train(adam_beta1=0.5, adam_beta2=0.75, adam_epsilon=1e-12, **given)
    start, end = load_file(run.checkpoint.with_stem("000000")), load_file(run.checkpoint)
    a, b = (next(k for k in start if k.startswith("weight/") and f"lora_{m}" in k) for m in "AB")
    assert end[b].abs().max() == pytest.approx(0.0025, rel=1e-4)
    assert torch.allclose(end[a], start[a] * (1 - 0.0025 * 2))
    first, second = (end[b.replace("weight/", kind)] for kind in ("exp_avg/", "exp_avg_sq/"))
    assert torch.allclose(first / 0.5, (second / 0.25).sqrt() * first.sign())


def test_held_out_episodes_have_their_own_temperature(train):
    run = train(temperature=0.8, eval_temperature=0)
    logs = map(perstep.read, (run.episodes(1), run.held_out(1)))
    assert [log[0].steps[0].tokens.temperature for log in logs] == [0.8, 0]


@pytest.mark.parametrize("collapses", [False, True])
def test_a_run_that_collapses_says_so_and_hands_over_its_best_model(
    train, collapses, monkeypatch, capsys
):
    updates, schedule = [], Learner.schedule
    monkeypatch.setattr(Learner, "schedule", lambda *a: (updates.append(a[1]), schedule(*a)))

    class Fading(Words):
        def step(self, action):
            *result, info = super().step(action)
            return *result, info | {"success": not (collapses and updates)}

    run = train(env=Fading, eval_episodes=12, updates=2, merge=True)
    told = " ".join(capsys.readouterr().err.split())
    assert ("have collapsed" in told) == collapses
    assert ('"collapsed": true' in run.summary.read_text()) == collapses
    moved = [tensor.any() for name, tensor in adapter(run.adapter).items() if "lora_B" in name]
    assert any(moved) != collapses
    assert any(t.any() for name, t in load_file(run.checkpoint).items() if "lora_B" in name)


def test_a_run_folder_plays_as_it_was_trained(train, tmp_path):
    model = families.save(tmp_path / "qwen", "qwen3")
    run = train(model=model, history=0, thinking=False, temperature=0.5, max_tokens=2)

    def played(**changes):
        return perstep.run(env=Words, model=run.path, tasks=1, **changes)[0].steps[1].tokens

    tokens = played()
    context = families.tokenizer("qwen3").decode(tokens.context)
    assert context == "<|im_start|>user\nGo on.<|im_end|>\n<|im_start|>assistant\n" + (
        "<think>\n\n</think>\n\n"
    )
    assert (len(tokens.action), tokens.temperature) == (2, 0.5)
    assert len(played(max_tokens=5).action) == 5
