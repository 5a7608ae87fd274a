"""A walk past three signs, whose colours tell the way by a rule that nobody states.

    perstep train --env examples/signposts.py:Signposts --out runs/signs

The words are the same at every junction, so a policy that does not look can only guess.
"""

import random
from typing import ClassVar

from PIL import Image, ImageDraw

WAYS = {"red": "Left", "green": "Ahead", "blue": "Right"}
HUES = {"red": 0, "green": 125, "blue": 225}
JUNCTIONS = 3


class Signposts:
    """A right turn earns a third, and a wrong one ends the walk. `blank` hides the signs."""

    defaults: ClassVar = {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "history": 0,
        "tasks": 4,
        "samples": 8,
        "updates": 18,
        "learning_rate": 2e-4,
        "epochs": 3,  # an image costs far more to encode than to learn from again
        "clip_low": 0.5,
        "clip_high": 0.6,
        "eval_episodes": 24,
    }

    def __init__(self, blank: bool = False):
        self.blank = blank

    def reset(self, *, seed, options):
        self.random, self.passed = random.Random(seed), 0
        return self.next_sign(), {"choices": [f" {way}" for way in WAYS.values()], "state": 0}

    def step(self, action):
        is_right = action.strip() == WAYS[self.colour]
        self.passed += is_right
        is_over = not is_right or self.passed == JUNCTIONS
        seen = self.next_sign() if not is_over else "You are home." if is_right else "You are lost."
        return seen, 0.0, is_over, False, {"outcome": self.passed / JUNCTIONS, "state": self.passed}

    def next_sign(self):
        """No two signs are alike: shape, place, size, angle, shade and sky all vary."""
        draw = self.random.randint
        self.colour = self.random.choice(list(WAYS))
        paint = (
            f"hsl({(HUES[self.colour] + draw(-12, 12)) % 360}, {draw(70, 100)}%, {draw(35, 55)}%)"
        )
        x, y, radius = draw(70, 186), draw(60, 130), draw(32, 56)
        picture = Image.new("RGB", (256, 256), f"hsl(40, {draw(0, 25)}%, {draw(80, 96)}%)")
        pen = ImageDraw.Draw(picture)
        pen.line([x, y, x, 256], "gray", 8)
        pen.regular_polygon((x, y, radius), self.random.choice([3, 4, 6, 8]), draw(0, 90), paint)
        return [Image.new("RGB", (256, 256), "white") if self.blank else picture, "Which way?"]
