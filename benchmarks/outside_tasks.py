"""MiniGrid's DoorKey and GEM's Sokoban, with one score at the end. `layout` is the game's seed.

Every move is made by the package's own code, once, and is then looked up.
"""

from copy import deepcopy
from functools import cache

from long_tasks import Enumerable


class Borrowed(Enumerable):
    """A game without chance. A state is the number of its picture, in the order of discovery."""

    start = (0,)

    def __init__(self, layout: int = 0):
        self.pictures, self.table = explored(type(self), layout)

    def view(self, state):
        return self.pictures[state[0]]

    def rules(self, state, action):
        after, won = self.table[state[0], action]
        yield 1.0, (after,), float(won), won


@cache
def explored(task, layout):
    """Return every picture that can be reached, and where each move leads and whether it wins."""
    games = [task.game(layout)]
    numbers, table = {task.picture(games[0]): 0}, {}
    for number, game in enumerate(games):
        for action in task.actions:
            won = task.wins(after := deepcopy(game), action)
            if not won and (picture := task.picture(after)) not in numbers:
                numbers[picture] = len(games)
                games.append(after)
            table[number, action] = (number if won else numbers[picture]), won
    return list(numbers), table


class DoorKey(Borrowed):
    """MiniGrid-DoorKey-6x6, seen whole, without the two actions that the task does not use."""

    actions, horizon = ("left", "right", "forward", "pickup", "toggle"), 100

    @staticmethod
    def game(layout):
        from minigrid.envs import DoorKeyEnv

        game = DoorKeyEnv(size=6, max_steps=10_000)
        game.reset(seed=layout)
        return game

    @staticmethod
    def picture(game):
        door = next(thing for thing in game.grid.grid if thing and thing.type == "door")
        column, row = game.agent_pos
        held = "key" if game.carrying else "nothing"
        status = "locked" if door.is_locked else "open" if door.is_open else "closed"
        return f"row {row} column {column} facing {game.agent_dir} holding {held} door {status}"

    @staticmethod
    def wins(game, action):
        return bool(game.step(game.actions[action])[1] > 0)


class Sokoban(Borrowed):
    """GEM's Sokoban in a 6x6 room, with one box and 20 moves."""

    actions, horizon = ("up", "down", "left", "right"), 20

    @staticmethod
    def game(layout):
        from gem.envs.game_env.sokoban import SokobanEnv

        game = SokobanEnv(dim_room=(6, 6), num_boxes=1, max_turns=10_000)
        game.reset(seed=100 * layout)  # it tries the next seeds if one gives no room
        return game

    @staticmethod
    def picture(game):
        return " ".join("".join(map(str, row)) for row in game.room_state)

    @staticmethod
    def wins(game, action):
        return game.step(f"\\boxed{{{action}}}")[2]
