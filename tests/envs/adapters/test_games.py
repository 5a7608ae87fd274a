"""TextArena, GEM and reasoning-gym, in games that download nothing."""

import asyncio
import logging
import random
import re
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import perstep
from perstep import InputError
from perstep.core.episode import text_of
from perstep.envs.adapters import gem, textarena
from perstep.envs.adapters.gem import Gem
from perstep.envs.adapters.reasoning_gym import ReasoningGym
from perstep.envs.adapters.textarena import TextArena
from perstep.rollout.environment import Guarded
from perstep.rollout.restore import replay
from perstep.rollout.tasks import Task

from helpers import Repeater, play
from players import rollouts_in, roots

pytestmark = pytest.mark.slow

DIRECTIONS = ["up", "down", "left", "right"]
TILES = [
    (partial(TextArena, "2048-v0"), [f"[{move}]" for move in DIRECTIONS]),
    (partial(Gem, "game:Game2048-v0-easy"), [f"\\boxed{{{move}}}" for move in DIRECTIONS]),
]


class Among:
    """Picks any of the choices, or without them any of its own moves."""

    def __init__(self, moves=()):
        self.moves = moves

    @contextmanager
    def conversation(self, seed, past=()):
        rng = random.Random(seed)

        async def act(messages, tools, choices):
            return perstep.Step(action=rng.choice(choices or self.moves))

        yield act


def seen(episode):
    return [text_of(episode.messages), *(text_of(step.observation) for step in episode.steps)]


def now(result):
    return asyncio.run(result) if asyncio.iscoroutine(result) else result


def first_move(view):
    return re.findall(r"Available Moves: '(\[\d\])'", view)[-1]


@pytest.mark.parametrize(
    ("id_", "moves", "opponent"),
    [
        ("2048-v0-3x3", DIRECTIONS, None),
        ("Sokoban-v0", DIRECTIONS, None),
        ("GuessTheNumber-v0", [f"[{n}]" for n in range(25)], None),
        ("TicTacToe-v0", (), first_move),
    ],
)
def test_textarena_episodes_equal_those_played_directly(id_, moves, opponent):
    import textarena as package

    make = partial(TextArena, id_, opponent=opponent)
    for episode in roots(rollouts_in(make, Among(moves), max_steps=20), tasks=6):
        env, me, done = package.make(id_), episode.meta["player"], False
        env.reset(num_players=2 if opponent else 1, seed=episode.seed)
        actions = [step.text for step in episode.steps]
        while not done and (actions or env.state.current_player_id != me):
            player, view = env.get_observation()
            done, _ = env.step(actions.pop(0) if player == me else opponent(view))
        env.state.current_player_id = me
        own_words = rf"\[{env.state.role_mapping[me]}\] \S+"
        direct, ours = env.get_observation()[1], " ".join(seen(episode))
        assert re.sub(own_words, "", ours).split() == re.sub(own_words, "", direct).split()
        assert (actions, episode.status == "done") == ([], done)
        while not done:  # a game that a limit ended is given up, by moves that it refuses
            done, _ = env.step("")
        assert episode.score == env.close()[0][me]


@pytest.mark.parametrize(
    ("id_", "moves"),
    [
        ("game:Game2048-v0-easy", DIRECTIONS),
        ("game:Sokoban-v0-easy", DIRECTIONS),
        ("game:GuessTheNumber-v0-random", range(12)),
    ],
)
def test_gem_episodes_equal_those_played_directly(id_, moves):
    policy = Among([f"\\boxed{{{move}}}" for move in moves])
    for episode in roots(rollouts_in(partial(Gem, id_), policy, max_steps=20), tasks=4):
        env = gem._registration().make(id_)
        first, info = env.reset(seed=episode.seed)
        steps = [env.step(step.text) for step in episode.steps]
        direct = [first + " " + info["suffix"]]
        direct += [o + " " + ("" if end or cut else i["suffix"]) for o, _, end, cut, i in steps]
        assert list(map(str.split, seen(episode))) == list(map(str.split, direct))
        assert episode.score == pytest.approx(sum(step[1] for step in steps))


@pytest.mark.parametrize(("make", "moves"), TILES)
def test_interleaved_episodes_equal_lone_ones_and_replay_and_leave_the_globals(make, moves):
    def collected(concurrency):
        rollouts = rollouts_in(make, Among(moves), max_steps=8, concurrency=concurrency)
        return roots(rollouts, tasks=2, samples=4)

    async def again(episode):
        async with Guarded(make, 60) as env:
            return len(await replay(episode, 3, Task(episode.task, episode.seed), env))

    async def all_again():
        return await asyncio.gather(*map(again, episodes))

    before = random.getstate(), str(np.random.get_state()), list(logging.root.handlers)
    episodes = collected(8)
    assert episodes == collected(1)
    assert asyncio.run(all_again()) == [4] * 8
    assert (random.getstate(), str(np.random.get_state()), logging.root.handlers) == before


@pytest.mark.parametrize(("make", "moves"), TILES)
def test_forks_and_samples_share_the_start_and_have_their_own_luck(make, moves):
    def start(sample):
        return (env := make()), now(env.reset(seed=1, options={"sample": sample}))[1]["state"]

    def end(env):
        return [now(env.step(move)) for move in moves][-1][4]["state"]

    (env, first), (other, second) = start(0), start(1)
    forks = [end(env.fork(seed)) for seed in (5, 5, 6)]
    assert first == second
    assert forks[0] == forks[1] != forks[2]
    assert end(env) == end(start(0)[0]) != end(other)


@pytest.mark.parametrize(
    ("make", "form"),
    [
        (partial(TextArena, "GuessTheNumber-v0"), "[{}]"),
        (partial(Gem, "game:GuessTheNumber-v0-easy", {"max_turns": 1}), "\\boxed{{{}}}"),
    ],
)
def test_the_reference_wins_and_a_near_miss_does_not(make, form):
    [first] = play(make, Repeater("no idea"))
    secret = int(first.reference["answer"])
    [won], [near] = (play(make, Repeater(form.format(n))) for n in (secret, secret - 1))
    assert (first.success, won.success, won.outcome, won.status) == (False, True, 1, "done")
    assert (near.success, 0.8 < near.outcome < 1) == (False, True)


def test_two_orders_of_the_same_moves_reach_one_state_unless_the_opponent_reads_them(monkeypatch):
    def state(*moves, opponent="random"):
        env = TextArena("TicTacToe-v0", opponent=opponent, player=0)
        now(env.reset(seed=0, options={}))
        return [now(env.step(move)) for move in moves][-1][4]["state"]

    assert state("[4]", "[8]", opponent=first_move) != state("[8]", "[4]", opponent=first_move)
    monkeypatch.setattr(textarena, "random_move", first_move)
    assert state("[4]", "[8]") == state("[8]", "[4]") != state("[8]", "[5]")


def test_a_game_that_a_limit_ends_is_given_up():
    make = partial(TextArena, "TicTacToe-v0", opponent="random", player=0)
    [stalled] = play(make, Repeater("[4]"), max_steps=1)
    assert (stalled.status, stalled.outcome) == ("truncated", -1)
    alone = partial(TextArena, "GuessTheNumber-v0")
    [cut_short], [forfeited] = (play(alone, Repeater("no idea"), max_steps=n) for n in (1, 9))
    assert (cut_short.status, cut_short.outcome) == ("truncated", forfeited.outcome)


def test_a_thought_is_no_move_and_the_opponent_does_not_see_it():
    def opponent(view):
        views.append(view)
        return first_move(view)

    views = []
    env = TextArena("TicTacToe-v0", opponent=opponent, player=0, choices=False)
    now(env.reset(seed=0, options={}))
    now(env.step("<think>Perhaps [8].</think>[4]"))
    assert "in cell 4" in views[0]
    assert "Perhaps" not in views[0]


def test_a_model_is_an_opponent_and_its_forfeit_is_marked(monkeypatch):
    class Rambler(perstep.Model):
        async def generate(self, request):
            asked.append((request.messages[0]["content"], request.choices))
            return perstep.Step(action="Available Moves: [99]")

    asked = []
    monkeypatch.setattr(textarena, "open_model", lambda name: Rambler())
    make = partial(TextArena, "TicTacToe-v0", opponent_model="m", player=0)
    [episode] = play(make, Repeater("[0]"))
    assert (episode.outcome, episode.steps[0].meta["opponent_forfeited"]) == (1, True)
    assert "You are Player 1" in asked[0][0]
    assert asked[0][1] == [f"[{n}]" for n in range(1, 9)]


def test_invalid_moves_lose_but_a_broken_opponent_fails_the_episode():
    [lost] = play(partial(TextArena, "TicTacToe-v0", opponent="random"), Repeater("[9]"))
    assert (lost.outcome, [step.meta["valid"] for step in lost.steps]) == (-1, [False, False])

    def opponent(view):
        return None if "symbol (O) in cell 0" in view else first_move(view)

    make = partial(TextArena, "TicTacToe-v0", opponent=opponent, player=0)
    episodes = roots(rollouts_in(make, Among()), samples=20)
    failed = [episode for episode in episodes if episode.status == "failed"]
    assert {(e.score, "must return its move" in e.reason) for e in failed} == {(None, True)}


@pytest.mark.parametrize(
    "id_", "countdown leg_counting pool_matrix n_queens simple_integration spiral_matrix".split()
)
def test_reasoning_gym_asks_and_scores_as_the_package_does(id_):
    import reasoning_gym

    for seed in range(3):
        tasks = reasoning_gym.create_dataset(id_, size=1, seed=seed)
        item, env = tasks[0], ReasoningGym(id_)
        question, info = env.reset(seed=seed, options={})
        assert (question, info["reference"]["answer"]) == (item["question"], item["answer"])
        for answer in (item["answer"].strip(), "3", "[1, 2]", "no idea"):
            outcome = env.fork().step(f"So: <answer>{answer}</answer>")[4]["outcome"]
            assert outcome == tasks.score_answer(answer, item)


def test_an_answer_that_trips_a_scorer_is_wrong_but_a_broken_scorer_is_a_fault():
    env = ReasoningGym("prime_factorization")
    env.reset(seed=0, options={})
    assert env.step("no idea")[4]["outcome"] == 0
    env._tasks.score_answer = lambda answer, entry: 1 / 0
    with pytest.raises(ZeroDivisionError):
        env.step("2")


@pytest.mark.parametrize("id_", ["countdown", "n_queens", "string_insertion", "simple_integration"])
def test_an_answer_is_never_run_as_code(id_, tmp_path):
    env = ReasoningGym(id_)
    env.reset(seed=0, options={})
    for answer in (f"open({str(tmp_path / 'made')!r}, 'w')", "9**9**9", "-" * 10**5 + "1"):
        info = env.fork().step(answer)[4]
        assert (info["valid"], info["outcome"] < 0.1) == (False, True)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (partial(TextArena, "TicTacToe"), "Did you mean 'TicTacToe-v0'"),
        (partial(TextArena, "TicTacToe-v0"), "cannot be played without env.opponent"),
        (partial(TextArena, "QuantumTicTacToe-v0"), "it is for 2 players"),
        (partial(TextArena, "TicTacToe-v0-raw"), "use TicTacToe-v0$"),
        (partial(TextArena, "2048-v0", opponent="random"), "cannot be played with an opponent"),
        (partial(TextArena, "2048-v0", player=1), "env.player=1 needs env.opponent"),
        (partial(TextArena, "Nim-v0", opponent="random"), "lists no moves"),
        (partial(TextArena, "2048-v0", {"size": 3}), "unexpected keyword argument 'size'"),
        (partial(Gem, "game:Sudoku-easy"), "Did you mean 'game:Sudoku-v0-easy'"),
        (partial(Gem, "math:GSM8K"), "use --env math --set env.data="),
        (partial(Gem, "rg:countdown"), "use --env reasoning-gym --set env.id=countdown"),
        (partial(ReasoningGym, "count_down"), "Did you mean 'countdown'"),
        (partial(ReasoningGym, "countdown", {"min_numbers": 0}), "min_numbers must be"),
    ],
)
def test_bad_settings_are_refused_before_a_run(make, cause):
    with pytest.raises(InputError, match=cause):
        make().preflight([])


def test_tasks_that_would_be_ignored_are_refused():
    with pytest.raises(InputError, match=r"cannot use env\.data"):
        Gem("game:Sudoku-v0-easy").preflight([{"question": "?"}])
