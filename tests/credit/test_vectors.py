"""The authors' numbers, through the public function and with their episodes as they are."""

import json
import shlex

import pytest

import perstep
from perstep.pipeline.recipe_files import find

from helpers import near, vectors

KEEP = {"singleton": "keep"}

# Each file's method, and the settings that switch the authors' faults back on.
FILES = {
    "a2tgpo": ("a2tgpo", {}),
    "a3": ("a3", {}),
    "at2po": ("at2po", {}),
    "bilevel_gae": ("bilevel-gae", {}),
    "ctc_grpo": ("ctc-grpo", KEEP),
    "dr_grpo": ("dr-grpo", {}),
    "gae_token": ("gae-token", {}),
    "gae_turn": ("gae-turn", {}),
    "gigpo": ("gigpo", KEEP),
    "gigpo_options": ("gigpo", KEEP),
    "grpo": ("grpo", KEEP),
    "igpo": ("igpo", {}),
    "istar": ("istar", KEEP | {"step_pool": "first"}),
    "matchtir": ("matchtir", KEEP | {"signal": "reward"}),
    "mt_grpo": ("mt-grpo", {}),
    "prime": ("prime", {}),
    "reinforce_pp": ("reinforce++", {}),
    "reinforce_pp_baseline": ("reinforce++-baseline", KEEP | {"episode_stats": "tokens"}),
    "rloo": ("rloo", KEEP),
    "siop": ("siop", {}),
    "vineppo": ("vineppo", {}),
}
IN_META = {
    "expected_clip_scale": "clip_scale",
    "expected_returns": "value_target",
    "expected_rewards": "shaped_reward",
}


def read(episodes, field):
    return [[field(step) for step in episode.steps] for episode in episodes]


@pytest.mark.parametrize("name", FILES)
def test_the_authors_numbers(name):
    method, faults = FILES[name]
    cases = vectors(f"credit/{name}")
    assert len(cases) >= 4
    assert find(method).fidelity == "checked"
    for case in cases:
        got = perstep.assign_credit(case["episodes"], method, **case["params"], **faults)
        assert read(got, lambda step: step.advantage) == near(case["expected"], 1e-5), case["name"]
        if "expected_tokens" in case:
            tokens = read(got, lambda step: step.meta["token_advantages"])
            assert tokens == [near(steps, 1e-5) for steps in case["expected_tokens"]]
        for key in IN_META.keys() & case.keys() if name != "prime" else ():
            kept = read(got, lambda step, key=key: step.meta[IN_META[key]])
            assert kept == near(case[key], 1e-5), (case["name"], key)


@pytest.mark.parametrize("name", FILES)
def test_the_same_from_the_shell_under_the_files_name(name, cli, tmp_path):
    case = vectors(f"credit/{name}")[-1]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, case["episodes"])))
    pairs = (f"{k}={json.dumps(v)}" for k, v in (case["params"] | FILES[name][1]).items())
    sets = " ".join(f"--set {shlex.quote(pair)}" for pair in pairs)
    status, _, err = cli(f"credit in.jsonl --method {name.removesuffix('_options')} {sets} --out o")
    assert status == 0, err
    assert read(perstep.read("o"), lambda step: step.advantage) == near(case["expected"], 1e-5)


def test_primes_returns_before_whitening():
    for case in vectors("credit/prime"):
        got = perstep.assign_credit(case["episodes"], "prime", **case["params"], whiten=False)
        assert read(got, lambda step: step.advantage) == near(case["expected_returns"], 1e-5)


def test_a3_derives_the_authors_signatures_from_the_commands():
    for case in vectors("credit/a3"):
        for step in (step for episode in case["episodes"] for step in episode["steps"]):
            del step["signature"]
            step["action"] = f"Next:\n```bash\n{step.pop('command')}\n```"
        got = perstep.assign_credit(case["episodes"], "a3")
        assert read(got, lambda step: step.advantage) == near(case["expected"], 1e-5)
