"""How many episodes reward-only RL needs to reach a target, over how many words need.

The task is in switchboard.py. The target is to route 80% of held-out calls rightly, with no comment
in sight; that chance is computed exactly. Seed n plays layout n, and tuning uses other layouts.
"""

import argparse
import json
import logging
import math
import os
import random
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from learners import SAME_LOSS, context_of, small_llama
from switchboard import CALLERS, DESKS, SYSTEM, TOPICS, Switchboard, call, comment
from transformers import AutoTokenizer, LlamaForCausalLM

from perstep import Data
from perstep.api.trainer_setup import learners_of
from perstep.config.flat import gather
from perstep.config.resolve import resolve
from perstep.core.settings import TrainSettings
from perstep.evaluate.bootstrap import interval
from perstep.rollout.plan import Plan
from perstep.rollout.tasks import Tasks
from perstep.trainer.context import run_stages

TARGET, BATCH = 0.8, 16
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TUNED = Path(__file__).with_name("tuned_words.json")  # what --full chose
MOST_UPDATES = {"small": 100, "smollm2": 20}
SEEDS = {"small": range(5), "smollm2": range(3)}
TUNING_SEEDS = {"small": range(100, 102), "smollm2": range(100, 101)}
SIDES = {
    "reward": [
        {"method": "reinforce++", "samples": 1, "gamma": 0.0} | SAME_LOSS,  # no groups
        {"method": "graph", "samples": 4},
        {"method": "grpo", "samples": 4} | SAME_LOSS,
    ],
    "text": [
        {"method": "self-distill", "samples": 1},
        {"method": "self-distill", "samples": 1, "teacher": "start", "reverse_kl": 0.0},
        {"method": "self-distill", "samples": 4},
    ],
}


def grid(methods, rates, epochs):
    trials = product(epochs, rates, methods)
    return [method | {"learning_rate": rate, "epochs": n} for n, rate, method in trials]


# SmolLM2 heeds a comment too little to be its own teacher, so most of its trials amplify one.
_AMPLIFIED = SIDES["text"][1] | {"amplify": 3.0}
_BOTH = _AMPLIFIED | {"method": "rl-self-distill", "gamma": 0.0}
_CONTROLLED = _BOTH | {"amplify": 4.0, "control_comment": "That was the wrong desk ."}
_AVERAGED = _CONTROLLED | {"teacher": "average"}
TRIALS = {
    "small": {side: grid(SIDES[side], (1e-3, 3e-3, 3e-4), (8, 2)) for side in SIDES},
    "smollm2": {
        "reward": grid(SIDES["reward"], (1e-3, 3e-4), [2]) + grid(SIDES["reward"][:1], [5e-4], [8]),
        "text": grid([SIDES["text"][0], _AMPLIFIED, _BOTH], [1e-3], [2])
        + grid([_CONTROLLED, _AVERAGED, _AVERAGED | {"distill": 0.25}], [5e-4], [8]),
    },
}


def prompt(caller, topic, note=""):
    said = f"{call(caller, topic)} {note}".strip()
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": said}]


def reader(folder, seed):
    """Save a small transformer that follows a comment, and without one picks a desk at random.

    That stands in for instruction tuning. Every example draws its desk anew, so it knows no layout.
    """
    words = [SYSTEM, "system Done", call("", ""), comment("", ""), *CALLERS, *TOPICS, *DESKS]
    given = small_llama(" ".join(words), folder, seed)
    model, tokenizer = (kind.from_pretrained(folder) for kind in (LlamaForCausalLM, AutoTokenizer))
    optimiser, rng = torch.optim.Adam(model.parameters(), 2e-3), random.Random(seed)
    desks = torch.tensor(tokenizer.convert_tokens_to_ids(DESKS))

    def logprobs(chats):
        ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
        return model(ids["input_ids"], logits_to_keep=1).logits[:, 0].log_softmax(-1)[:, desks]

    for _ in range(150):
        drawn = [tuple(map(rng.choice, (CALLERS, TOPICS, DESKS))) for _ in range(32)]
        told = logprobs([prompt(caller, t, comment(t, desk)) for caller, t, desk in drawn])
        untold = logprobs([prompt(caller, topic) for caller, topic, _ in drawn])
        named = told[range(len(drawn)), [DESKS.index(desk) for *_, desk in drawn]]
        optimiser.zero_grad()
        (-named.mean() - untold.mean()).backward()
        optimiser.step()
    model.save_pretrained(folder)
    return given


def shuffled(rng, data, context):
    """Deal the batch's comments out again, at random, among the steps that had one."""
    commented = [step for episode in data.episodes for step in episode.steps if step.feedback]
    comments = rng.sample([step.feedback for step in commented], len(commented))
    for step, feedback in zip(commented, comments, strict=True):
        step.feedback = feedback
    return data


def curve(learner, settings, seed, shuffles=False, most=None):
    """Return the held-out chance of the right desk before each update, up to the target."""
    most = most or MOST_UPDATES[learner]
    logging.getLogger("perstep").setLevel(logging.ERROR)
    given = {
        "env": partial(Switchboard, layout=seed),
        "seed": seed,
        "dtype": "float32",
        "history": 0,
    }
    given |= settings
    with tempfile.TemporaryDirectory() as folder:
        source = reader(Path(folder), seed) if learner == "small" else {"model": SMOLLM2}
        config = resolve(TrainSettings, gather(None, given | source))
        learners = learners_of(config)
    context, task, tasks = context_of(config, learners), Switchboard(seed), Tasks(seed)
    rollouts = context.get("rollouts")
    stages = [partial(shuffled, random.Random(seed))] * shuffles
    stages += config.method.stages(config.method_settings, context)
    asked = [(prompt(*held_out), DESKS) for held_out in task.held_out]
    right = [DESKS.index(task.desks[topic]) for _, topic in task.held_out]
    chances = []
    for number in range(1, most + 2):
        odds = rollouts.policy.score_choices(asked).reshape(len(asked), -1)
        chances.append(float(odds[range(len(asked)), right].mean()))
        if chances[-1] >= TARGET or number > most:
            break
        batch = tasks.training(number, BATCH // settings["samples"])
        run_stages(stages, Data(Plan(number, batch, rollouts, tasks).play()), context)
    name = f"{learner} {settings}{' shuffled' * shuffles} seed {seed}"
    sys.stderr.write(f"{name}: {chances[-1]:.2f} after {cost(chances)} episodes\n")
    return chances


def cost(chances):
    """Episodes played. A run that never gets there counts as its whole budget."""
    return (len(chances) - 1) * BATCH


def tune(learner, side, pool):
    """Return the settings that needed the fewest episodes.

    A run is given up once it has taken half as long again as the best trial so far.
    """
    best, record, most = None, (np.inf, 0), MOST_UPDATES[learner]
    for trial in TRIALS[learner][side]:
        runs = list(pool.map(partial(curve, learner, trial, most=most), TUNING_SEEDS[learner]))
        budget = MOST_UPDATES[learner] * BATCH
        costs = [cost(run) if run[-1] >= TARGET else budget for run in runs]
        if (result := (geometric_mean(costs), -np.mean([run[-1] for run in runs]))) < record:
            best, record, most = trial, result, min(most, math.ceil(1.5 * result[0] / BATCH))
    return best


def measure(learner, tuned, pool):
    """Return the ratio and what is behind it, and the curves.

    The control gets the episodes that RL needed, up to a third of the budget.
    """
    seeds = SEEDS[learner]
    runs = {side: pool.map(partial(curve, learner, tuned[side]), seeds) for side in SIDES}
    curves = {side: list(running) for side, running in runs.items()}
    control = partial(curve, learner, tuned["text"], shuffles=True)
    budgets = [min(len(run) - 1, MOST_UPDATES[learner] // 3) for run in curves["reward"]]
    waiting = [
        pool.submit(control, seed, most=most) for seed, most in zip(seeds, budgets, strict=True)
    ]
    curves["shuffled"] = [run.result() for run in waiting]
    costs = {side: np.array(list(map(cost, found))) for side, found in curves.items()}
    ratios = costs["reward"] / costs["text"]
    result = {
        "ratio": geometric_mean(ratios),
        "interval": interval(lambda drawn: geometric_mean(ratios[drawn]), len(seeds)),
    }
    for side, found in curves.items():
        result[side] = {
            "settings": tuned.get(side, tuned["text"]),
            "episodes": costs[side].tolist(),
            "curves": [[round(chance, 3) for chance in chances] for chances in found],
            "reached": [round(chances[-1], 3) for chances in found],
        }
    return result, curves


def plot(curves, path):
    from matplotlib.figure import Figure

    figure = Figure((4.6 * len(curves), 3.2), layout="constrained")
    [panels] = figure.subplots(1, len(curves), squeeze=False, sharey=True)
    for axes, (learner, found) in zip(panels, curves.items(), strict=True):
        for colour, (side, runs) in enumerate(found.items()):
            for number, chances in enumerate(runs):
                episodes = BATCH * np.arange(len(chances))
                axes.plot(episodes, chances, f"C{colour}", lw=1, label=None if number else side)
        axes.axhline(TARGET, color="0.6", linestyle=":")
        axes.set(title=learner, xlabel="episodes", ylabel="right desk, held out", ylim=(0, 1))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--full", action="store_true", help="tune again, and confirm on SmolLM2")
    parser.add_argument("--learner", choices=list(SEEDS), help="measure only this one")
    parser.add_argument("--plot", type=Path, help="draw the curves to this file")
    parser.add_argument("--workers", type=int, default=2)
    given = parser.parse_args()
    chosen = [given.learner] if given.learner else list(SEEDS)[: 1 + given.full]
    tuned = json.loads(TUNED.read_text()) if TUNED.exists() else {}
    os.environ["OMP_NUM_THREADS"] = "1"
    results, curves = {}, {}
    with ProcessPoolExecutor(given.workers, get_context("spawn")) as pool:
        for learner in chosen:
            if given.full:
                tuned[learner] = {side: tune(learner, side, pool) for side in SIDES}
                TUNED.write_text(json.dumps(tuned, indent=2) + "\n")
            results[learner], curves[learner] = measure(learner, tuned[learner], pool)
    if given.plot:
        plot(curves, given.plot)
    report = {"text_vs_reward": results[chosen[0]]["ratio"]} | results
    print(json.dumps(report, indent=None if given.json else 2))


if __name__ == "__main__":
    main()
