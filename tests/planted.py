"""Logs with a planted rule: a step is wrong if, and only if, it says "hole"."""

import random

from perstep import Episode, Step

WORDS = ["left", "right", "up", "down", "goal", "cat"]


def text(rng, wrong, words=2):
    said = rng.choices(WORDS, k=words)
    if wrong:
        said[rng.randrange(words)] = "hole"
    return " " + " ".join(said)


def step(action, wrong, labelled=True, **keys):
    feedback = [{"source": "label", "kind": "label", "score": -1 if wrong else 1}]
    return Step(action=action, observation="go", feedback=feedback * labelled, **keys)


def log(tasks, samples=4, steps=3, first=0, labelled=True):
    """An episode succeeds if it has no wrong step. Each task opens with its own words."""
    episodes = []
    for task in range(first, first + tasks):
        rng = random.Random(task)
        opening = [{"role": "user", "content": text(rng, False, 3)}]
        for sample in range(samples):
            at = rng.randrange(steps) if sample % 2 else None
            made = [step(text(rng, t == at), t == at, labelled) for t in range(steps)]
            keys = {"task": f"t{task}", "messages": opening, "reference": "no hole"}
            episodes.append(Episode(steps=made, outcome=at is None, **keys))
    return episodes


def corrected(tasks):
    """Each wrong step comes with the least edit that puts it right."""
    episodes = log(tasks)
    for wrong in (s for e in episodes for s in e.steps if "hole" in s.text):
        wrong.feedback[0].edit = wrong.text.replace("hole", "cat")
    return episodes


def wordy(tasks, first=0):
    """Pairs of one step, of any length. Raters prefer the right one, and else the longer."""
    episodes = []
    for task in range(first, first + tasks):
        rng = random.Random(task)
        for _ in range(4):
            wrong, padding = rng.random() < 0.5, rng.randrange(8)
            made = step("." * padding + text(rng, wrong, 1), wrong, labelled=False)
            episodes.append(Episode(task=task, steps=[made], outcome=padding / 10 - wrong))
    return episodes


class FirstWord:
    """Three moves, of which only the first counts: it must be "left"."""

    def reset(self, *, seed, options):
        self.moves = []
        return "one", {"choices": ["left", "right"]}

    def step(self, action):
        self.moves.append(action)
        return "go", 0, len(self.moves) == 3, False, {"outcome": float(self.moves[0] == "left")}
