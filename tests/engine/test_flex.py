"""Flex attention's mask against the blocks. Its kernels need CUDA: see test_gpu.py."""

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from perstep.engine import attention, flex
from perstep.engine.network import Network
from perstep.engine.tree import Tree

import tiny

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.fixture
def calls(monkeypatch):
    """Run the kernel's plain form, and count its calls."""
    made = []
    monkeypatch.setattr(flex, "_kernel", lambda: made.append(1) or flex_attention)
    return made


def tree_of(order):
    generator, tree = torch.Generator().manual_seed(0), Tree()
    trunk = torch.randint(3, 99, (300,), generator=generator).tolist()
    tails = torch.randint(3, 6, (20, 40), generator=generator).tolist()
    for ids in order([(*trunk[: 300 - 100 * (i % 4)], *tail) for i, tail in enumerate(tails)]):
        tree.insert(ids)
    return tree, tree.take_runs()


@pytest.mark.parametrize(
    ("kind", "order", "fused"),
    [
        ("llama", sorted, 2),
        ("qwen3", sorted, 2),  # a window
        ("gpt2", sorted, 2),  # a scale for each layer
        ("gemma2", sorted, 0),  # capped scores
        ("gpt_oss", sorted, 0),  # sinks
        ("llama", list, 0),  # not depth first
    ],
)
@torch.no_grad()
def test_it_equals_the_blocks_or_leaves_the_work_to_them(kind, order, fused, calls):
    network = Network(tiny.model(kind, **tiny.TREE[kind]))
    wanted = network.hidden(*tree_of(order))
    assert not calls
    network.has_flex = True
    assert (network.hidden(*tree_of(order)) - wanted).abs().max() < 1e-5
    assert len(calls) == fused


@torch.no_grad()
def test_no_block_is_built_where_it_serves_every_layer(calls, monkeypatch):
    network = Network(tiny.model())
    network.has_flex = True
    monkeypatch.delattr(attention, "Block")
    network.hidden(*tree_of(sorted))
    assert len(calls) == 2


def test_a_kernel_that_cannot_run_is_named(calls, caplog):
    assert not attention.flex_agrees(tiny.model().config, torch.float32, CPU)
    assert "does not support backward on CPU" in caplog.text


@pytest.mark.parametrize("sees_siblings", [False, True])
def test_the_trial_tells_a_right_kernel_from_a_wrong_one(sees_siblings, monkeypatch):
    def dense(q, k, v, block_mask, **options):
        slots = torch.arange(q.shape[2])
        mask = block_mask.mask_mod(0, 0, slots[:, None], slots)
        mask |= sees_siblings & (slots[:, None] >= slots)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)

    monkeypatch.setattr(flex, "_kernel", lambda: dense)
    with torch.inference_mode():
        assert attention.flex_agrees(tiny.model().config, torch.float32, CPU) != sees_siblings
