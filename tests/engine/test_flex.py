"""Flex attention against the blocks. Its backward pass needs CUDA: see test_gpu.py."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import flex_attention

from perstep.engine import blocks, cache, flex
from perstep.engine.layout import NO_WINDOW, TILE
from perstep.engine.network import Network
from perstep.engine.packing import ScoreRequest
from perstep.engine.paged_layout import PagedLayout, Pools, Run
from perstep.engine.pages import Pages, Path
from perstep.engine.sampling import Sample
from perstep.engine.scoring import Scorer
from perstep.engine.tree import Tree
from perstep.engine.tree_layout import TreeLayout

import tiny

CPU = torch.device("cpu")
KINDS = ["llama", "qwen3", "gpt2", "gemma2", "gpt_oss", "deepseek_v3", "qwen3_5_text"]
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.fixture
def calls(monkeypatch):
    """Run the kernel's plain form, and count its calls."""
    made = []
    monkeypatch.setattr(flex, "_kernel", lambda: made.append(1) or flex_attention)
    return made


@st.composite
def branches(draw):
    sequences = [()]
    for number in range(draw(st.integers(1, 5))):
        start = draw(st.sampled_from(sequences))[: draw(st.integers(0, 600))]
        sequences.append(start + (number,) * draw(st.integers(1, 400)))
    return sorted(sequences[1:])


def assert_tiles_fit_the_mask(layout, window):
    """The compiled kernel trusts the tiles. The plain form reads only the mask."""
    seen = layout.sees(window)(
        torch.arange(len(layout.tokens))[:, None], torch.arange(layout.slots)
    )
    some, full = (tiles.flatten(0, 1) for tiles in layout.tiles(window))
    for row, queries in enumerate(seen.split(1 if layout.is_batch else TILE)):
        for column, tile in enumerate(queries.split(TILE, 1)):
            assert some[row, column] or not tile.any()
            assert tile.all() or not full[row, column]
            if window == NO_WINDOW and layout.is_batch:
                assert (some[row, column], full[row, column]) == (tile.any(), tile.all())


@settings(max_examples=40)
@given(branches(), st.floats(0, 0.9), st.sampled_from([NO_WINDOW, 5, 300]))
def test_the_tiles_of_a_tree_leave_out_nothing_and_unmask_nothing(sequences, past, window):
    tree = Tree()
    for sequence in sequences:
        tree.insert(sequence)
    assert_tiles_fit_the_mask(TreeLayout(tree, CPU, int(past * len(tree))), window)


@settings(max_examples=40)
@given(branches(), st.sampled_from([1, 200]), st.sampled_from([NO_WINDOW, 5, 300]))
def test_the_tiles_of_pages_leave_out_nothing_and_unmask_nothing(sequences, new, window):
    pages, paths = Pages(TILE), [Path() for _ in sequences]
    for path, sequence in zip(paths, sequences, strict=True):
        pages.extend(path, sequence)
        pages.place(path, 0)
    runs = [Run(path, max(0, len(path) - new), len(path)) for path in paths]
    assert_tiles_fit_the_mask(PagedLayout(runs, Pools(pages), CPU), window)


def test_most_tiles_of_separate_branches_are_skipped():
    tree = Tree()
    for branch in range(8):
        tree.insert((0,) * 2 * TILE + (branch + 1,) * 4 * TILE)
    some, full = TreeLayout(tree, CPU).tiles(NO_WINDOW)
    assert (some.sum(), (some & ~full).sum()) == (3 + 8 * (4 * 2 + 10), 34)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_on_a_tree_it_equals_the_blocks(kind, calls, monkeypatch):
    network = Network(tiny.model(kind, **tiny.TREE[kind]))
    generator, tree = torch.Generator().manual_seed(0), Tree()
    trunk = torch.randint(3, 99, (300,), generator=generator).tolist()
    tails = torch.randint(3, 6, (20, 40), generator=generator).tolist()
    for ids in sorted((*trunk[: 300 - 100 * (i % 4)], *tail) for i, tail in enumerate(tails)):
        tree.insert(ids)
    wanted, fused = network.hidden(TreeLayout(tree, CPU)), TreeLayout(tree, CPU)
    assert not calls
    fused.is_fused = True
    monkeypatch.delattr(blocks, "attend")
    assert (network.hidden(fused) - wanted).abs().max() < 1e-5


def assert_samples_as_stock(kind, monkeypatch, **changes):
    monkeypatch.setattr(cache, "CPU_PAGE", TILE)
    engine, stock = (tiny.model(kind, **tiny.TREE[kind] | changes) for _ in range(2))
    engine = tiny.engine(engine, pack_tokens=100)
    engine.network.fuses_sampling = True
    monkeypatch.delattr(blocks, "attend")
    trunk = tuple(torch.randint(3, 99, (400,), generator=torch.Generator().manual_seed(0)).tolist())
    samples = [Sample(trunk[: 380 - 63 * n] + (n,) * 3, (n,), 3 + n) for n in range(5)]
    engine.sampler.step(samples)
    while len(engine.sampler):
        engine.sampler.step()
    for sample in samples:
        wanted = tiny.stock_logprobs(stock, sample.context, sample.action)
        assert sample.logprobs == pytest.approx(wanted.tolist(), abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_from_pages_it_samples_as_the_stock_model(kind, calls, monkeypatch):
    assert_samples_as_stock(kind, monkeypatch)


@pytest.mark.slow
def test_the_compiled_kernel_equals_the_blocks(monkeypatch):
    """On a CPU, torch compiles only for fixed shapes."""
    compiled = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    patched = torch._dynamo.config.patch(recompile_limit=flex.VARIANTS)(compiled)
    monkeypatch.setattr(flex, "_kernel", lambda: patched)
    layouts = [TreeLayout.for_trial(CPU), *PagedLayout.for_trial(CPU)]
    with torch.inference_mode():
        assert flex.agrees(layouts, [flex.Heads(4, 2, 16, 16, True, None, False)], torch.float32)


def test_a_kernel_that_cannot_run_is_named(calls, caplog):
    heads = flex.Heads(4, 2, 8, 8, False, None, False)
    assert not flex.agrees([TreeLayout.for_trial(CPU)], [heads], torch.float32)
    assert "does not support backward on CPU" in caplog.text


@pytest.mark.parametrize("sees_siblings", [False, True])
def test_the_trial_tells_a_right_kernel_from_a_wrong_one(sees_siblings, monkeypatch):
    def dense(q, k, v, block_mask, scale, **_):
        queries, keys = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        mask = block_mask.mask_mod(0, 0, queries, keys) | (sees_siblings & (queries >= keys))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, mask, scale=scale, enable_gqa=True), None

    monkeypatch.setattr(flex, "_kernel", lambda: dense)
    heads = flex.Heads(4, 2, 8, 8, True, None, False)
    assert flex.agrees([TreeLayout.for_trial(CPU)], [heads], torch.float32) != sees_siblings


def test_a_variant_that_does_not_compile_is_tried_once_and_left_to_the_blocks(monkeypatch, caplog):
    def fail(*_, **__):
        raise torch._dynamo.exc.TorchDynamoException("no such kernel")

    monkeypatch.setattr(flex, "_kernel", lambda: fail)
    monkeypatch.setattr(flex, "_failed", set())
    network, tree = Network(tiny.model()), Tree()
    tree.insert(tuple(range(3, 50)))
    fused = TreeLayout(tree, CPU)
    fused.is_fused = True
    assert torch.equal(network.hidden(fused), network.hidden(TreeLayout(tree, CPU)))
    assert caplog.text.count("no such kernel") == 1


def test_the_trial_may_first_be_needed_by_a_sequence_that_is_cut(monkeypatch):
    def dense(q, k, v, block_mask, scale, **_):
        mask = block_mask.mask_mod(
            0, 0, torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        )
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(q, k, v, mask, scale=scale, enable_gqa=True), None

    monkeypatch.setattr(flex, "_kernel", lambda: dense)
    monkeypatch.setattr(Network, "_is_cuda", True)
    network = Network(tiny.model())
    for scores in Scorer(network, 600).packs([ScoreRequest((5,) * 1300, (6,))]):
        scores.logprobs.sum().backward()
    assert network.fuses_scoring
