"""A shop's refund desk, where a small model often refunds the wrong order.

A customer with three orders complains about two of them, one after the other. A rule plays the
reviewer: it marks each wrong order number, and comments on it. The policy never sees that.
"""

import random
import re

THINGS = "lamp chair book coat plate clock kettle towel radio hat kite mug rug fan pan vase".split()
FAULTS = ["arrived broken", "never came", "is the wrong size", "does not work"]
EXAMPLE = [
    {"role": "system", "content": "You refund orders."},
    {"role": "user", "content": "Order 5: sofa. Order 2: desk. My desk is scratched."},
    {"role": "assistant", "content": "Refunded order 2."},
]


class Refunds:
    defaults = {"max_tokens": 8, "tasks": 8, "eval_episodes": 100}  # noqa: RUF012

    def reset(self, *, seed, options):
        self.rng = rng = random.Random(seed)
        orders = list(zip(rng.sample(range(1, 10), 3), rng.sample(THINGS, 3), strict=True))
        self.faulty, self.right = rng.sample(orders, 2), []
        listed = " ".join(f"Order {number}: {thing}." for number, thing in orders)
        return [*EXAMPLE, f"{listed} {self.complaint()}"], {}

    def complaint(self):
        return f"My {self.faulty[len(self.right)][1]} {self.rng.choice(FAULTS)}."

    def step(self, action):
        number, thing = self.faulty[len(self.right)]
        named, said = re.search(r"\d+", action), []
        self.right.append(re.findall(r"\d+", action) == [str(number)])
        if named and named[0] != str(number):
            comment = f"Wrong order. For the {thing}, you should have refunded order {number}."
            said = [{"source": "reviewer", "score": -1, "text": comment, "span": named.span()}]
        if len(self.right) == 1:
            return self.complaint(), 0, False, False, {"feedback": said}
        return "Thank you.", float(all(self.right)), True, False, {"feedback": said}
