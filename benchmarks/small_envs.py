"""Small environments of different shapes, for checking that the default settings learn."""

import random


class Sorter:
    """Three words in a row, and one score at the end: the observation hides earlier mistakes."""

    KINDS = {  # noqa: RUF012
        "left bin": ["dog", "cat", "horse", "sheep", "mouse", "lion"],
        "right bin": ["apple", "pear", "plum", "grape", "peach", "lemon"],
    }

    def reset(self, *, seed, options):
        rng = random.Random(seed)
        self.words = [
            (kind, rng.choice(self.KINDS[kind])) for kind in rng.choices([*self.KINDS], k=3)
        ]
        self.right = True
        return self.words[0][1], {"system": "Sort each word.", "choices": list(self.KINDS)}

    def step(self, action):
        self.right &= action == self.words.pop(0)[0]
        if self.words:
            return self.words[0][1], 0, False, False, {}
        return "Done.", float(self.right), True, False, {}


class Vault:
    """A fixed code of three moves to be found by trial, with rewards in the hundreds."""

    def reset(self, *, seed, options):
        self.entered = []
        return "Open the vault.", {"choices": ["push", "pull", "turn"]}

    def step(self, action):
        self.entered.append(action)
        done, opened = len(self.entered) == 3, self.entered == ["turn", "push", "pull"]
        return "Click.", 500 * opened - 10, done, False, {}


class Recall:
    """A colour is named, and asked for two turns later: only the history holds the answer."""

    def reset(self, *, seed, options):
        colours = ["red", "green", "blue", "black"]
        self.colour, self.turn = random.Random(seed).choice(colours), 0
        self.questions = [("Wait here.", ["ok"]), ("Pick a door.", colours)]
        return f"You find a {self.colour} key.", {"choices": ["take it", "leave it"]}

    def step(self, action):
        self.turn += 1
        if self.turn == 1:
            self.taken = action == "take it"
        if self.turn < 3:
            question, choices = self.questions[self.turn - 1]
            return question, 0, False, False, {"choices": choices}
        return "Done.", float(self.taken and action == self.colour), True, False, {}
