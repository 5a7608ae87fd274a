"""The environment in which a memory is written for a frozen player."""

from functools import partial

import perstep
from perstep.core.episode import text_of
from perstep.envs.memory_writer import MemoryWriter
from perstep.trainer.run_folder import RunFolder

from helpers import ROOT, play, scripted
from searching import Writer


class Paper:
    """Two rounds against an opponent who always shows rock. A win pays 1, and so does two."""

    def reset(self, *, seed, options):
        self.wins, self.left = 0, 2
        return f"Deal {seed}.", {"system": "Play.", "choices": ["rock", "paper"]}

    def step(self, action):
        self.wins, self.left = self.wins + (action == "paper"), self.left - 1
        info = {} if self.left else {"outcome": float(self.wins == 2)}
        return "They showed rock.", float(action == "paper"), not self.left, False, info


def obedient(monkeypatch):
    player = Writer(lambda prompt, _: "paper" if "paper" in text_of(prompt.messages[0]) else "rock")
    monkeypatch.setattr("perstep.envs.memory_writer.open_model", lambda _: player)
    return player


def test_each_memory_earns_the_next_game_and_replaces_the_last(monkeypatch):
    player, writer = obedient(monkeypatch), Writer(["Show paper.", "Who knows?", "paper!"])
    [episode] = play(partial(MemoryWriter, Paper, "player", memories=3), writer)
    assert [step.reward for step in episode.steps] == [3, 0, 3]
    assert (episode.outcome, episode.success) == (0, True)
    assert player.prompts[0].messages[0]["content"] == "Play."
    assert "Show paper." not in text_of(player.prompts[4].messages)
    first, second, third = (text_of(prompt.messages) for prompt in writer.prompts)
    assert "assistant: rock" in first
    assert "Show paper." in second
    assert "scored 3" in second
    assert "Show paper." not in third


def test_a_group_shares_its_deals_and_each_game_has_another(monkeypatch):
    player = obedient(monkeypatch)
    play(partial(MemoryWriter, Paper, "player", memories=1), Writer(lambda *_: "Hm."), samples=2)
    assert len({text_of(prompt.messages[1]) for prompt in player.prompts}) == 2


def test_a_last_reward_that_stands_for_the_outcome_counts_once(monkeypatch):
    obedient(monkeypatch)
    game = scripted(("Go.", {}), ("On.", -0.25, False, False, {}), ("End.", 1.0, True, False, {}))
    [episode] = play(partial(MemoryWriter, game, "player", memories=1))
    assert (episode.steps[0].reward, episode.success) == (0.75, True)


def test_memopilot_trains_the_writer_for_a_real_player(model_folder, tmp_path):
    game = {"inner": f"{ROOT}/tests/envs/test_memory_writer.py:Paper", "player": model_folder}
    env = {"name": MemoryWriter, "memories": 2, "memory_tokens": 4} | game
    few = {"updates": 1, "tasks": 1, "samples": 2, "eval_episodes": 1}
    run = perstep.train(env=env, model=model_folder, method="memopilot", out=tmp_path / "r", **few)
    episodes = perstep.read(RunFolder(run.out).episodes(1))
    assert [len(episode.steps) for episode in episodes] == [2, 2]
    assert all(len(s.tokens.action) <= 4 and s.advantage is not None for s in episodes[0].steps)
