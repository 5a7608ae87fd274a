"""Skills, programs, corrections, stages and memory, on real MiniGrid and Gymnasium."""

from functools import partial

import gymnasium
import pytest
from PIL.Image import Image

import perstep
from perstep.core import media
from perstep.core.episode import text_of
from perstep.envs.adapters.gymnasium import Gymnasium
from perstep.envs.control.env import Control

from sandboxes import needs_bubblewrap, played, started

DoorKey = partial(Control, "MiniGrid-DoorKey-6x6-v0")
PLAN = ['pick_up("the yellow key")', "open_door()", 'go_to("goal")']
UNLOCK = "def unlock():\n    pick_up('key')\n    open_door()"


@pytest.mark.parametrize("seed", range(8))
def test_three_skills_solve_any_layout_and_each_stage_pays_once(seed):
    (env := DoorKey()).reset(seed=seed, options={})
    results = [env.step(call) for call in PLAN]
    assert results[0][0].startswith("Done. Reached: holding the yellow key.\nYou hold the yellow")
    assert [result[1] for result in results[:2]] == pytest.approx([0.1, 0.1])
    assert (results[2][1] > 0.9, results[2][2], results[2][4]["success"]) == (True, True, True)


def test_a_stage_cannot_be_earned_twice():
    env = started(DoorKey(corrections="none"), None)
    assert [env.step(call)[1] for call in (PLAN[0], "drop()", PLAN[0])] == [0.1, 0, 0]


@pytest.mark.parametrize(
    ("corrections", "told", "kept"),
    [
        ("told", "Pick up the yellow key first", 1),
        ("kept", "is locked", 1),
        ("none", "is locked", 0),
    ],
)
def test_a_correction_is_told_or_only_kept(corrections, told, kept):
    [episode] = played(partial(DoorKey, corrections=corrections), None, "open_door()", *PLAN)
    first = episode.steps[0]
    assert told in text_of(first.observation)
    assert ("person" in text_of(first.observation)) == (corrections == "told")
    assert [(f.source, f.score) for f in first.feedback] == [("correction", -1)] * kept
    assert episode.success


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ("fly()", "reply with a call"),
        ('go_to("moon")', "there is no moon"),
        ('go_to("goal")', "is blocked"),
        ("drop(1)", "use it as drop()"),
    ],
)
def test_a_skill_that_fails_says_why(reply, cause):
    seen, reward, ended, _, info = started(DoorKey(corrections="none"), None).step(reply)
    assert (cause in seen, reward, ended, info["valid"]) == (True, 0, False, False)


def test_the_scene_can_be_a_picture():
    env = DoorKey(sees="picture")
    [before], _ = env.reset(seed=0, options={})
    (_, after), *_ = env.step(PLAN[0])
    assert isinstance(before, Image)
    assert before.size == (192, 192)
    assert after != before


def test_without_skills_it_acts_as_gymnasium_does():
    stock = gymnasium.make("Pendulum-v1")
    stock.reset(seed=0)
    wanted = sum(stock.step([1.5])[1] for _ in range(3))
    env = started(Control("Pendulum-v1"), None)
    assert env.step("act([1.5], repeat=3)")[1] == pytest.approx(wanted)
    assert "must lie in Box" in env.step("act([9.0])")[0]


def test_the_episodes_of_a_group_have_their_own_luck():
    def walk(make, action, sample):
        (env := make("CliffWalkingSlippery-v1")).reset(seed=0, options={"sample": sample})
        return tuple(env.step(action)[1] for _ in range(20))

    walks = [walk(Control, "act(1)", sample) for sample in range(3)]
    assert walks == [walk(Gymnasium, "right", sample) for sample in range(3)]
    assert len(set(walks)) == 3


def test_a_users_skill_can_watch_the_simulator_as_it_goes(tmp_path):
    (skills := tmp_path / "pole.py").write_text(
        "def balance(env, moves: int):\n"
        "    for _ in range(moves):\n"
        "        yield int(env.state[2] + env.state[3] > 0)\n"
        "    return 'steady'\n"
    )
    seen, reward, *_ = started(Control("CartPole-v1", skills=str(skills)), None).step("balance(90)")
    assert (seen.partition("\n")[0], reward) == ("Done: steady", 90)


@needs_bubblewrap
def test_a_program_calls_skills_and_handles_their_failures():
    code = "try:\n    open_door()\nexcept RuntimeError as e:\n    print(e)\n    pick_up('key')"
    env = started(DoorKey(acts="code"), None)
    seen, reward, _, _, info = env.step(f"Here:\n```python\n{code}\n```")
    assert (seen.count("a person stops you"), reward, len(info["feedback"])) == (1, 0.1, 1)
    assert "Line 2: RuntimeError: go_to failed: there is no moon" in env.step("1\ngo_to('moon')")[0]
    assert "limit of 40 calls" in env.step("while True:\n    go_to('door')")[0]
    assert env.step("open_door()\ngo_to('goal')\nprint(1 / 0)")[4]["success"]


@needs_bubblewrap
def test_a_program_cannot_read_the_machine(tmp_path):
    (file := tmp_path / "secret").write_text("hidden")
    seen = started(DoorKey(acts="code"), None).step(f"print(open('{file}').read())")[0]
    assert "FileNotFoundError" in seen


@needs_bubblewrap
def test_functions_that_succeeded_and_corrections_are_remembered(tmp_path):
    coded = partial(DoorKey, acts="code", sees="both")
    won = played(coded, None, "open_door()", f"{UNLOCK}\nunlock()", "go_to('goal')")
    lost = played(coded, None, "def idle():\n    pass", max_steps=1)
    perstep.write(won + lost, log := tmp_path / "log.jsonl")
    [episode] = played(partial(coded, memory=log), None, "unlock()\ngo_to('goal')")
    system = episode.messages[0]["content"]
    assert (episode.success, len(episode.steps)) == (True, 1)
    assert (UNLOCK in system, "idle" in system, "yellow key first" in system) == (True, False, True)
    assert len(list(media.images_in(*episode.messages))) == 1


def test_the_state_tells_a_detour_which_lowers_the_final_reward():
    def state_and_prize(*calls):
        env = started(DoorKey(corrections="none"), None)
        state = [env.step(call) for call in calls][-1][4]["state"]
        return state, [env.step(call) for call in PLAN[1:]][-1][1]

    direct, detour = state_and_prize(PLAN[0]), state_and_prize(PLAN[0], "drop()", PLAN[0])
    assert direct == state_and_prize("fly()", 'go_to("key")', PLAN[0])
    assert (direct[0] != detour[0], direct[1] > detour[1]) == (True, True)


def test_moves_that_are_left_unmade_still_cost():
    [idle] = played(partial(Control, "MountainCar-v0"), None, "fly()", max_steps=1)
    [brief] = played(partial(Control, "MountainCar-v0"), None, "act(0, repeat=3)", max_steps=1)
    assert (idle.score, brief.score) == (-200, -200)


def test_dense_rewards_define_no_success_but_stages_leave_it_defined():
    [swung] = played(partial(Control, "Pendulum-v1"), None, "act([1.0], repeat=200)")
    [halfway] = played(DoorKey, None, PLAN[0], max_steps=1)
    assert (swung.success, halfway.success, halfway.score) == (None, False, 0.1)
