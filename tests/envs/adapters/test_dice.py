import random
import threading

import numpy as np

from perstep.envs.adapters.episode_rng import EpisodeRNG

from helpers import play


def draws():
    return [random.random(), random.gauss(0, 1), np.random.randint(10**9), np.random.sample()]


def seeded_draws():
    random.seed(5)
    np.random.seed(5)
    return draws()


def test_dice_draw_what_the_seeded_global_generators_would():
    assert EpisodeRNG(5).call(draws) == EpisodeRNG(1).call(seeded_draws) == seeded_draws()


def test_a_call_in_progress_disturbs_neither_other_dice_nor_the_user():
    inside, leave, results = threading.Event(), threading.Event(), []
    expected, original = seeded_draws() + draws(), random.random

    def slow():
        first = seeded_draws()
        inside.set()
        leave.wait()
        results.append(first + draws())

    users = seeded_draws()
    thread = threading.Thread(target=EpisodeRNG(0).call, args=[slow], daemon=True)
    thread.start()
    inside.wait()
    other = EpisodeRNG(5)
    results.append(other.call(draws) + other.call(draws))
    results.append(users + draws())
    leave.set()
    thread.join()
    assert results == [expected] * 3
    assert random.random is original


def test_one_episode_that_hangs_is_the_only_one_to_fail():
    def spin():
        while True:
            threading.Event().wait(0.01)

    class Hanging:
        def reset(self, *, seed, options):
            self.work = spin if options["sample"] == 0 else lambda: random.random()
            return "go", {}

        def step(self, action):
            return "end", EpisodeRNG(1).call(self.work), True, False, {}

    episodes = play(Hanging, samples=4, step_timeout=2)
    assert [episode.outcome for episode in episodes] == [None] + [random.Random(1).random()] * 3
