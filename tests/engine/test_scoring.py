"""Values and gradients on the tree, against stock `transformers` on whole sequences."""

from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence

from perstep.engine import blocks, causal, layers, matrices, support, trunks
from perstep.engine.network import Network
from perstep.engine.packing import ScoreRequest
from perstep.engine.scoring import Scorer
from perstep.engine.tree import Tree
from perstep.engine.tree_layout import TreeLayout

import tiny


@st.composite
def forests(draw):
    """Requests that each branch off at some point of an earlier one, or start afresh."""
    ids = st.lists(st.integers(1, 5), min_size=1, max_size=7).map(tuple)
    requests = [ScoreRequest(draw(ids), draw(ids))]
    for _ in range(draw(st.integers(1, 6))):
        parent = draw(st.sampled_from(requests))
        trunk = (parent.context + parent.action)[: draw(st.integers(0, 30))]
        action = draw(ids)
        allowed = tuple(tuple(sorted({token, *draw(ids)[1:]})) for token in action)
        temperature = draw(st.sampled_from([1.0, 0.7]))
        allowed = draw(st.sampled_from([None, allowed]))
        requests.append(ScoreRequest(trunk + draw(ids), action, allowed, temperature))
    return [*requests, requests[0]]


BRANCHES = [
    ScoreRequest((5, 6, 7), (8, 9)),
    ScoreRequest((5, 6, 7, 8, 9, 3), (4, 4)),
    ScoreRequest((5, 6, 7, 8, 9, 3, 4, 4, 6), (7, 8, 9)),
    ScoreRequest((5, 6, 7, 3, 3, 3, 4, 5, 6, 7, 8), (3, 9, 9, 4)),
    ScoreRequest((5, 6), (9, 3), ((3, 9), (3, 4, 5))),
]


def gradient(model):
    weights = [w for w in model.parameters() if w.requires_grad]
    flat = torch.cat(
        [(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights]
    )
    model.zero_grad()
    return flat


def in_one_batch(stock, requests):
    """Run the stock model once for all the requests. No token sees the padding that follows it."""
    sequences = [torch.tensor(request.context + request.action) for request in requests]
    logits = stock(pad_sequence(sequences, batch_first=True), use_cache=False).logits
    return [row[: len(ids)] for row, ids in zip(logits, sequences, strict=True)]


def assert_equal_to_stock(network, stock, requests, budget):
    if network.obstacle:  # its rotations may depend on the length
        rows = [tiny.stock_logprobs(stock, *request[:4]) for request in requests]
    else:
        both = zip(in_one_batch(stock, requests), requests, strict=True)
        rows = [tiny.logprobs_in(logits, *request[:4]) for logits, request in both]
    expected = torch.cat([row[r.decisions()] for row, r in zip(rows, requests, strict=True)])
    weights = torch.linspace(-1, 2, len(expected))
    (weights * expected).sum().backward()

    got = torch.full_like(expected, torch.nan)
    for scores in Scorer(network, budget).packs(requests):
        (weights[scores.places] * scores.logprobs).sum().backward()
        got[scores.places] = scores.logprobs.detach()

    assert (got - expected).abs().max() < 1e-5
    ours, theirs = gradient(network.model), gradient(stock)
    assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@cache
def pair(kind):
    return Network(tiny.model(kind, **tiny.TREE[kind])), tiny.model(kind, **tiny.TREE[kind])


def test_every_architecture_on_the_tree_is_tested():
    assert set(tiny.TREE) == support.ARCHITECTURES


@pytest.mark.parametrize("kind", tiny.TREE)
@settings(max_examples=12)
@given(requests=forests(), budget=st.integers(1, 80), block=st.sampled_from([3, 8, 512]))
def test_the_tree_equals_stock_transformers(kind, requests, budget, block):
    network, stock = pair(kind)
    assert network.obstacle is None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trunks, "LEAST", 1)
        patch.setattr(blocks, "LONGEST_RUN", block)
        patch.setattr(blocks, "BLOCK_TOKENS", block)
        assert_equal_to_stock(network, stock, requests, budget)


@pytest.mark.parametrize("experts", [0, 3])
@pytest.mark.parametrize("positions", ["rope", "nope"])
def test_granite_4_takes_the_tree_when_all_its_layers_attend(experts, positions):
    changes = tiny.TREE["granitemoehybrid"] | {"num_local_experts": experts}
    changes["layer_types"] = ["attention"] * 3
    changes["position_embedding_type"] = positions
    ours, stock = (tiny.model("granitemoehybrid", **changes) for _ in range(2))
    network = Network(ours)
    assert network.obstacle is None
    assert_equal_to_stock(network, stock, BRANCHES, 100)


@pytest.mark.parametrize("case", tiny.FLAT)
def test_models_that_a_tree_gets_wrong_take_the_flat_path(case, caplog):
    kind, changes = tiny.FLAT[case]
    network = Network(tiny.model(kind, **changes))
    [notice] = [record.message for record in caplog.records if record.name == "perstep"]
    assert "flat path" in notice
    assert "\n" not in notice
    assert_equal_to_stock(network, tiny.model(kind, **changes), BRANCHES, 100)


def test_a_model_that_fails_the_trial_takes_the_flat_path():
    def odd():
        model = tiny.model()
        model.register_forward_hook(
            lambda _, __, output: setattr(output, "logits", 2 * output.logits)
        )
        return model

    network = Network(odd())
    assert "disagreed" in network.obstacle
    assert_equal_to_stock(network, odd(), BRANCHES, 100)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "qwen2"])
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("room", [0, layers.COPY_BYTES])
@pytest.mark.parametrize("small", [0, matrices.SMALL], ids=["oneDNN", "BLAS"])
def test_the_quick_layers_equal_stock_peft(kind, checkpointing, room, small, monkeypatch):
    monkeypatch.setattr(layers, "COPY_BYTES", room)
    monkeypatch.setattr(matrices, "SMALL", small)

    def with_lora():
        base = tiny.model(kind, **tiny.TREE[kind])
        config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return get_peft_model(base, config).eval()

    layers.speed_up(ours := with_lora(), torch.device("cpu"))
    if checkpointing:
        layers.checkpoint_layers(ours)
    network = Network(ours)
    assert network.obstacle is None
    assert_equal_to_stock(network, stock := with_lora(), BRANCHES, 100)
    with torch.no_grad():
        for weight in (w for model in (ours, stock) for w in model.parameters() if w.requires_grad):
            weight.mul_(0.5)
    assert_equal_to_stock(network, stock, BRANCHES, 100)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt2"])
def test_long_runs_with_and_without_a_past_equal_stock(kind, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_TOKENS", 1)
    assert_equal_to_stock(*pair(kind), BRANCHES, 100)


def test_long_runs_take_a_mask_where_torch_lacks_the_causal_kernel(monkeypatch):
    assert causal.is_available()
    network, stock = pair("llama")
    monkeypatch.setattr(blocks, "BLOCK_TOKENS", 1)
    monkeypatch.setattr(causal, "is_available", causal.is_available.__wrapped__)
    monkeypatch.setattr(torch.ops, "aten", object())
    assert_equal_to_stock(network, stock, BRANCHES, 100)


def test_blocks_equal_the_dense_mask():
    tree = Tree()
    generator = torch.Generator().manual_seed(0)
    trunk = torch.randint(3, 99, (600,), generator=generator).tolist()
    tails = torch.randint(3, 99, (20, 40), generator=generator).tolist()
    paths = [tree.insert((*trunk[: 600 - 9 * i], *tail)) for i, tail in enumerate(tails)]
    dense = torch.full((len(tree), len(tree)), -torch.inf)
    for path in map(torch.tensor, paths):
        dense[path[:, None], path] = torch.full((len(path),) * 2, -torch.inf).triu(1)
    ids, positions = torch.tensor([tree.tokens]), torch.tensor([tree.depths])
    expected = tiny.model().model(ids, dense[None, None], positions).last_hidden_state[0]
    assert (
        Network(tiny.model()).hidden(TreeLayout(tree, ids.device)) - expected
    ).abs().max() < 1e-5


def test_shared_tokens_are_computed_once_and_equal_samples_stay_apart():
    scorer = Scorer(pair("llama")[0], 2048)
    context = tuple(range(3, 103))
    logprobs = scorer.logprobs([ScoreRequest(context, (first, 7, 8)) for first in (4, 4, 5)])
    assert scorer.computed == 100 + 2 + 2
    assert len(logprobs) == 9


def test_entropy_is_that_of_the_distribution_sampled_from():
    network, stock = pair("llama")
    [scores] = Scorer(network, 99).packs(
        [ScoreRequest((5,), (6,), None, 0.5), ScoreRequest((5,), (6,), ((6, 7),))]
    )
    logits = stock(torch.tensor([[5]])).logits[0, 0]
    expected = [
        torch.distributions.Categorical(logits=x).entropy() for x in (2 * logits, logits[6:8])
    ]
    assert torch.allclose(scores.entropy[scores.places.argsort()], torch.stack(expected))


def test_an_end_of_turn_that_is_also_the_pad_token_is_attended_to_and_trained():
    """Pitfall: padding found by token value, so that stopping is never learned."""
    network, stock = pair("llama")
    assert stock.config.pad_token_id == 2
    requests = [ScoreRequest((5, 2, 6), (7, 2)), ScoreRequest((9,) * 5, (3, 4))]
    assert requests[0].decisions() == [0, 1]
    assert_equal_to_stock(network, stock, requests, 100)


def saved_bytes(model, length):
    """What one pack keeps for its backward pass, less the weights."""
    scorer, saved = Scorer(Network(model), 10_000), {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        [_scores] = scorer.packs([ScoreRequest((5,), tuple(range(length)))])
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(size for address, size in saved.items() if address not in weights)


def test_no_logits_are_kept_for_the_backward_pass():
    """Pitfall: a loop over chunks under autograd keeps every chunk."""
    small, large = (saved_bytes(tiny.model(vocab_size=size), 1000) for size in (1000, 20_000))
    assert large == small < 1000 * 20_000
    long = [ScoreRequest((5,), tuple(range(300)))]
    assert_equal_to_stock(*pair("llama"), long, 2048)


def test_gradient_checkpointing_keeps_less():
    layers.checkpoint_layers(lean := tiny.model())
    assert saved_bytes(lean, 200) < saved_bytes(tiny.model(), 200) / 4


def test_a_history_longer_than_a_pack_is_read_once_for_all_that_is_asked_of_it():
    history = tuple(range(3, 203))
    asked = [ScoreRequest(history[:end], (7, 8, 9)) for end in range(100, 201, 10)]
    scorer, roomy = tiny.engine(pack_tokens=32).scorer, tiny.engine().scorer
    torch.testing.assert_close(scorer.logprobs(asked), roomy.logprobs(asked))
    assert scorer.computed == len(history) + 2 * len(asked)
