"""Advantages. An estimator is a function from a `Batch` to one number a step."""

from perstep.credit.batch import Batch
from perstep.credit.operations import discount, normalise
from perstep.credit.result import Credit
from perstep.credit.signals import read_signal

__all__ = ["Batch", "Credit", "discount", "normalise", "read_signal"]
