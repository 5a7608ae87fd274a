import pytest
import textworld

import perstep
from perstep.envs.adapters.textworld import TextWorld, generated

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def game(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield str(generated(3, 1, 5, 2))


def started(task, **settings):
    env = TextWorld(**settings)
    return env, *env.reset(seed=0, options={"task": task})


@pytest.mark.parametrize("by_seed", [True, False])
def test_the_walkthrough_wins_and_shows_what_the_package_shows(game, by_seed):
    env, observation, info = started(3 if by_seed else {"game": game})
    plain = textworld.start(game, textworld.EnvInfos(admissible_commands=True, objective=True))
    state, rewards = plain.reset(), []
    assert observation.startswith(state.objective)
    for command in info["reference"]:
        assert info["choices"] == state.admissible_commands
        observation, reward, ended, _, info = env.step(command)
        state, score, done = plain.step(command)
        assert all(line in state.feedback for line in observation.splitlines())
        assert (ended, info["outcome"], "RESTART" in observation) == (done, score, False)
        rewards.append(reward)
    assert (rewards, info["success"]) == ([0.5, 0.5], True)


def test_undoing_a_step_costs_what_it_earned_and_returns_to_its_state(game):
    env, _, first = started(game)
    twin, take = env.fork(), first["reference"][0]
    (_, gain, *_, held), (_, loss, *_, back) = map(env.step, [take, take.replace("take", "drop")])
    assert (gain, loss) == (0.5, -0.5)
    assert held["state"] != back["state"] == first["state"] == twin.step("look")[-1]["state"]


@pytest.mark.parametrize(
    "said",
    ["save", "look. script", "look then script", "transcripts", "restart", "", "\\é\0", "x" * 5000],
)
def test_free_text_reaches_no_file_and_changes_nothing(game, said, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env, _, first = started(game, choices=False)
    _, reward, ended, _, info = env.step(said)
    assert (reward, ended, info["state"], list(tmp_path.iterdir())) == (
        0,
        False,
        first["state"],
        [],
    )
    assert env.step(first["reference"][0])[1] == 0.5


def test_free_text_is_one_command_of_the_game_and_none_of_the_interpreter(game):
    env, _, first = started(game, choices=False)
    assert "unlock" in first["system"]
    assert env.step("print_state")[0] == env.step("xqzzy")[0]
    assert env.step("<think>Hm.</think>> " + " then ".join(first["reference"]))[1:3] == (0.5, False)


def test_many_episodes_play_side_by_side(game, model_folder, tmp_path):
    (tmp_path / "games.txt").write_text(game)
    env = {"name": "textworld", "data": tmp_path / "games.txt"}
    episodes = perstep.run(env=env, model=model_folder, samples=12, max_steps=3)
    assert len(episodes) == 12
    assert {e.status for e in episodes} <= {"done", "truncated"}


def test_a_missing_game_is_named_before_a_model_loads(tmp_path):
    (tmp_path / "games.jsonl").write_text('"none.z8"')
    with pytest.raises(perstep.InputError, match=r"none\.z8: a TextWorld game"):
        perstep.run(env={"name": "textworld", "data": tmp_path / "games.jsonl"}, model="./none")
