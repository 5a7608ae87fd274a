"""What a run prints where its environment defines no success."""

from pathlib import Path

DENSE = """
class Quarters:
    def reset(self, *, seed, options):
        self.left = 4
        return "go", {"choices": ["left"]}

    def step(self, action):
        self.left -= 1
        return "go", 0.25, not self.left, False, {}
"""


def test_the_return_leads_in_training_and_in_play(cli, model_folder, picture):
    Path("dense.py").write_text(DENSE)
    given = f"--env dense.py:Quarters --model {model_folder}"
    few = "--updates 1 --set tasks=1 --set eval_episodes=2 --out run"
    status, out, progress = cli(f"train {given} {few}")
    assert (status, "success" in (out + progress).lower()) == (1, False)
    assert "no weight moved" in progress
    assert "before training: held-out return 1.000" in progress
    assert "update 1/1  return  1.000" in progress
    assert "Mean return on 2 held-out episodes" in out
    assert Path("run/curve.png").exists()
    assert "\nmean return 1.000" in cli(f"run {given} --tasks 1")[1]
