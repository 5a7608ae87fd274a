"""An update on real tool episodes: Granite 350M in the clinic. update_speed.py runs this.

perstep plays the episodes. TRL then does the work of those very episodes: for each turn one batched
`generate`, as long as that turn's longest action, and then its update on their ids. The rewards are
random on both sides, so that neither can skip a group.
"""

import random
import sys
from pathlib import Path

from trainers import LORA_RANK, RATE, SAMPLES, generate, perstep_updates, trl_timings

from processes import apart, peak_gb

MODEL = "ibm-granite/granite-4.0-350m"
CLINIC = Path(__file__).parents[1] / "examples" / "clinic.py"
TRL_BATCH = 4  # rows in one of its backward passes; more do not fit in 24 GB


def time_perstep(tasks):
    from perstep.core.loading import load
    from perstep.core.settings import TrainSettings
    from perstep.engine.core import Engine
    from perstep.models.local import LocalModel

    rng = random.Random(0)

    class Clinic(load(f"{CLINIC}:Clinic", "environment")):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, rng.random(), *rest

    settings = TrainSettings(model=MODEL, tasks=tasks, samples=SAMPLES, learning_rate=RATE)
    engine = Engine.load(settings, LORA_RANK)
    episodes, row = next(perstep_updates(engine, LocalModel(engine, settings), Clinic, settings))
    turns = [[(list(s.tokens.context), list(s.tokens.action)) for s in e.steps] for e in episodes]
    assert row["grad_norm"] > 0
    return _report(row["sample_seconds"], row["learn_seconds"]), turns


def row_of(turns):
    """Return an episode's prompt, what follows it, and which of that the model wrote."""
    ids, start = turns[-1][0] + turns[-1][1], len(turns[0][0])
    mask = [0] * len(ids)
    for context, action in turns:
        assert ids[: len(context) + len(action)] == context + action
        mask[len(context) : len(context) + len(action)] = [1] * len(action)
    return ids[:start], ids[start:], mask[start:]


def time_trl(given):
    from transformers import AutoTokenizer

    episodes, our_kernels = given
    prompts, completions, masks = map(list, zip(*map(row_of, episodes), strict=True))

    def rollout(model, count):
        for number in range(max(map(len, episodes))):
            turns = [episode[number] for episode in episodes if number < len(episode)]
            generate(model, [context for context, _ in turns], max(len(a) for _, a in turns))
        return {"prompt_ids": prompts, "completion_ids": completions, "env_mask": masks}

    def check(lengths):
        assert lengths == [sum(map(len, episode[-1])) for episode in episodes]

    [timing] = trl_timings(
        MODEL,
        AutoTokenizer.from_pretrained(MODEL),
        ["unused"] * len(episodes),
        rollout,
        check,
        lambda timings: True,
        our_kernels,
        per_device_train_batch_size=TRL_BATCH,
        max_completion_length=max(map(len, completions)),
        activation_checkpointing=False,
    )
    return _report(*timing)


def _report(sample, learn):
    print(f"granite {sample:6.1f} s sampling + {learn:5.1f} s learning", file=sys.stderr)
    times = {"seconds": sample + learn, "sample_seconds": sample, "learn_seconds": learn}
    return times | {"peak_gb": peak_gb()}


def compare(tasks):
    """Each side makes one update, with no warm-up."""
    ours, episodes = apart(time_perstep, tasks)
    theirs, with_kernels = (apart(time_trl, (episodes, kernels)) for kernels in (False, True))
    ratios = {
        "granite": theirs["seconds"] / ours["seconds"],
        "granite_same_kernels": with_kernels["seconds"] / ours["seconds"],
    }
    sizes = {
        "turns": sum(map(len, episodes)),
        "tokens": sum(sum(map(len, e[-1])) for e in episodes),
    }
    return ratios, {"perstep": ours, "trl": theirs, "trl_kernels": with_kernels} | sizes
