"""Denoising as steps, against stock `diffusers` and the authors' numbers."""

import json
import math
from functools import cache, partial

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, FlowMatchEulerDiscreteScheduler, UNet2DModel
from peft import PeftModel

import perstep
from perstep.api.rollouts import policy_of
from perstep.core import media
from perstep.core.settings import RunSettings
from perstep.engine.core import Engine
from perstep.engine.diffusion.latents import Latent
from perstep.engine.diffusion.schedules import Ddim, Flow
from perstep.envs.visual.diffusion import Diffusion, redness
from perstep.evaluate.success import results
from perstep.formats.training_data import from_log
from perstep.trainer.objectives.loss_mask import request
from perstep.trainer.objectives.preference_formulas import clipped, pair_loss
from perstep.trainer.run_folder import RunFolder
from perstep.transforms.pairs import siblings

from helpers import advantages, near, play, vectors
from scripted_judge import Scripted
from seeing import pipeline


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(kind="ddpm"):
        folder = tmp_path_factory.mktemp(kind)
        return str(folder), pipeline(kind, folder)

    return make


@pytest.fixture
def small(made, tmp_path):
    given = {"env": "diffusion", "env.steps": 3, "model": made()[0], "dtype": "float32"}
    return given | {"out": tmp_path / "run", "updates": 2, "eval_episodes": 2, "samples": 4}


def final(episode):
    return media.opened(next(media.images_in(episode.steps[-1].action)))


@pytest.mark.parametrize("predicts", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("noise", [0.0, 0.4, 1.0])
def test_a_ddim_step_is_the_stock_schedulers(predicts, noise):
    stock = DDIMScheduler(prediction_type=predicts, timestep_spacing="trailing")
    stock.set_timesteps(5)
    x, output, z = torch.randn(3, 1, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    for level, time in enumerate(stock.timesteps[:-1]):
        wanted = stock.step(output, time, x, noise, True, variance_noise=z)
        law = Ddim(stock, 5).step(x, output, level, level + 1, noise)
        torch.testing.assert_close(
            law.mean + law.deviation * z, wanted.prev_sample, atol=1e-4, rtol=0
        )
        if noise:
            normal = torch.distributions.Normal(law.mean, law.deviation)
            torch.testing.assert_close(law.log_density(x), normal.log_prob(x).mean())
            assert law.entropy == pytest.approx(normal.entropy().mean().item())


def test_a_noisy_flow_keeps_the_law_of_the_plain_one():
    """For data from N(0, 1/4), the velocity is known, and so is the variance at each level."""
    flow = Flow(FlowMatchEulerDiscreteScheduler(), 200)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(40_000, generator=generator)
    for level, time in enumerate(flow.times[:-1]):
        t = time / 1000
        velocity = (t - (1 - t) / 4) / (t**2 + (1 - t) ** 2 / 4) * x
        law = flow.step(x, velocity, level, level + 1, 1.0)
        x = law.mean + law.deviation * torch.randn(x.shape, generator=generator)
    assert x.std().item() == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize("kind", ["sd", "sd3"])
def test_without_noise_the_picture_is_the_stock_pipelines(made, kind, tmp_path):
    name, stock = made(kind)
    (tasks := tmp_path / "tasks.txt").write_text("a cat")
    env = {"name": "diffusion", "steps": 3, "guidance_scale": 4.0, "data": tasks}
    [episode] = perstep.run(env=env, model=name, temperature=0, samples=1, dtype="float32")
    start = Latent.read(episode.steps[0].tokens.media[0].url).x[None]
    [wanted] = stock("a cat", latents=start, num_inference_steps=4, guidance_scale=4.0).images
    assert np.abs(np.asarray(final(episode), int) - np.asarray(wanted)).max() <= 1
    assert np.asarray(wanted).std() > 5


def test_a_whole_preview_is_the_picture_that_no_more_noise_gives(made):
    env = {"name": "diffusion", "steps": 4, "preview_steps": 9}
    [episode] = perstep.run(env=env, model=made()[0], temperature=0, tasks=1, samples=1)
    previews = [media.opened(next(media.images_in(step.action))) for step in episode.steps]
    assert np.ptp(np.array(previews, int), axis=0).max() <= 1
    assert episode.outcome == redness(previews[-1])


@pytest.mark.parametrize("kind", ["ddpm", "sd", "sd3"])
def test_the_learner_scores_what_was_sampled_and_a_pass_is_made_once(made, kind):
    settings = RunSettings(model=made(kind)[0], temperature=0.7, dtype="float32", pack_tokens=24)
    engine = Engine.load(settings, 2)
    episodes = play(partial(Diffusion, steps=3), policy_of(settings, engine), tasks=2, samples=3)
    assert engine.computed == 2 * 2 * (1 + 3 * 3)
    tokens = [step.tokens for episode in episodes for step in episode.steps]
    scored = engine.scorer.logprobs(list(map(request, tokens)))
    assert scored.tolist() == pytest.approx([t.logprobs[0] for t in tokens], abs=1e-3)
    assert engine.computed == 2 * 2 * (1 + 3 * 3) + 2 * 2 * (1 + 3 * 2)
    assert len({episode.outcome for episode in episodes}) == 6


def test_the_gradient_is_that_of_the_stock_model_and_scheduler(made):
    name, stock = made()
    settings = RunSettings(model=name, dtype="float32")
    engine = Engine.load(settings, 0)
    [episode] = play(partial(Diffusion, steps=3), policy_of(settings, engine))
    tokens = episode.steps[1].tokens
    for scores in engine.scorer.packs([request(tokens)]):
        scores.logprobs.sum().backward()
    start, end = (Latent.read(medium.url).x[None] for medium in tokens.media)
    stock.scheduler.set_timesteps(4)
    time, later = stock.scheduler.timesteps[1:3]
    output = stock.unet(start, time).sample
    mean = stock.scheduler.step(output, time, start, 1.0, True, variance_noise=0 * end).prev_sample
    deviation = stock.scheduler._get_variance(time, later).sqrt()
    torch.distributions.Normal(mean, deviation).log_prob(end).mean().backward()
    for key, weight in engine.weights.items():
        torch.testing.assert_close(
            weight.grad, stock.unet.get_parameter(key).grad, atol=1e-6, rtol=1e-3
        )


def test_dense_credit_is_the_gain_of_each_step():
    def trial(*scores):
        steps = [{"feedback": [{"source": "env", "score": score}]} for score in scores]
        return perstep.Episode(steps=steps, outcome=scores[-1], group="g")

    log = [trial(0.5, 0.4), trial(0.1, 0.4)]
    assert advantages(log, "dense-grpo", use_std=False) == near([[0.2, -0.2], [-0.2, 0.2]])
    assert advantages(log, "flow-grpo") == [[0, 0], [0, 0]]


def test_spo_matches_its_authors():
    for case in vectors("learning/spo_step_preference"):
        given, wanted, params = case["inputs"], case["expected"], case["params"]
        if params["function"] == "loss":
            won, lost = (
                torch.tensor(given[f"{side}_logp"]) - torch.tensor(given[f"{side}_ref_logp"])
                for side in ("winner", "loser")
            )
            lead = clipped(won, params["eps"]) - clipped(lost, params["eps"])
            assert pair_loss(lead, params["beta"]).mean() == pytest.approx(wanted["loss"], abs=1e-5)
            continue
        log = [
            perstep.Episode(task=task, steps=[{"action": str(n), "q": score}])
            for n, row in enumerate(given["scores"])
            for task, score in enumerate(row)
        ]
        pairs = siblings(log, pair_margin=2 * math.atanh(params["threshold"])).pairs
        rows = zip(wanted["winner"], wanted["loser"], wanted["kept"], strict=True)
        assert [[int(side.steps[0].text) for side in (p.chosen, p.rejected)] for p in pairs] == [
            [winner, loser] for winner, loser, kept in rows if kept
        ]


@pytest.mark.parametrize(
    ("method", "changes", "metric"),
    [
        ("dense-grpo", {"kl": 0.1, "epochs": 2}, "least_noise"),
        ("flow-grpo", {"gradient_checkpointing": True}, "clip_fraction"),
        ("gae-turn", {}, "value_loss"),
        ("spo", {"samples": 1}, "siblings_pairs"),
        ("dpo", {}, "pair_accuracy"),
    ],
)
def test_credit_and_objectives_apply_unchanged(small, method, changes, metric):
    perstep.train(**small | changes, method=method)
    rows = RunFolder(small["out"]).rows()
    assert all(row["grad_norm"] > 0 and metric in row and not row["failed"] for row in rows)


def test_spo_pairs_draws_from_one_latent_and_goes_on_from_any(small):
    perstep.train(**small | {"updates": 1, "samples": 2}, method="spo")
    pairs = from_log(perstep.read(RunFolder(small["out"]).examples(1))).pairs
    assert len(pairs) == 2 * (1 + 2 * 2)  # a task's two searches start alike
    for better, worse in ((pair.chosen, pair.rejected) for pair in pairs):
        assert [s.action for s in better.steps[:-1]] == [s.action for s in worse.steps[:-1]]
        assert redness(final(better)) > redness(final(worse))


@pytest.mark.parametrize("kind", ["sd", "sd3"])
def test_a_prompted_model_trains_with_a_critic(small, made, kind, tmp_path):
    (tasks := tmp_path / "tasks.txt").write_text("a cat\na dog\na hen")
    perstep.train(**small | {"model": made(kind)[0], "env.data": tasks}, method="gae-turn")
    assert all(row["value_loss"] > 0 for row in RunFolder(small["out"]).rows())


def test_noise_falls_where_steps_mostly_lose(small):
    scores = iter(range(0, -1000, -1))
    falling = {"env": partial(Diffusion, lambda image: next(scores)), "noise_step": 0.25}
    del small["env.steps"]
    perstep.train(**small | falling)
    [episode, *_] = perstep.read(RunFolder(small["out"]).episodes(2))
    assert [step.tokens.temperature for step in episode.steps] == [1, 0.75, 0.75, 0.75, 0.75]


@pytest.mark.parametrize("rank", [0, 4])
def test_a_run_resumes_exactly_and_its_model_draws_the_same(small, tmp_path, rank):
    given = small | {"lora_rank": rank, "merge": True, "learning_rate": 0.01}
    whole = perstep.train(**given | {"out": tmp_path / "whole"})
    perstep.train(**given | {"updates": 1})
    assert perstep.train(out=small["out"], resume=True, updates=2).after == whole.after
    assert whole.after.score != whole.before.score
    played = {"env": "diffusion", "tasks": 2, "samples": 1, "dtype": "float32"}
    ours, merged = (perstep.run(**played, model=small["out"] / n) for n in ("", "model"))
    assert [e.outcome for e in ours] == pytest.approx([e.outcome for e in merged], abs=1e-3)
    if rank:
        unet = UNet2DModel.from_pretrained(small["model"], subfolder="unet")
        unet = PeftModel.from_pretrained(unet, small["out"] / "adapter").merge_and_unload()
        wanted = UNet2DModel.from_pretrained(small["out"] / "model", subfolder="unet")
        torch.testing.assert_close(unet.state_dict(), wanted.state_dict())


def test_a_search_over_previews_beats_plain_sampling(made):
    given = {"env": "diffusion", "model": made()[0], "tasks": 6, "samples": 1}
    log = perstep.run(**given, search="previews", width=1, branches=6)
    chosen = [episode.outcome for episode in log if episode.meta["search"]["chosen"]]
    plain = [episode.outcome for episode in perstep.run(**given)]
    assert all(ours > theirs for ours, theirs in zip(chosen, plain, strict=True))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"temperature": 1.5}, "noise, from 0 to 1"),
        ({"env": "frozen-lake", "env.steps": None}, "takes no prompt"),
        ({"env.reward": "rednes"}, "Did you mean 'redness'"),
        ({"method": "igpo"}, "reads or writes text"),
        ({"history": 0}, "history"),
    ],
)
def test_what_cannot_work_is_named(small, changes, cause):
    with pytest.raises(perstep.InputError, match=cause):
        perstep.train(**small | changes)


def test_other_models_are_refused(small, model_folder, tmp_path):
    with pytest.raises(perstep.InputError, match="needs a diffusers model"):
        perstep.run(env="diffusion", model=model_folder, tasks=1, samples=1, max_tokens=1)
    (other := tmp_path / "other").mkdir()
    (other / "model_index.json").write_text(json.dumps({"_class_name": "FluxPipeline"}))
    with pytest.raises(perstep.InputError, match="it is a FluxPipeline"):
        perstep.run(env="diffusion", model=other)


def test_pickled_weights_are_never_loaded(made, tmp_path):
    made()[1].save_pretrained(tmp_path, safe_serialization=False)
    with pytest.raises(perstep.InputError, match="cannot load the model"):
        perstep.run(env="diffusion", model=tmp_path)


def test_ac_flow_weighs_by_the_group_until_its_critic_has_warmed_up(small, tmp_path):
    def weights(name, **changes):
        perstep.train(**small | {"out": tmp_path / name, "updates": 1} | changes, method="ac-flow")
        return (tmp_path / name / "adapter" / "adapter_model.safetensors").read_bytes()

    assert weights("early") != weights("late", critic_warm_up=0)
    steps = [step for episode in perstep.read(tmp_path / "early") for step in episode.steps]
    targets = [step.meta["value_target"] for step in steps]
    assert (min(targets), max(targets)) == (0, 1)
    assert RunFolder(tmp_path / "early").rows()[0].keys() >= {"value_loss", "kl"}


def test_ac_flow_clips_the_scaled_return_less_the_value():
    log = [{"task": "t", "outcome": x, "steps": [{"value": v}]} for x, v in [(10, 0.25), (30, -9)]]
    assert advantages(log, "ac-flow", advantage_clip=2) == near([[-0.25], [2]])


@pytest.mark.parametrize("search", ["ppad", "previewdiff"])
def test_a_judges_words_on_a_preview_join_the_prompt(made, tmp_path, monkeypatch, search):
    def judge(prompt, _):
        return "a red cat\nred" if "<review>" in prompt else "It lacks red."

    def believe(prompt):
        return 0.1 if not (seen.append(prompt) or len(seen) > 2) else 0.5 + len(seen) / 100

    seen, chat = [], Scripted(judge, believe)
    monkeypatch.setattr("perstep.models.loading._open_local", lambda *_: chat)
    (tasks := tmp_path / "tasks.jsonl").write_text('{"prompt": "a cat"}')
    env = {"name": "diffusion", "steps": 3, "data": tasks}
    given = {"search": search, "judge_model": "m", "checkpoints": 2}
    given |= {"width": 1} if search != "ppad" else {}
    log = perstep.run(env=env, model=made("sd")[0], tasks=1, samples=1, dtype="float32", **given)
    [chosen] = results(log)
    prompts = [Latent.read(step.action["latent"]).stage.prompt for step in chosen.steps]
    assert prompts[0] == "a cat"
    assert prompts[1] in ("a cat\n\na red cat", "a cat\n\nred", "a cat, a red cat", "a cat, red")
    assert prompts[2] == ("a cat" if search == "ppad" else prompts[1])
    assert sum(len(episode.steps) == 2 for episode in log) == (2 if search == "ppad" else 4)
    assert "It lacks red." in next(prompt for prompt in chat.prompts if "<review>" in prompt)
