from perstep.envs.frozen_lake import FrozenLake

STEPS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}


def start(seed):
    lake = FrozenLake()
    observation, info = lake.reset(seed=seed, options={})
    tiles = {(r, c): tile for r, row in enumerate(info["reference"]) for c, tile in enumerate(row)}
    where = {tile: place for place, tile in tiles.items()}
    return lake, observation, tiles, where["S"], where["G"]


def test_the_text_is_true_to_what_each_move_does():
    for seed in range(30):
        _, observation, _, here, goal = start(seed)
        holes, toward = observation.split("Goal:")
        for move, (down, right) in STEPS.items():
            _, reward, ended, *_ = start(seed)[0].step(move)
            assert (move in holes) == (ended and not reward)
            assert (move in toward) == (
                down * (goal[0] - here[0]) + right * (goal[1] - here[1]) > 0
            )


def test_every_map_can_be_won_and_maps_differ():
    maps = set()
    for seed in range(100):
        lake, _, tiles, here, goal = start(seed)
        routes = {here: []}
        for row, column in (frontier := [here]):
            for move, (down, right) in STEPS.items():
                place = row + down, column + right
                if tiles.get(place, "H") != "H" and place not in routes:
                    routes[place] = [*routes[row, column], move]
                    frontier.append(place)
        rewards = [lake.step(move)[1] for move in routes[goal]]
        assert rewards == [0] * (len(rewards) - 1) + [1]
        assert len(rewards) >= 3
        maps.add("".join(tiles.values()))
    assert len(maps) == 100
