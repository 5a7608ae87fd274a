from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from perstep.engine.packing import ScoreRequest
from perstep.engine.sampling import Sample

import tiny


def write(engine, samples, joining=()):
    """Write the samples. Those `joining` enter one at a time, after the others have begun."""
    joining = list(joining)
    engine.sampler.step(samples)
    while len(engine.sampler) or joining:
        engine.sampler.step([joining.pop()] if joining else [])
    return samples


def varied():
    contexts = [(5, 6, 7), (5, 6, 7), (5, 6, 7, 8, 9, 3, 3), (5, 6), (9, 9, 9, 9, 9)]
    free = [Sample(c, (i,), 3 + i, temperature=0.8) for i, c in enumerate(contexts)]
    return [*free, Sample((5, 6, 7), (9,), 1, choices=[(3, 4, 5), (3, 4, 6, 7), (8,)])]


@torch.no_grad()
def logits_of(stock, ids):
    return stock(torch.tensor([ids]), use_cache=False).logits[0]


def with_logits(*first):
    """A model whose logits are always these, and far lower for all other tokens."""
    model = tiny.model("gpt2", tie_word_embeddings=False)
    with torch.no_grad():
        model.transformer.ln_f.weight.zero_()
        model.transformer.ln_f.bias.fill_(1 / 32)
        model.lm_head.weight.fill_(-50)
        model.lm_head.weight[: len(first)] = torch.tensor(first)[:, None]
    return model


@pytest.mark.parametrize(
    ("kind", "changes"), [*tiny.TREE.items(), *(tiny.FLAT[case] for case in tiny.FLAT)]
)
def test_each_token_is_drawn_from_the_stock_models_distribution(kind, changes):
    samples, stock = varied(), tiny.model(kind, **changes)
    write(tiny.engine(tiny.model(kind, **changes), pack_tokens=4), samples[:3], samples[3:])
    for sample in samples:
        rows = logits_of(stock, sample.context + sample.action)[len(sample.context) - 1 :]
        for i, (logprob, logits) in enumerate(zip(sample.logprobs, rows, strict=False)):
            if "rope_parameters" in changes:  # these depend on the longest sequence so far
                fresh = tiny.model(kind, **changes)
                logits = logits_of(fresh, sample.context + sample.action[:i])[-1]
            ids = list(sample.allowed[i]) if sample.choices else list(range(tiny.VOCABULARY))
            expected = (logits[ids] / sample.temperature).log_softmax(-1)[
                ids.index(sample.action[i])
            ]
            assert logprob == pytest.approx(expected.item(), abs=1e-5)


def test_sampler_and_learner_both_apply_the_temperature():
    """Pitfall: one side scores the raw distribution, which here gives -0.4076."""
    engine = tiny.engine(with_logits(2.0, 1.0, 0.0))
    samples = write(engine, [Sample((5,), (i,), 1, temperature=0.5) for i in range(9)])
    drawn = next(sample for sample in samples if sample.action == (0,))
    scored = engine.scorer.logprobs([ScoreRequest((5,), (0,), None, 0.5)])
    assert [*drawn.logprobs, scored.item()] == pytest.approx([-0.1429] * 2, abs=1e-4)


@pytest.mark.parametrize("choices", [None, [(0,), (1,), (25,), (40,)]])
def test_draws_follow_the_softmax(choices):
    logits = torch.full((41,), -50.0)
    logits[[0, 1, 25, 40]] = torch.tensor([1.0, 0.0, 0.5, -1.0])
    samples = [Sample((5,), (i,), 1, choices=choices) for i in range(4000)]
    drawn = Counter(s.action[0] for s in write(tiny.engine(with_logits(*logits)), samples))
    expected = 4000 * logits[[0, 1, 25, 40]].double().softmax(-1)
    assert chisquare([drawn[token] for token in (0, 1, 25, 40)], expected).pvalue > 0.01


def test_temperature_zero_is_greedy():
    [sample] = write(tiny.engine(), [Sample((5, 6), (0,), 6, temperature=0)])
    stock = tiny.model().generate(torch.tensor([[5, 6]]), max_new_tokens=6, do_sample=False)
    assert list(sample.action) == stock[0, 2:].tolist()


def test_an_action_does_not_depend_on_its_batch_or_on_the_cache_size():
    together = write(tiny.engine(), varied())
    alone = [write(tiny.engine(), [sample])[0] for sample in varied()]
    cramped = write(tiny.engine(cache_gb=1e-9), varied())
    assert [s.action for s in together] == [s.action for s in alone] == [s.action for s in cramped]


def test_the_cache_stays_within_its_budget():
    engine = tiny.engine(cache_gb=2**-15)
    samples = [Sample((i, *range(3, 20)), (i,), 5) for i in range(30)]
    engine.sampler.step(samples)
    while len(engine.sampler):
        assert engine.sampler.cache.nbytes <= 2**15
        engine.sampler.step()
    assert {len(sample.action) for sample in samples} == {5}


def test_prompts_turns_and_recurring_states_are_computed_once():
    engine, prompt = tiny.engine(), tuple(range(3, 103))
    first = write(engine, [Sample(prompt, (i,), 1) for i in range(8)])
    assert engine.computed == 100
    write(engine, [Sample(prompt, (99,), 1), Sample(prompt[:50], (99,), 1)])
    assert engine.computed == 100
    write(engine, [Sample(prompt + first[0].action + (4, 5), (0,), 1)])
    assert engine.computed == 103


def test_forced_tokens_cost_nothing():
    engine = tiny.engine()
    [only] = write(engine, [Sample((5,), (0,), 1, choices=[(7, 8, 9)])])
    assert (only.action, only.logprobs, engine.computed) == ((7, 8, 9), [0, 0, 0], 0)
    [sample] = write(engine, [Sample((5,), (0,), 1, choices=[(3, 4, 4, 4), (6, 4, 4, 4)])])
    assert (len(sample.action), sample.cut, engine.computed) == (4, False, 1)


def test_new_weights_never_meet_the_old_cache():
    engine = tiny.engine()
    write(engine, [Sample((5, 6, 7), (0,), 2)])
    with torch.no_grad():
        engine.network.model.model.layers[0].self_attn.v_proj.weight.mul_(3)
    engine.set_version(1)
    [sample] = write(engine, [Sample((5, 6, 7), (0,), 2)])
    fresh = engine.scorer.logprobs([ScoreRequest(sample.context, sample.action)])
    assert sample.logprobs == pytest.approx(fresh.tolist(), abs=1e-5)
