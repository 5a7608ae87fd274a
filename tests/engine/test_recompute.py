import pytest
import torch

from perstep.engine.recompute import recomputed


def test_the_function_runs_again_for_the_gradient():
    x, calls = torch.tensor(3.0, requires_grad=True), []
    recomputed(lambda x: calls.append(1) or x * x * x, x).backward()
    assert (x.grad, len(calls)) == (27, 2)


def test_an_exception_that_is_still_held_does_not_break_the_next_gradient():
    x = torch.tensor(3.0, requires_grad=True)
    with pytest.raises(ZeroDivisionError) as held:
        recomputed(lambda _: 1 / 0, x)
    (x * x).backward()
    assert (x.grad, held.type) == (6, ZeroDivisionError)
