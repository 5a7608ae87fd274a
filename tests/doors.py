"""A task that a prompt can solve, a policy that obeys its prompt, and a rewriter that reads."""

import re
from contextlib import contextmanager

import perstep
from perstep.core.episode import text_of

COLOURS = ("red", "green", "blue")
TOOL = {"type": "function", "function": {"name": "knock", "description": "Knocks."}}


class Doors:
    """The right action is `open COLOUR`, which only the step's feedback tells."""

    def __init__(self, scored: bool = True, picture: bool = False):
        self.scored, self.picture = scored, picture

    def reset(self, *, seed, options):
        name = (options["task"] or {}).get("name", seed)
        self.colour = COLOURS[seed % 3]
        said = [{"type": "text", "text": f"Door #{name}# is {self.colour}."}]
        said += [{"type": "image_url", "image_url": {"url": "data:door"}}] * self.picture
        info = {"system": "Get in.", "tools": [TOOL], "reference": "SECRET"}
        return {"role": "user", "content": said}, info

    def step(self, action):
        won = action == f"open {self.colour}"
        info = {} if won else {"feedback": f"Say open {self.colour}."}
        return (
            "Thanks!" if won else "That's wrong.",
            won if self.scored else None,
            True,
            False,
            info,
        )


def obey(messages, tools=()):
    told = text_of(messages[0]) + str(tools)
    right = "open " + re.search(r"is (\w+)\.", text_of(messages[-1]))[1]
    return right if right in told else "wait"


class Obedient:
    def __init__(self, decide=obey):
        self.decide, self.shown = decide, []

    @contextmanager
    def conversation(self, seed, past=()):
        async def act(messages, tools, choices):
            self.shown.append(text_of(messages))
            return perstep.Step(action=self.decide(messages, tools))

        yield act


def advise(prompt, _seed=0):
    """Repeat, a line each, all the advice that a prompt holds."""
    found = sorted(set(re.findall(r"open (?:red|green|blue)", prompt)))
    return "\n".join(f"Say {advice}." for advice in found)


def prefers_success(a, b):
    wins = [text_of(episode.steps[0].observation) == "Thanks!" for episode in (a, b)]
    return None if wins[0] == wins[1] else (a, b)[wins[1]]
