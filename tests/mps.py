"""A pretend device on the CPU that, like MPS, has no float64.

Its name is `cpu:0`. Weights are on it, and so is whatever is made on it, is moved to it, or is
computed from what is there. `.cpu()` takes a tensor off it.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import perstep

DEVICE = torch.device("cpu", 0)
SOURCE = str(Path(perstep.__file__).parent)


class NoFloat64(TorchFunctionMode):
    """Notes in `faults` each line of perstep that puts float64 on the device."""

    def __init__(self, source=SOURCE):
        super().__init__()
        self.faults, self._source = set(), source

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if isinstance(result, torch.device) and args and is_on_device(args[0]):
            return result if is_torch(sys._getframe(1)) else DEVICE  # torch compares them
        if not (made := tensors_in([result])):
            return result
        is_there = lands_on_device(function, args, kwargs)
        if args and result is args[0]:
            if function not in (Tensor.cpu, Tensor.to) or is_there == is_on_device(result):
                return result
            result = result.clone()  # a move makes a new tensor
            made = [result]
        for tensor in made if is_there else ():
            tensor.on_device = True
            if tensor.dtype == torch.float64:
                self._blame()
        return result

    def _blame(self):
        """A test may use float64 itself, so the caller of torch must be in the source."""
        frame = sys._getframe(2)
        while is_torch(frame):
            frame = frame.f_back
        if frame.f_code.co_filename.startswith(self._source):
            self.faults.add(f"{frame.f_code.co_filename}:{frame.f_lineno}")


def is_torch(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0] == "torch"


def is_on_device(value):
    return isinstance(value, nn.Parameter) or getattr(value, "on_device", False)


def lands_on_device(function, args, kwargs):
    if function is Tensor.cpu:
        return False
    target = kwargs.get("device")
    if function is Tensor.to and len(args) > 1 and not isinstance(args[1], torch.dtype):
        target = args[1]
    if isinstance(target, Tensor):
        return is_on_device(target)
    if target is not None:
        return torch.device(target) == DEVICE
    return any(map(is_on_device, tensors_in([*args, *kwargs.values()])))


def tensors_in(values):
    flat = (one for v in values for one in (v if isinstance(v, list | tuple) else [v]))
    return [one for one in flat if isinstance(one, Tensor)]
