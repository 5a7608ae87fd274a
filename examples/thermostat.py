"""The smallest useful environment: perstep train --env examples/thermostat.py:Thermostat"""

import random


class Thermostat:
    def reset(self, *, seed, options):
        self.error, self.left = random.Random(seed).choice([-3, -2, -1, 1, 2, 3]), 4
        return self.view(), {"system": "Make the room comfortable.", "choices": ["heat", "cool"]}

    def step(self, action):
        self.error += 1 if action == "heat" else -1
        self.left -= 1
        return self.view(), float(self.error == 0), self.error == 0, self.left == 0, {}

    def view(self):
        return f"The room is at {20 + self.error} degrees. It should be at 20."
