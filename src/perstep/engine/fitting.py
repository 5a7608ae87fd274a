"""Fits the scorer's passes to the free memory."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from perstep.core.errors import log
from perstep.engine import memory
from perstep.engine.network import Network

STEP = 512  # sizes are multiples of this, so that a little more or less memory changes nothing
SHORT_PASS = 1024  # tokens; with room for fewer, checkpointing the layers is the better way
RETRIES = 4

Result = TypeVar("Result")


class Fitting:
    """`pack_tokens` and `checkpointing` hold where they are set, until the device runs out."""

    def __init__(
        self, network: Network, pack_tokens: int | None = None, checkpointing: bool | None = None
    ) -> None:
        self.pack_tokens = pack_tokens
        self._network, self._may_checkpoint = network, checkpointing is None
        self._share = 1.0  # of what seems to fit
        self._bytes: int | None = None
        self._is_trying = False
        if checkpointing:
            network.checkpoint_layers()

    def pass_tokens(self, longest: int, can_cut: bool) -> int:
        """Return how many tokens a pass may take. Layers are checkpointed if that is too few."""
        if self._may_checkpoint and torch.is_grad_enabled():
            wanted = min(longest, self.pack_tokens or SHORT_PASS) if can_cut else longest
            if self._fitting(longest if can_cut else 0) < wanted:
                self._network.checkpoint_layers()
        if self.pack_tokens:
            return max(1, int(self._share * self.pack_tokens))
        fitting = self._fitting(longest if can_cut else 0)
        return max(fitting // STEP * STEP, min(fitting, STEP), STEP // 8)

    @contextmanager
    def uncut(self) -> Iterator[None]:
        """Within this block, a sequence takes one pass."""
        before, self.pack_tokens = self.pack_tokens, sys.maxsize
        try:
            yield
        finally:
            self.pack_tokens = before

    def retrying(self, work: Callable[[], Result]) -> Result:
        """Do the work again in smaller passes, for as long as the device runs out of memory.

        Work within other work is left to the outer one, whose memory it shares.
        """
        if self._is_trying:
            return work()
        self._is_trying = True
        try:
            for attempt in range(RETRIES):
                try:
                    return work()
                except torch.OutOfMemoryError:
                    self._share /= 2
                if attempt and self._may_checkpoint:
                    self._network.checkpoint_layers()
                log.warning("The device ran out of memory, so passes are now half as large.")
                gc.collect()  # the error held the frames of the pass
                torch.cuda.empty_cache()
            return work()
        finally:
            self._is_trying = False

    def _fitting(self, trunk: int) -> int:
        """Return how many tokens fit in a pass beside a trunk of this length.

        A trunk keeps its keys and values. In learning it also has their gradients, and a layer
        that is not checkpointed keeps the copy that it joined from the pieces.
        """
        network, sizes = self._network, self._network.sizes
        if self._bytes is None or network.device.type != "cpu":  # a process keeps what it freed
            self._bytes = memory.learning_bytes(network.device)
        if not torch.is_grad_enabled():
            return int(self._share * (self._bytes - trunk * sizes.token) / sizes.checkpointed)
        learning = (w for w in network.model.parameters() if w.requires_grad and w.grad is None)
        gradients = sum((w.to_local() if hasattr(w, "to_local") else w).nbytes for w in learning)
        room = self._bytes - gradients - 2 * trunk * sizes.token
        if network.checkpoints:
            return int(self._share * room / sizes.checkpointed)
        return int(self._share * (room - trunk * sizes.token - sizes.copies) / sizes.activations)
