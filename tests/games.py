"""Environments for whole training runs on a tiny model."""

import os
import random
import signal
import time


class Echo:
    """Say each of two words back."""

    def __init__(self, free: bool = False):
        self.choices = None if free else ["left", "right"]

    def reset(self, *, seed, options):
        self.words = random.Random(seed).choices(["left", "right"], k=2)
        self.seed, self.right = seed, 0
        return self.words[0], {"choices": self.choices, "given": options["task"]}

    def step(self, action):
        word = self.words.pop(0)
        self.right += action == word if self.choices else len(action) % 2
        return "".join(self.words), 0, not self.words, False, {"outcome": self.right / 2}


class Interrupts(Echo):
    """Presses Ctrl-C during the second update, if asked to by the environment."""

    def step(self, action):
        if self.seed == 2**30 + 2 and os.environ.pop("PRESS_CTRL_C", None):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(1)
        return super().step(action)
