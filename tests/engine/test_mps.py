"""The pretend device, under which the tests of judges and objectives run, finds what MPS would."""

import numpy as np
import pytest
import torch

from perstep.engine.packing import ScoreRequest

import tiny
from mps import NoFloat64

REFUSED = {
    "cast": lambda x: x.double(),
    "cast later": lambda x: torch.stack([x.exp(), x]).unbind()[0].to(torch.float64),
    "summed": lambda x: x.sum(dtype=torch.float64),
    "made": lambda x: torch.zeros(2, dtype=torch.float64, device=x.device),
    "from NumPy": lambda x: torch.as_tensor(np.ones(2), device=x.device),
    "moved": lambda x: torch.from_numpy(np.ones(2)).to(x.device),
    "moved and cast": lambda x: torch.ones(2).to(x).double(),
    "cast after a copy was taken": lambda x: (x.cpu(), x.double()),
}
ALLOWED = {
    "cast on the CPU": lambda x: x.cpu().double(),
    "cast on the way there": lambda x: x.to("cpu", torch.float64),
    "cast on the way back": lambda x: torch.from_numpy(np.ones(2)).to(x) + x,
    "made in its format": lambda x: x.new_tensor(np.ones(2)),
}


@pytest.mark.parametrize("case", REFUSED | ALLOWED)
def test_float64_is_a_fault_on_the_device_alone(case):
    with NoFloat64(source=__file__) as device:
        scores = tiny.engine().scorer.logprobs([ScoreRequest((3, 4), (5, 6))])
        (REFUSED | ALLOWED)[case](scores)
    assert len(device.faults) == (case in REFUSED)
