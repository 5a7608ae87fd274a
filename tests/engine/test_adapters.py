"""LoRA and whole weights on wrapped models and on experts, against stock PEFT."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from perstep.core.errors import InputError
from perstep.core.settings import TrainSettings
from perstep.engine import loading, support, targets, upgrading, wrappers
from perstep.engine.cache import CPU_PAGE
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.engine.sampling import Sample

import tiny

ON_TREE = ["gemma3", "gemma4", "mistral3", "ministral3", "qwen3.5", "qwen3.5-moe"]
MIXTURES = {
    kind: (kind, tiny.TREE[kind])
    for kind in ("gpt_oss", "granitemoehybrid", "mixtral", "qwen3_moe")
}
# With this many linear layers, PEFT shortens their names to suffixes.
MIXTURES["half-dense"] = (
    "qwen3_moe",
    tiny.TREE["qwen3_moe"] | {"num_hidden_layers": 4, "mlp_only_layers": [0, 1]},
)
REQUESTS = [
    ScoreRequest((5, 6, 7), (8, 9)),
    ScoreRequest((5, 6, 7, 8, 9, 3, 4, 4, 6), (7, 8, 9)),
    ScoreRequest((5, 6, 7, 3, 3, 3, 4, 5, 6, 7, 8), (3, 9, 9, 4)),
]


def saved(case, folder):
    if case in tiny.WRAPPED:
        return tiny.save(folder, tiny.wrapped(case))
    kind, changes = MIXTURES[case]
    return tiny.save(folder, tiny.model(kind, **changes))


def stock_of(case, folder):
    auto = AutoModelForImageTextToText if case in tiny.WRAPPED else AutoModelForCausalLM
    model, found = auto.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not found["missing_keys"]
    return model


def load(folder, rank=None, checkpointing=False, **settings):
    settings = TrainSettings(model=str(folder), **{"dtype": "float32", "device": "cpu"} | settings)
    return Engine.load(settings, rank, gradient_checkpointing=checkpointing)


def moved(engine):
    generator = torch.Generator().manual_seed(0)
    weights = engine.weights.items()
    engine.take({n: w + 0.01 * torch.randn(w.shape, generator=generator) for n, w in weights}, 1)
    return engine


def logprobs(stock):
    return torch.cat([tiny.stock_logprobs(stock, *request[:2]) for request in REQUESTS])


def assert_scores(engine, wanted):
    torch.testing.assert_close(engine.scorer.logprobs(REQUESTS), wanted, atol=2e-5, rtol=0)


def assert_learns_and_samples_as(engine, stock):
    wanted = logprobs(stock)
    wanted.sum().backward()
    assert_scores(engine, wanted)
    for scores in engine.scorer.packs(REQUESTS):
        scores.logprobs.sum().backward()
    got = torch.cat([weight.grad.flatten() for weight in engine.weights.values()])
    want = torch.cat([stock.get_parameter(name).grad.flatten() for name in engine.weights])
    assert (got - want).norm() < 5e-5 * want.norm()  # Gemma 4 magnifies rounding

    samples = [Sample(request.context, (seed,), 3) for seed, request in enumerate(REQUESTS)]
    engine.sampler.step(samples)
    while len(engine.sampler):
        engine.sampler.step()
    for sample in samples:
        expected = tiny.stock_logprobs(stock, sample.context, sample.action).tolist()
        assert sample.logprobs == pytest.approx(expected, abs=2e-5)


def adapted_layers(engine):
    return {name.partition(".lora_")[0].split(".layers.")[1] for name in engine.weights}


def test_every_wrapper_on_the_tree_is_tested():
    assert {tiny.WRAPPED[case][0] for case in ON_TREE} == support.WRAPPERS


@pytest.mark.parametrize("case", [*tiny.WRAPPED, *MIXTURES])
def test_an_adapter_is_the_one_that_stock_peft_loads_on_the_checkpoints_class(case, tmp_path):
    base = saved(case, tmp_path / "base")
    engine = moved(load(base, 2, checkpointing=case in ("gemma4", "gpt_oss")))
    assert (engine.network.obstacle is None) == (case in ON_TREE or case in MIXTURES)
    engine.save(adapter := tmp_path / "adapter")
    names = list(load_file(adapter / "adapter_model.safetensors"))
    assert all(".language_model." in name for name in names) == (case in tiny.WRAPPED)
    assert not any(".router." in name or ".gate." in name for name in names)

    stock = stock_of(case, base)
    plain = logprobs(stock).detach()
    experts = [name for name, w in stock.named_parameters() if ".experts." in name and w.ndim == 3]
    assert sum(".experts." in name for name in names) == 2 * len(experts)
    stock = PeftModel.from_pretrained(
        stock, adapter, is_trainable=True, strict_adapter_check="error"
    )
    wanted = logprobs(stock.eval()).detach()
    assert (wanted - plain).abs().max() > 1e-3
    assert_learns_and_samples_as(engine, stock)
    for swap in (engine.without_adapter, engine.at_start):
        with swap():
            assert_scores(engine, plain)

    load(adapter, 2).save(again := tmp_path / "again")
    assert_scores(load(again), wanted)
    engine.merge(adapter, tmp_path / "merged")
    merged = logprobs(stock_of(case, tmp_path / "merged"))
    torch.testing.assert_close(merged, wanted, atol=2e-5, rtol=0)


@pytest.mark.parametrize("case", [*ON_TREE, "qwen3.5"])
def test_rank_0_frees_the_text_layers_and_saves_the_whole_wrapper(case, tmp_path):
    base = saved(case, tmp_path / "base")
    (tmp_path / "base/preprocessor_config.json").write_text("{}")
    engine = moved(load(base, 0))
    engine.save(whole := tmp_path / "whole")
    stock = stock_of(case, whole)
    text = {n for n, _ in stock.named_parameters() if "language_model" in n or "lm_head" in n}
    assert set(engine.weights) == text
    assert_learns_and_samples_as(engine, stock)
    assert (whole / "preprocessor_config.json").is_file()


def test_gemma_4_keeps_one_copy_of_shared_keys_and_the_budget_counts_each_layers_own_size():
    engine = tiny.engine(tiny.wrapped("gemma4"))
    engine.sampler.step([Sample((5,), (0,), 1)])
    each = sum(pool.nbytes for pool in engine.sampler.cache._pools.tensors.values())
    assert engine.network.sizes.token == 4 * (32 + 2 * 2 * 8 + 2 * 1 * 16)
    assert each == engine.network.sizes.token * engine.sampler.cache._pools.pages * CPU_PAGE


@pytest.mark.parametrize("kind", ["blip-2", "paligemma", "t5gemma2"])
def test_a_wrapper_that_cannot_continue_a_text_is_not_taken_for_one_that_can(kind):
    assert wrappers.auto_class(AutoConfig.for_model(kind)) is AutoModelForCausalLM


def test_experts_learn_in_float32_on_a_bfloat16_base(tmp_path):
    engine = moved(load(saved("gpt_oss", tmp_path), 2, dtype="bfloat16"))
    for scores in engine.scorer.packs(REQUESTS):
        scores.logprobs.sum().backward()
    assert all(w.dtype == torch.float32 and w.grad.any() for w in engine.weights.values())


@pytest.mark.parametrize(
    ("case", "names", "layers"),
    [
        ("gemma3", ["q_proj"], {"0.self_attn.q_proj", "1.self_attn.q_proj"}),
        ("gpt_oss", ["0.mlp.experts"], {"0.mlp.experts", "0.mlp.experts.base_layer"}),
        ("mixtral", ["1.self_attn.v_proj"], {"1.self_attn.v_proj"}),
        (
            "half-dense",
            ["up_proj"],
            {"0.mlp.up_proj", "1.mlp.up_proj", "2.mlp.experts", "3.mlp.experts"},
        ),
    ],
)
def test_the_settings_give_the_adapter_its_targets_and_its_alpha(case, names, layers, tmp_path):
    base = saved(case, tmp_path / "base")
    engine = moved(load(base, 2, lora_targets=names, lora_alpha=3))
    assert adapted_layers(engine) == layers
    assert len(engine.weights) == 2 * len(layers)
    engine.save(adapter := tmp_path / "adapter")
    assert json.loads((adapter / "adapter_config.json").read_text())["lora_alpha"] == 3
    stock = PeftModel.from_pretrained(stock_of(case, base), adapter, strict_adapter_check="error")
    assert_scores(engine, logprobs(stock))


@pytest.mark.parametrize(
    ("case", "name"),
    [("gemma3", "fc1"), ("gemma3", "lm_head"), ("gemma3", "proj"), ("gemma4", "router.proj")],
)
def test_a_target_that_matches_nothing_is_refused_before_loading(case, name, tmp_path, monkeypatch):
    monkeypatch.delattr(loading, "load")
    with pytest.raises(InputError, match=f"lora_targets: '{name}' matches no layer.*q_proj"):
        load(saved(case, tmp_path), 2, lora_targets=["q_proj", name])


def test_a_denoisers_targets_are_its_linear_layers_with_those_names():
    block = {"to_q": torch.nn.Linear(2, 2), "to_k": torch.nn.Linear(2, 2), "norm": torch.nn.GELU()}
    denoiser = torch.nn.Sequential(torch.nn.ModuleDict(block))
    assert targets.of_denoiser(denoiser, None).modules == ["0.to_q", "0.to_k"]
    assert targets.of_denoiser(denoiser, ["to_q"]).modules == ["0.to_q"]
    with pytest.raises(InputError, match="'norm' matches no layer"):
        targets.of_denoiser(denoiser, ["norm"])


def test_experts_that_are_stored_quantised_stay_frozen_with_a_notice(caplog):
    model = tiny.model("gpt_oss", **tiny.TREE["gpt_oss"]).requires_grad_(False)
    for name, weight in model.named_parameters():
        if ".experts." in name:
            weight.data = weight.data.to(torch.float8_e4m3fn)
    assert not targets.of_language_model(model, None).parameters
    assert "stay frozen" in caplog.text


def all_linear(base, **options):
    """An adapter on what `AutoModelForCausalLM` makes of a checkpoint."""
    config = LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()


@pytest.mark.parametrize("case", ["qwen3.5", "qwen3.5-moe", "gemma3", "gemma4", "half-dense"])
def test_an_adapter_made_outside_the_wrapper_or_on_towers_or_routers_opens(case, tmp_path, caplog):
    other = all_linear(base := saved(case, tmp_path / "base"), init_lora_weights=False)
    other.save_pretrained(tmp_path / "other")
    engine = load(tmp_path / "other", 2, lora_alpha=5)
    assert "lora_alpha and lora_targets are unused" in caplog.text
    assert_scores(engine, wanted := logprobs(other))
    assert not any("vision" in name for name in engine.weights)
    engine.save(again := tmp_path / "again")
    stock = PeftModel.from_pretrained(stock_of(case, base), again, strict_adapter_check="error")
    torch.testing.assert_close(logprobs(stock), wanted, atol=2e-5, rtol=0)


def test_an_adapter_with_weights_that_find_no_place_is_refused(tmp_path):
    load(tiny.save(tmp_path / "base"), 2).save(tmp_path / "adapter")
    tensors = load_file(file := tmp_path / "adapter/adapter_model.safetensors")
    save_file({name.replace("layers.1", "layers.7"): w for name, w in tensors.items()}, file)
    with pytest.raises(InputError, match="does not fit its base model"):
        load(tmp_path / "adapter")


@pytest.mark.parametrize("case", ["qwen3.5", "gemma3", "gemma4", "gpt_oss", "qwen3_moe"])
def test_a_checkpoint_of_an_all_linear_adapter_resumes_with_all_that_it_learned(case, tmp_path):
    other = all_linear(base := saved(case, tmp_path / "base"), lora_alpha=32)
    weights = {name: w for name, w in other.named_parameters() if w.requires_grad}
    optimiser = torch.optim.Adam(weights.values(), 0.003)
    logprobs(other).sum().backward()
    optimiser.step()
    tensors = {f"weight/{name}": weight.detach() for name, weight in weights.items()}
    for name, weight in weights.items():
        tensors |= {f"{k}/{name}": v for k, v in optimiser.state.get(weight, {}).items()}
    save_file(tensors, file := tmp_path / "latest.safetensors")

    engine = load(base, 2)
    assert upgrading.adapts_routers(file) == (case in ("gemma4", "qwen3_moe"))
    if upgrading.adapts_routers(file):
        with pytest.raises(InputError, match="which this run lacks"):
            upgrading.fitted(tensors, engine.weights)
        engine = load(base, 2, lora_targets=["all-linear"])
    fitted = upgrading.fitted(tensors, engine.weights)
    engine.take({name: fitted[f"weight/{name}"] for name in engine.weights}, 1)
    assert_scores(engine, logprobs(other))


@pytest.mark.parametrize(
    "kind", ["nemotron_h", "granitemoehybrid", "qwen3_next", "lfm2", "deepseek_v3", "glm4_moe"]
)
def test_hybrids_and_latent_attention_take_the_default_adapter_on_the_tree(kind, tmp_path):
    base = tiny.save(tmp_path / "base", tiny.model(kind, **tiny.TREE[kind]))
    engine = moved(load(base, 4))
    engine.save(tmp_path / "adapter")
    stock = AutoModelForCausalLM.from_pretrained(base)
    assert engine.network.obstacle is None
    stock = PeftModel.from_pretrained(stock, tmp_path / "adapter", is_trainable=True).eval()
    assert_learns_and_samples_as(engine, stock)
