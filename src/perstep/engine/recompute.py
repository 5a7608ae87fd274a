"""Activation checkpointing that an exception leaves no trace of."""

from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import checkpoint


def recomputed(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function, and call it again in the backward pass rather than keep its activations.

    After an exception, the `checkpoint` of torch 2.11 keeps its hooks for as long as the traceback
    lives, which breaks later backward passes. So the exception is carried past it.
    """
    failures: list[BaseException] = []
    is_first = True

    def guarded(*given: Any) -> Any:
        nonlocal is_first
        if not is_first:  # torch ends a recomputation by an exception of its own
            return function(*given)
        is_first = False
        try:
            return function(*given)
        except BaseException as error:
            failures.append(error)

    result = checkpoint(guarded, *arguments, use_reentrant=False)
    if failures:
        raise failures.pop()
    return result
