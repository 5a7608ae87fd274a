"""Advantages. An estimator is a function from a `Batch` to one number a step."""

from perstep.credit.batch import Batch
from perstep.credit.operations import discount, normalise

__all__ = ["Batch", "discount", "normalise"]
