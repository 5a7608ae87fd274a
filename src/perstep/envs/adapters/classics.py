"""Words for the environments that come with Gymnasium."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_STANDS = ("red", "green", "yellow", "blue")


class Classic(NamedTuple):
    """How an environment is told, and whether it is won by ending it, whatever the rewards."""

    goal: str
    actions: list[str]
    describe: Callable[[Any, Any], str]
    won_at_end: bool = False


def _lake(tile: int, env: Any) -> str:
    return _map(np.char.replace(env.desc.astype(str), "S", "F"), tile)


def _cliff(tile: int, env: Any) -> str:
    tiles = np.full(env.shape, ".")
    tiles[-1, 1:] = ["C"] * (env.shape[1] - 2) + ["G"]
    return _map(tiles, tile)


def _map(tiles: Any, tile: int) -> str:
    tiles.flat[tile] = "@"
    return "\n".join(" ".join(row) for row in tiles)


def _taxi(state: int, env: Any) -> str:
    row, column, passenger, destination = env.decode(state)
    city = env.desc.astype(str)
    city[1 + row, 1 + 2 * column] = "@"
    stands = [f"{name} {place}" for name, place in zip(_STANDS, env.locs, strict=True)]
    lines = ["".join(line) for line in city]
    return "\n".join(lines) + (
        f"\nAs (row, column): taxi ({row}, {column}); "
        f"passenger {[*stands, 'in the taxi'][passenger]}; destination {stands[destination]}."
    )


def _blackjack(hand: tuple[int, int, int], env: Any) -> str:
    total, dealer, has_ace = hand
    ace = ", with an ace as 11" if has_ace else ""
    return f"You hold {total}{ace}. The dealer shows {'an ace' if dealer == 1 else dealer}."


def _readings(*names: str) -> Callable[[Any, Any], str]:
    return lambda values, _: ", ".join(f"{n} {v:.3g}" for n, v in zip(names, values, strict=True))


CLASSICS = {  # by the name of Gymnasium's class
    "AcrobotEnv": Classic(
        "Swing the tip of a two-link pendulum above its pivot, by a torque on the middle joint.",
        ["negative", "none", "positive"],
        _readings("cos1", "sin1", "cos2", "sin2", "spin1", "spin2"),
        won_at_end=True,
    ),
    "BlackjackEnv": Classic(
        "Play blackjack: finish above the dealer, without going over 21.",
        ["stick", "hit"],
        _blackjack,
    ),
    "CartPoleEnv": Classic(
        "Push the cart so that its pole stays upright. Positive numbers mean to the right.",
        ["left", "right"],
        _readings("position", "velocity", "angle", "spin"),
    ),
    "CliffWalkingEnv": Classic(
        "You are @. Walk to G in few moves, and keep off the cliff C.",
        ["up", "right", "down", "left"],
        _cliff,
        won_at_end=True,
    ),
    "FrozenLakeEnv": Classic(
        "You are @. Cross the ice F to G, and never step into a hole H.",
        ["left", "down", "right", "up"],
        _lake,
    ),
    "MountainCarEnv": Classic(
        "Drive up to position 0.5, on the right. The engine is weak, so rock back and forth.",
        ["left", "coast", "right"],
        _readings("position", "velocity"),
        won_at_end=True,
    ),
    "TaxiEnv": Classic(
        "You drive the taxi @, and cannot cross a wall |. Take the passenger to the destination.",
        ["south", "north", "east", "west", "pickup", "dropoff"],
        _taxi,
        won_at_end=True,
    ),
}
