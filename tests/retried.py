"""Environments in which a mistake can be put right."""

import copy
import random

WORDS = ["left", "right"]


class Guess:
    """Say a word back, in at most three attempts."""

    def reset(self, *, seed, options):
        self.word, self.left = random.Random(seed).choice(WORDS), 3
        return self.word, {"choices": WORDS}

    def step(self, action):
        self.left -= 1
        won = action == self.word
        return "no" * (not won), float(won), won or not self.left, False, {"turn_score": int(won)}

    def fork(self):
        return copy.copy(self)


class Corridor(Guess):
    """Go right twice in three steps. Going left only wastes one."""

    def reset(self, *, seed, options):
        self.place, self.left = 0, 3
        return "go", {"choices": WORDS}

    def step(self, action):
        self.left -= 1
        self.place += action == "right"
        won = self.place == 2
        return f"at {self.place}", float(won), won or not self.left, False, {}
