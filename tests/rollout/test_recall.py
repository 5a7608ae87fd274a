import torch
from safetensors.torch import load_file

import perstep


def train(model_folder, out, **settings):
    given = {"tasks": 1, "samples": 2, "eval_episodes": 2, "max_steps": 3} | settings
    env = {"name": f"{__file__}:Coin"}
    perstep.train(env=env, model=model_folder, method="graph-shared", out=out, **given)
    return perstep.read(out)


class Coin:
    """The episodes of a group all earn the same, so only other updates give a comparison."""

    def reset(self, *, seed, options):
        self.pay = seed % 2
        return "Pick.", {"state": "start", "choices": ["left", "right"]}

    def step(self, action):
        return "Done.", self.pay, True, False, {}


def test_earlier_updates_enter_the_graph_but_not_the_log(model_folder, tmp_path):
    episodes = train(model_folder, tmp_path / "a", updates=4, recall=2, trust=0)
    outcomes = [episode.outcome for episode in episodes]
    assert outcomes == [0, 0, 1, 1, 0, 0, 1, 1]
    credit = [round(episode.steps[0].advantage, 2) for episode in episodes[::2]]
    assert credit == [0, 0.5, -0.33, 0.33]


def test_what_is_recalled_survives_a_resume(model_folder, tmp_path):
    train(model_folder, tmp_path / "whole", updates=3)
    train(model_folder, tmp_path / "broken", updates=2)
    perstep.train(out=tmp_path / "broken", resume=True, updates=3)
    a, b = (
        load_file(tmp_path / run / "adapter/adapter_model.safetensors")
        for run in ("whole", "broken")
    )
    assert all(torch.equal(a[name], b[name]) for name in a)
