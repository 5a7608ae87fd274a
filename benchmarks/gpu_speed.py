"""On a GPU, time the workloads of update_speed.py beside three peers.

    pip install vllm kernels && python benchmarks/gpu_speed.py [--json]

`trl` is a whole update of `GRPOTrainer`. `vllm` only samples, with its prefix cache and no adapter.
`trl_tree` only learns: with the packing, attention and fused head of `AsyncGRPOTrainer`, without
its queue and its server. A peer that is not installed is left out, with the reason.
"""

import argparse
import json
import os
import time
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from update_speed import (
    LORA_RANK,
    MODEL,
    RATE,
    SAMPLES,
    TRAINERS,
    WORKLOADS,
    measure,
    measure_here,
    observation_ids,
    random_ids,
)


def played(work, rng, write):
    """Return each step's context and action, in lists of what shares a history."""
    prompt, count = random_ids(work.prompt, 0), work.tasks * SAMPLES
    rows, episodes = [prompt] * count, [[] for _ in range(count)]
    for turn in range(work.turns):
        if work.views or turn:
            rows = [(prompt if work.views else row) + observation_ids(work, rng) for row in rows]
        actions = write(rows)
        assert {len(row) for row in rows} == {work.context(turn)}
        assert {len(action) for action in actions} == {work.action}
        for episode, row, action in zip(episodes, rows, actions, strict=True):
            episode.append((row, action))
        rows = [row + action for row, action in zip(rows, actions, strict=True)]
    return [[step] for episode in episodes for step in episode] if work.views else episodes


def repeated(once, seconds):
    timings = [once()]
    while sum(map(sum, timings)) <= seconds:
        timings.append(once())
    return timings


@cache
def vllm_engine():
    os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    from vllm import LLM

    return LLM(MODEL, dtype="bfloat16", enable_prefix_caching=True)


def time_vllm(work, seconds, checkpointing):
    engine = vllm_engine()
    from vllm import SamplingParams

    rng, how = np.random.default_rng(0), {"ignore_eos": True, "logprobs": 0, "detokenize": False}

    def write(rows):
        prompts = [{"prompt_token_ids": row} for row in rows]
        answers = engine.generate(prompts, SamplingParams(max_tokens=work.action, **how))
        return [list(answer.outputs[0].token_ids) for answer in answers]

    def once():
        engine.reset_prefix_cache()  # as after new weights
        started = time.perf_counter()
        played(work, rng, write)
        return time.perf_counter() - started, 0.0

    return repeated(once, seconds)


def tree_sample(steps):
    ids = np.array(steps[-1][0] + steps[-1][1])
    mask = np.zeros_like(ids)
    for context, action in steps:
        mask[len(context) : len(context) + len(action)] = 1
    nothing = np.zeros((len(ids), 0))
    return {
        "input_ids": ids,
        "completion_mask": mask,
        "old_log_probs": np.zeros(len(ids), dtype=np.float32),
        "sampling_mask": np.zeros(0, dtype=np.int64),
        "sampling_mask_counts": 0 * ids,
        "sampler_ids": nothing.astype(np.int64),
        "sampler_log_probs": nothing.astype(np.float32),
        "advantage": 1.0,
        "group_id": 0,
        "metrics": {},
    }


def time_trl_tree(work, seconds, checkpointing, device="cuda"):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM
    from trl.trainer import async_grpo_trainer as trl

    trl.register_tree_attention()
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype="bfloat16").to(device)
    base.set_attn_implementation(trl.TREE_ATTENTION)
    trl.add_fused_lm_head(base, temperature=1.0, outputs=("log_probs", "entropy"))
    config = LoraConfig(r=LORA_RANK, lora_alpha=32, target_modules="all-linear")
    model, rng = get_peft_model(base, config), np.random.default_rng(0)
    optimiser = torch.optim.Adam([w for w in model.parameters() if w.requires_grad], RATE)

    def write(rows):
        return [random_ids(work.action, 2, int(rng.integers(2**31))) for _ in rows]

    def once():
        samples, row = list(map(tree_sample, played(work, rng, write))), trl.TreeRow()
        started = time.perf_counter()
        for sample in samples:
            row.add(sample)
        packed = {key: value[None].to(device) for key, value in row.pack().items()}
        given = {key: packed[key] for key in ("input_ids", "position_ids", "shift_labels")}
        output = model(**given, fused_lm_head=True, use_cache=False, **trl.unpad_tree(packed))
        loss = -output.log_probs.flatten()[packed["token_index"][0]].mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        assert loss.isfinite()  # which waits for the device
        return 0.0, time.perf_counter() - started

    return repeated(once, seconds)


TRAINERS |= {"vllm": time_vllm, "trl_tree": time_trl_tree}
PEERS = {  # the package that each needs, and the time that is compared
    "trl": ("trl", "seconds"),
    "vllm": ("vllm", "sample_seconds"),
    "trl_tree": ("kernels", "learn_seconds"),
}


def compare():
    lacking = {peer: needs for peer, (needs, _) in PEERS.items() if not find_spec(needs)}
    report = {f"{peer}_skipped": f"{needs} is not installed" for peer, needs in lacking.items()}
    details, peers = {}, [peer for peer in PEERS if peer not in lacking]
    for name in WORKLOADS:
        details[name] = sides = {side: measure(side, name) for side in ("perstep", *peers)}
        for peer, part in ((peer, PEERS[peer][1]) for peer in peers):
            report[f"{name}_vs_{peer}"] = sides[peer][part] / sides["perstep"][part]
    return report | {"device": torch.cuda.get_device_name(), "details": details}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.child:
        measure_here(*given.child, 0, False)  # at full size, which compiles the kernels
        report = measure_here(*given.child, 20, False)
    else:
        report = compare() if torch.cuda.is_available() else {"skipped": "there is no CUDA device"}
    print(json.dumps(report, indent=None if given.json or given.child else 2))


if __name__ == "__main__":
    main()
