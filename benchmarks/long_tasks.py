"""Tasks of twelve steps or more, small enough to solve exactly. `layout` picks an instance.

Each is an environment, and lists its `transitions`, from which exact values follow.
"""

import random
from collections import deque
from copy import copy

MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}


class Enumerable:
    """Plays by drawing from `rules(state, action)`: (chance, next state, reward, ended)."""

    def reset(self, *, seed, options):
        self.chance = random.Random(f"{seed}/{options.get('sample')}")
        self.state = self.start
        return self.view(self.state), {"choices": self.actions, "state": self.state}

    def step(self, action):
        chances, results = zip(*self.transitions(self.state, action), strict=True)
        [result] = self.chance.choices(results, chances)
        self.state = result[-1]["state"]
        return result

    def fork(self, seed):
        twin = copy(self)
        twin.chance = random.Random(seed)
        return twin

    def transitions(self, state, action):
        known = vars(self).setdefault("known", {})
        if (move := (tuple(state), str(action))) not in known:
            known[move] = [
                (chance, (self.view(after), reward, ended, False, {"state": after}))
                for chance, after, reward, ended in self.rules(*move)
            ]
        return known[move]


class Grid(Enumerable):
    actions = tuple(MOVES)
    start = (0, 0)

    def moved(self, place, action, walls=()):
        after = place[0] + MOVES[action][0], place[1] + MOVES[action][1]
        return after if after not in walls and 0 <= min(after) <= max(after) < self.size else place

    def scatter(self, rng, count, targets):
        """Return tiles to block, such that the targets can still be reached."""
        tiles = [(row, column) for row in range(self.size) for column in range(self.size)]
        while True:
            blocked = rng.sample([t for t in tiles if t not in (*targets, (0, 0))], count)
            seen, queue = {(0, 0)}, deque([(0, 0)])
            while queue:
                place = queue.popleft()
                new = {self.moved(place, action, blocked) for action in MOVES} - seen
                seen |= new
                queue += new
            if seen >= set(targets):
                return blocked


class Lake(Grid):
    """Cross a 6x6 lake with four holes. One move in five slips sideways. One score at the end."""

    size, horizon, goal = 6, 30, (5, 5)
    chances = (0.8, 0.1, 0.1)

    def __init__(self, layout: int = 0):
        self.holes = self.scatter(random.Random(layout), 4, [self.goal])

    def view(self, state):
        return f"row {state[0]} column {state[1]}"

    def rules(self, state, action):
        meant = self.actions.index(action)
        for turn, chance in zip((0, 1, -1), self.chances, strict=True):
            after = self.moved(state, self.actions[(meant + turn) % 4])
            yield chance, after, float(after == self.goal), after in (self.goal, *self.holes)


class KeyDoor(Grid):
    """Fetch the key from one corner of a 5x5 maze, then leave by another. No chance; one score."""

    size, horizon, start = 5, 40, (0, 0, False)

    def __init__(self, layout: int = 0):
        rng = random.Random(layout)
        self.key, self.door = rng.sample([(0, 4), (4, 0), (4, 4)], 2)
        self.walls = self.scatter(rng, 3, [self.key, self.door])

    def view(self, state):
        return f"row {state[0]} column {state[1]} {'with' if state[2] else 'without'} key"

    def rules(self, state, action):
        place = self.moved(state[:2], action, self.walls)
        has_key = state[2] or place == self.key
        out = has_key and place == self.door
        yield 1.0, (*place, has_key), float(out), out


class Inbox(Enumerable):
    """File 20 letters, of 12 kinds, into 4 trays. Each right one pays 1/20. No state recurs."""

    actions = ("red", "green", "blue", "black")
    horizon, kinds, start = 20, 12, (0, 0)

    def __init__(self, layout: int = 0):
        self.trays = random.Random(layout).choices(self.actions, k=self.kinds)

    def view(self, state):
        return f"letter of kind {state[1]}"

    def rules(self, state, action):
        filed, reward = state[0] + 1, (action == self.trays[state[1]]) / self.horizon
        for kind in range(self.kinds):
            yield 1 / self.kinds, (filed, kind), reward, filed == self.horizon

    def reset(self, *, seed, options):
        observation, info = super().reset(seed=seed, options=options)
        self.name = self.chance.random()  # as in a chat, no other episode is ever quite here
        return observation, info | {"state": (*self.state, self.name)}

    def step(self, action):
        *result, info = super().step(action)
        return *result, {"state": (*info["state"], self.name)}


class Sealed(Inbox):
    """The inbox with one score, at the end: no step has a reward, and no state recurs."""

    def reset(self, *, seed, options):
        self.earned = 0.0
        return super().reset(seed=seed, options=options)

    def step(self, action):
        observation, reward, ended, *rest = super().step(action)
        self.earned += reward
        return observation, self.earned * ended, ended, *rest


class Checklist(Inbox):
    """Answer 12 questions, of 12 kinds. Three of the kinds matter, and nothing says which.

    The score is 1 if every question of those kinds was answered rightly, and else 0. Each of them
    is asked once, at a random turn. Nothing shows a mistake, and no state recurs.
    """

    actions = ("yes", "no", "skip")
    horizon, kinds, start = 12, 12, (0, 0, 0, True)  # turn, kind, vital kinds asked, all right

    def __init__(self, layout: int = 0):
        rng = random.Random(layout)
        self.vital = rng.sample(range(1, self.kinds), 3)
        self.answers = rng.choices(self.actions, k=3)

    def view(self, state):
        return f"question of kind {state[1]}"

    def rules(self, state, action):
        turn, kind, asked, is_right = state[:4]
        if kind in self.vital:
            is_right = is_right and action == self.answers[self.vital.index(kind)]
        left = [(bit, k) for bit, k in zip((1, 2, 4), self.vital, strict=True) if not asked & bit]
        others = [k for k in range(self.kinds) if k not in self.vital]
        if not (turns := self.horizon - turn - 1):
            yield 1.0, (turn + 1, kind, asked, is_right), float(is_right), True
            return
        for bit, vital in left:
            yield 1 / turns, (turn + 1, vital, asked | bit, is_right), 0.0, False
        for other in others if turns > len(left) else ():
            chance = (1 - len(left) / turns) / len(others)
            yield chance, (turn + 1, other, asked, is_right), 0.0, False
