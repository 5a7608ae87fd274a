"""The task on which words are compared with rewards: three calls, each for one of eight desks.

Which of twelve topics goes to which desk is drawn for each layout, so it has to be learned. Every
step earns its own reward, which is the most that numbers can tell. A wrong step also gets a comment
that names the right desk. The policy never sees a comment.
"""

import random

DESKS = "red blue green yellow black white brown pink".split()
TOPICS = "bills parcels refunds passwords repairs jobs prices keys tickets loans phones tax".split()
CALLERS = "Ada Ben Cleo Dev Elsa Finn Gita Hugo Ines Jon Kira Leo Mona Nils Omar Pia".split()
SYSTEM = "Name the desk that takes each call."
CALLS = 3


def call(caller, topic):
    return f"{caller} calls about {topic} ."


def comment(topic, desk):
    return f"That was the wrong desk . For {topic} the answer is {desk} ."


class Switchboard:
    def __init__(self, layout: int = 0):
        rng = random.Random(layout)
        desks = rng.sample(DESKS * 2, len(TOPICS))
        self.desks = dict(zip(TOPICS, desks, strict=True))
        kept_out = {topic: rng.sample(CALLERS, 3) for topic in TOPICS}
        self.held_out = [(caller, t) for t in TOPICS for caller in kept_out[t]]
        self.training = [(c, t) for t in TOPICS for c in CALLERS if c not in kept_out[t]]

    def reset(self, *, seed, options):
        self.waiting, self.right = random.Random(seed).sample(self.training, CALLS), 0
        return call(*self.waiting[0]), {"system": SYSTEM, "choices": DESKS}

    def step(self, action):
        topic = self.waiting.pop(0)[1]
        is_right = action == self.desks[topic]
        self.right += is_right
        said = (
            [] if is_right else [{"source": "manager", "text": comment(topic, self.desks[topic])}]
        )
        if self.waiting:
            return call(*self.waiting[0]), is_right / CALLS, False, False, {"feedback": said}
        return (
            "Done .",
            is_right / CALLS,
            True,
            False,
            {"feedback": said, "success": self.right == CALLS},
        )
