"""The tasks, judges, budget and seeds of search_budget.py, fixed before any search was run.

Each judge is a rule that reads a step and what the policy was shown for it, and nothing else.
"""

import random
import re
from typing import NamedTuple

from perstep.core.episode import Feedback, text_of
from perstep.core.steps import contexts

# The budget is what this many plain episodes of one task cost, at the mean on the tuning seed.
# They are counted as in any search, so a prefix that they share is paid for once.
BUDGET = 8
TUNING_SEED, HELD_OUT_SEED = 100, 0

THINGS = "apples coins books stamps shells cards pens marbles".split()
GAINS = ("You find {} more.", "You buy {} more.", "A friend gives you {}.", "You win {}.")
LOSSES = ("You lose {}.", "You sell {}.", "You give {} away.", "You drop {}.")
EXAMPLE = [
    {"role": "system", "content": "Keep count. Reply with one sum."},
    {"role": "user", "content": "You have 6 eggs. You buy 3 more."},
    {"role": "assistant", "content": "6 + 3 = 9"},
    {"role": "user", "content": "You lose 2."},
    {"role": "assistant", "content": "9 - 2 = 7"},
    {"role": "user", "content": "You find 4 more."},
    {"role": "assistant", "content": "7 + 4 = 11"},
]


class Tally:
    """Keep count through four gains and losses, in free text. Only the last total is marked."""

    defaults = {"max_tokens": 12}  # noqa: RUF012
    side_effects = False

    def reset(self, *, seed, options):
        rng = random.Random(seed)
        self.total, self.events = rng.randint(3, 9), []
        opening = f"You have {self.total} {rng.choice(THINGS)}."
        for _ in range(4):
            change = rng.choice([n for n in range(-5, 6) if n and self.total + n > 0])
            self.events.append(rng.choice(GAINS if change > 0 else LOSSES).format(abs(change)))
            self.total += change
        return [*EXAMPLE, f"{opening} {self.events.pop(0)}"], {}

    def step(self, action):
        if self.events:
            return self.events.pop(0), 0, False, False, {}
        return "Thank you.", float(numbers(action)[-1:] == [self.total]), True, False, {}


def numbers(text):
    return [int(digits) for digits in re.findall(r"[0-9]+", text)]


def sums(episodes):
    """A reply must be one true sum of the count so far and the number just named.

    The rule reads no words, so it cannot tell a gain from a loss, and never knows the total.
    """
    for episode in episodes:
        for step, shown in zip(episode.steps, contexts(episode), strict=True):
            told = [n for message in shown[len(EXAMPLE) :] for n in numbers(text_of(message))]
            yield step, _check_sum(step.text, *told[-2:])


def _check_sum(reply, count, change):
    found = re.fullmatch(r"\s*([0-9]+) *([+-]) *([0-9]+) *= *([0-9]+)\.?\s*", reply)
    if not found:
        return Feedback(source="sums", score=-1, text="Reply with one sum.")
    first, second, result = numbers(reply)
    if first + (second if found[2] == "+" else -second) != result:
        return Feedback(source="sums", score=-1, text="The sum is false.")
    if sorted([first, second]) != sorted([count, change]):
        return Feedback(source="sums", score=-0.5, text=f"Use {count} and {change}.")
    return Feedback(source="sums", score=1)


def moves(episodes):
    """A move onto a hole that was shown is bad, and one in the goal's shown direction is good.

    The rule has no map, and does not read what came of the move.
    """
    for episode in episodes:
        for step, shown in zip(episode.steps, contexts(episode), strict=True):
            holes, _, goal = text_of(shown[-1]).partition("Goal:")
            if step.text in holes:
                yield step, Feedback(source="moves", score=-1, text="That is a hole.")
            else:
                yield step, Feedback(source="moves", score=float(step.text in goal))


class Task(NamedTuple):
    env: object
    judge: object
    aggregate: str  # how an episode's step scores become one, for search and baseline alike
    held_out: int


TASKS = {
    "lake": Task("frozen-lake", moves, "last", 200),  # a fall is always the last step
    "tally": Task(Tally, sums, "mean", 100),
}
