"""Skills for MiniGrid. They know the whole map, as a robot's own perception might."""

from collections import deque
from collections.abc import Iterator
from typing import Any, TypeAlias

from minigrid.core.actions import Actions
from minigrid.core.constants import DIR_TO_VEC

Cell: TypeAlias = tuple[int, int]

_AHEAD = [(int(x), int(y)) for x, y in DIR_TO_VEC]
_PORTABLE = ("key", "ball", "box")


def go_to(env: Any, thing: str) -> Iterator[int]:
    """Walk up to a thing, or onto the goal."""
    cell = _find(env, thing)
    yield from _route(env, {cell}, thing)
    if env.grid.get(*cell).type == "goal":
        yield Actions.forward


def pick_up(env: Any, thing: str) -> Iterator[int]:
    """Walk up to a thing, and take it."""
    cell = _find(env, thing)
    if env.carrying or not env.grid.get(*cell).can_pickup():
        raise ValueError("your hands are full" if env.carrying else f"the {thing} cannot be moved")
    yield from _route(env, {cell}, thing)
    yield Actions.pickup


def open_door(env: Any, thing: str = "door") -> Iterator[int]:
    """Walk up to a door, and open it."""
    door = env.grid.get(*(cell := _find(env, thing)))
    if door.type != "door" or door.is_open:
        raise ValueError(f"the {thing} is no closed door")
    yield from _route(env, {cell}, thing)
    yield Actions.toggle
    if not door.is_open:
        raise ValueError("the door is locked")


def drop(env: Any) -> Iterator[int]:
    """Put down what you hold, clear of the doors."""
    if not env.carrying:
        raise ValueError("you hold nothing")
    doors = [cell for cell, thing in _things(env).items() if thing.type == "door"]
    barred = {(x + dx, y + dy) for x, y in doors for dx, dy in _AHEAD}
    free = {cell for cell, thing in _cells(env).items() if thing is None}
    yield from _route(env, free - barred, "floor")
    yield Actions.drop


def mission(env: Any) -> str:
    return f"Your mission: {env.mission}."


def describe(observation: Any, env: Any) -> str:
    seen = ", ".join(_state(thing) + _name(thing) for thing in _things(env).values())
    held = f"the {_name(env.carrying)}" if env.carrying else "nothing"
    return f"You hold {held}. You see: {seen or 'nothing'}."


def stages(env: Any) -> list[str]:
    held = [f"holding the {_name(env.carrying)}"] if env.carrying else []
    doors = (thing for thing in _things(env).values() if thing.type == "door")
    return held + [f"the {_name(door)} is open" for door in doors if door.is_open]


def choices(env: Any) -> list[str]:
    skills = {"door": "open_door"} | dict.fromkeys(_PORTABLE, "pick_up")
    named = {_name(thing): thing.type for thing in _things(env).values()}
    calls = [f'{skills[kind]}("{name}")' for name, kind in named.items() if kind in skills]
    return [*(f'go_to("{name}")' for name in named), *calls, "drop()"]


def correct(env: Any, skill: str, arguments: dict[str, Any]) -> str | None:
    """A scripted onlooker, who speaks up at the commonest slips."""
    locked = [t for t in _things(env).values() if t.type == "door" and t.is_locked]
    held = env.carrying and _name(env.carrying)
    if not locked:
        return None
    key = f"{locked[0].color} key"
    if skill == "drop" and held == key:
        return "No, hang on to that key. You still need it."
    if skill == "open_door" and held != key and arguments["thing"] in ("door", _name(locked[0])):
        return f"Wait, that door is locked. Pick up the {key} first."
    if skill == "go_to" and "goal" in arguments["thing"]:
        return f"Not yet. You have to get the {_name(locked[0])} open first."
    return None


def _cells(env: Any) -> dict[Cell, Any]:
    return {(x, y): env.grid.get(x, y) for y in range(env.height) for x in range(env.width)}


def _things(env: Any) -> dict[Cell, Any]:
    kinds = (*_PORTABLE, "door", "goal")
    return {cell: thing for cell, thing in _cells(env).items() if thing and thing.type in kinds}


def _name(thing: Any) -> str:
    return "goal" if thing.type == "goal" else f"{thing.color} {thing.type}"


def _state(thing: Any) -> str:
    if thing.type != "door":
        return ""
    return "open " if thing.is_open else "locked " if thing.is_locked else "closed "


def _find(env: Any, name: str) -> Cell:
    words = set(name.lower().split()) - {"the", "a", "open", "locked", "closed"}
    found = [c for c, thing in _things(env).items() if words and words <= {thing.color, thing.type}]
    if not found:
        raise ValueError(f"there is no {name:.40}")
    return min(found, key=lambda c: abs(c[0] - env.agent_pos[0]) + abs(c[1] - env.agent_pos[1]))


def _route(env: Any, cells: set[Cell], name: str) -> list[int]:
    """Return the fewest moves after which one of these cells lies straight ahead."""
    start = int(env.agent_pos[0]), int(env.agent_pos[1]), env.agent_dir
    routes, queue = {start: list[int]()}, deque([start])
    while queue:
        x, y, facing = pose = queue.popleft()
        if (ahead := (x + _AHEAD[facing][0], y + _AHEAD[facing][1])) in cells:
            return routes[pose]
        moves = {Actions.left: (x, y, (facing - 1) % 4), Actions.right: (x, y, (facing + 1) % 4)}
        thing = env.grid.get(*ahead)
        if thing is None or (thing.can_overlap() and thing.type not in ("lava", "goal")):
            moves[Actions.forward] = (*ahead, facing)
        for move, later in moves.items():
            if later not in routes:
                routes[later] = [*routes[pose], move]
                queue.append(later)
    raise ValueError(f"the way to the {name:.40} is blocked")
