"""Time whole updates of perstep beside stock TRL `GRPOTrainer`, on the same work.

    python benchmarks/update_speed.py [--json] [--only tools] [--gradient-checkpointing]

Each trainer runs in a process of its own, one after the other, so that peak memory is its own.
Both get the same model, dtype, LoRA, prompts and token counts, and each side's counts are checked.
`NAME_same_kernels` gives TRL our matrix products too, which leaves the share of the tree.
"""

import argparse
import gc
import json
import os
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import decode_speed
import episode_speed
import numpy as np
import tool_speed
from trainers import LORA_RANK, RATE, SAMPLES, generate, perstep_updates, trl_timings

from processes import peak_gb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    """Token counts. With `views`, a step sees the prompt and one of that many observations."""

    tasks: int
    prompt: int
    turns: int
    action: int
    observation: int
    views: int = 0
    trl_batch: int = SAMPLES  # rows in one of TRL's backward passes

    def context(self, turn):
        turns_seen = self.observation if self.views else turn * (self.action + self.observation)
        return self.prompt + turns_seen


WORKLOADS = {
    "tools": Workload(tasks=1, prompt=600, turns=4, action=16, observation=24),
    "no_sharing": Workload(tasks=1, prompt=32, turns=1, action=128, observation=0),
    "recurring": Workload(
        tasks=8, prompt=40, turns=6, action=1, observation=16, views=24, trl_batch=32
    ),
}


@cache
def tokenizer():
    """The model's tokenizer, with a template that adds no tokens, so that counts are exact."""
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(MODEL)
    loaded.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    return loaded


@cache
def words():
    """Ids of common words, each of which is one token wherever it stands."""
    pieces = tokenizer().convert_ids_to_tokens(range(8000))
    return [i for i, p in enumerate(pieces) if p[0] == "Ġ" and p[1:].isascii() and p[1:].isalpha()]


def random_ids(count, *seed):
    return np.random.default_rng(seed).choice(words(), count).tolist()


def observation_ids(work, rng):
    """One of the recurring observations, or else one that no other episode gets."""
    return random_ids(work.observation, 1, int(rng.integers(work.views or 2**31)))


def time_perstep(work, seconds, checkpointing):
    from perstep.core.settings import TrainSettings
    from perstep.engine.core import Engine
    from perstep.models.local import LocalModel

    rng, text = np.random.default_rng(0), tokenizer().decode
    prompt = text(random_ids(work.prompt, 0))

    class Scripted:
        def reset(self, *, seed, options):
            if work.views:
                return text(observation_ids(work, rng)), {"system": prompt}
            return prompt, {}

        def step(self, action):
            return text(observation_ids(work, rng)), rng.random(), False, False, {}

    settings = TrainSettings(
        model=MODEL,
        tasks=work.tasks,
        samples=SAMPLES,
        max_steps=work.turns,
        max_tokens=work.action,
        history=0 if work.views else "full",
        learning_rate=RATE,
    )
    engine = Engine.load(settings, LORA_RANK, gradient_checkpointing=checkpointing)
    engine.tokenizer.chat_template = tokenizer().chat_template
    policy = LocalModel(engine, settings)
    policy.stop_ids = set()  # every action runs to its full length, as on TRL's side
    updates, timings = perstep_updates(engine, policy, Scripted, settings), []
    while sum(map(sum, timings)) <= seconds:
        episodes, row = next(updates)
        counts = [
            [(len(s.tokens.context), len(s.tokens.action)) for s in e.steps] for e in episodes
        ]
        each = [(work.context(turn), work.action) for turn in range(work.turns)]
        assert counts == [each] * (work.tasks * SAMPLES), counts
        assert row["grad_norm"] > 0
        timings.append((row["sample_seconds"], row["learn_seconds"]))
    return timings


def episode_rows(work, rng, keep_cache, model, count):
    """One row an episode, with the observations masked."""
    prompt = random_ids(work.prompt, 0)
    rows, mask, cache = [list(prompt) for _ in range(count)], [], None
    for turn in range(work.turns):
        if turn:
            rows = [row + observation_ids(work, rng) for row in rows]
            mask += [0] * work.observation
        actions, cache = generate(model, rows, work.action, cache if keep_cache else None)
        rows = [row + action for row, action in zip(rows, actions, strict=True)]
        mask += [1] * work.action
    completions = [row[work.prompt :] for row in rows]
    return {
        "prompt_ids": [prompt] * count,
        "completion_ids": completions,
        "env_mask": [mask] * count,
    }


def step_rows(work, rng, model, count):
    """One row a step, sampled a turn at a time."""
    prompt, contexts, actions = random_ids(work.prompt, 0), [], []
    for _ in range(work.turns):
        rows = [prompt + observation_ids(work, rng) for _ in range(count // work.turns)]
        contexts += rows
        actions += generate(model, rows, work.action)[0]
    return {"prompt_ids": contexts, "completion_ids": actions}


def time_trl(work, seconds, checkpointing, keep_cache=False, our_kernels=False):
    rng, length = np.random.default_rng(0), work.context(work.turns - 1) + work.action
    rows = work.tasks * SAMPLES * (work.turns if work.views else 1)
    rollout = partial(episode_rows, work, rng, keep_cache) if work.turns > 1 else None

    def check(lengths):
        assert lengths == [length] * rows, lengths

    return trl_timings(
        MODEL,
        tokenizer(),
        [tokenizer().decode(random_ids(work.prompt, 0))] * rows,
        partial(step_rows, work, rng) if work.views else rollout,
        check,
        lambda timings: sum(map(sum, timings)) > seconds,
        our_kernels,
        per_device_train_batch_size=work.trl_batch,
        max_completion_length=length - work.prompt,
        generation_kwargs={"min_new_tokens": work.action},
        activation_checkpointing=checkpointing,
    )


TRAINERS = {
    "perstep": time_perstep,
    "trl": time_trl,
    "trl_cached": partial(time_trl, keep_cache=True),
    "trl_kernels": partial(time_trl, our_kernels=True),
}
OTHERS = ("granite", "decoding", "tau_bench")


def measure_here(trainer, workload, seconds, checkpointing):
    """Warm up on a short update, then time whole ones for `seconds`, and return their mean."""
    import torch

    work = WORKLOADS[workload]
    TRAINERS[trainer](
        replace(work, tasks=min(work.tasks, 2), prompt=8, action=2, observation=2), 0, checkpointing
    )
    gc.collect()
    timings = TRAINERS[trainer](work, seconds, checkpointing)
    sample, learn = np.mean(timings, axis=0).tolist()
    peak = torch.cuda.max_memory_allocated() / 2**30 if torch.cuda.is_available() else peak_gb()
    return {
        "updates": len(timings),
        "seconds": sample + learn,
        "sample_seconds": sample,
        "learn_seconds": learn,
        "peak_gb": peak,
    }


def measure(trainer, workload):
    command = [sys.executable, *sys.argv, "--child", trainer, workload]
    quiet = os.environ | {"TRL_EXPERIMENTAL_SILENCE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=quiet)
    if done.returncode:
        sys.exit(f"{trainer} failed on {workload}:\n{done.stderr[-3000:]}")
    result = json.loads([row for row in done.stdout.splitlines() if row.startswith("{")][-1])
    line = "{sample_seconds:6.1f} s sampling + {learn_seconds:5.1f} s learning, {peak_gb:.1f} GB"
    print(f"{workload:11}{trainer:12}{line.format(**result)}", file=sys.stderr)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--full", action="store_true", help="longer timings, and tau_bench too")
    parser.add_argument("--only", choices=[*WORKLOADS, *OTHERS], help="run one workload")
    parser.add_argument("--log", type=Path, default=episode_speed.LOG, help="of tau-bench airline")
    parser.add_argument("--gradient-checkpointing", action="store_true", help="on both sides")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(
            json.dumps(
                measure_here(*args.child, 300 if args.full else 30, args.gradient_checkpointing)
            )
        )
        return

    ratios, details = {}, {}
    for name in (name for name in WORKLOADS if args.only in (name, None)):
        trainers = ["perstep", "trl", "trl_kernels", *(["trl_cached"] if name == "tools" else [])]
        details[name] = sides = {trainer: measure(trainer, name) for trainer in trainers}
        ratios[name] = sides["trl"]["seconds"] / sides["perstep"]["seconds"]
        ratios[f"{name}_same_kernels"] = (
            sides["trl_kernels"]["seconds"] / sides["perstep"]["seconds"]
        )
        if "trl_cached" in sides:
            ratios["tools_vs_cached"] = sides["trl_cached"]["seconds"] / sides["perstep"]["seconds"]
        memory = sides["perstep"]["peak_gb"] / sides["trl"]["peak_gb"]
        ratios["peak_memory_ratio"] = max(memory, ratios.get("peak_memory_ratio", 0))
    others = {"granite": partial(tool_speed.compare, tasks=2 if args.full else 1)}
    others["decoding"] = decode_speed.compare
    if args.only == "tau_bench" or (args.full and not args.only):
        if not args.log.is_file():
            print("tau_bench is skipped: give its gpt-4o-airline.json as --log", file=sys.stderr)
        else:
            others["tau_bench"] = partial(episode_speed.compare, args.log)
    for name in (name for name in others if args.only in (name, None)):
        found, details[name] = others[name]()
        ratios |= found
    if args.json:
        print(json.dumps(ratios | {"details": details}))
    else:
        print("\n".join(f"{name}: {ratio:.2f}x" for name, ratio in ratios.items()))


if __name__ == "__main__":
    main()
