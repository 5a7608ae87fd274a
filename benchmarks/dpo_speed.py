"""Time an update of step DPO beside stock TRL `DPOTrainer`, on contexts from a tau-bench log.

    python benchmarks/dpo_speed.py [--json] [--log gpt-4o-airline.json]

A pair is the middle step of a task's first trial, against another trial's action at that place.
Both sides get the same model, dtype, LoRA and tokens, which is checked, and compute the reference
in every update. TRL takes one pair a pass, so it pads almost nothing, and recomputes no layer.
Each runs in a process of its own, so that peak memory is its own.
"""

import argparse
import json
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import perstep

from processes import apart, peak_gb

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOG = Path(__file__).resolve().parents[2] / "shared/data/logs/tau-bench-airline/gpt-4o-airline.json"
TASKS = "1", "9", "10"  # the first with about 2,000 tokens or fewer; on 3,900, TRL needs over 23 GB
LORA_RANK, RATE = 16, 1e-5


def corrected(log):
    """Return, for each task, an episode whose middle step has an edit."""
    trials = {}
    for episode in perstep.read(log):
        trials.setdefault(str(episode.task), []).append(episode)
    episodes = []
    for first, second, *_ in map(trials.get, TASKS):
        place = min(len(first.steps), len(second.steps)) // 2
        first.steps[place].feedback = [
            perstep.Feedback(source="human", edit=second.steps[place].action)
        ]
        episodes.append(first)
    return episodes


def time_perstep(log):
    """Time all from episodes to the optimiser's step: the batch, and then each pair alone."""
    from perstep.core.settings import TrainSettings
    from perstep.engine.core import Engine
    from perstep.trainer.learner import Learner
    from perstep.trainer.objectives.dpo import dpo

    settings = TrainSettings(model=MODEL, learning_rate=RATE, dtype="float32")
    learner, episodes = Learner(Engine.load(settings, LORA_RANK), settings), corrected(log)
    objective, seconds = partial(dpo, pair_level="step"), []
    for batch in (episodes, *([episode] for episode in episodes)):
        started = time.perf_counter()
        metrics = learner.learn(perstep.Data(batch), [(1.0, objective)])
        seconds.append(time.perf_counter() - started)
        assert metrics["examples"] == len(batch)
        assert metrics["grad_norm"] > 0
        assert "windowed" not in metrics
    requests = objective(perstep.Data(episodes), learner.engine).requests
    rows = [(list(request.context), list(request.action)) for request in requests]
    return {"seconds": seconds[0], "seconds_apart": sum(seconds[1:]), "peak_gb": peak_gb()}, rows


def time_trl(rows):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, TrainerCallback
    from trl import DPOConfig, DPOTrainer

    class Clock(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.started = time.perf_counter()

        def on_step_end(self, *args, **kwargs):
            self.seconds = time.perf_counter() - self.started

    tokenizer, clock = AutoTokenizer.from_pretrained(MODEL), Clock()
    pairs = [
        {"prompt": context, "chosen": chosen, "rejected": rejected}
        for (context, chosen), (_, rejected) in zip(rows[::2], rows[1::2], strict=True)
    ]
    texts = [{key: tokenizer.decode(ids) for key, ids in pair.items()} for pair in pairs]
    with tempfile.TemporaryDirectory() as scratch:
        config = DPOConfig(
            output_dir=scratch,
            max_steps=1,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=len(pairs),
            max_length=None,
            activation_checkpointing=False,
            learning_rate=RATE,
            use_cpu=not torch.cuda.is_available(),
            bf16=False,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            logging_strategy="no",
        )
        trainer = DPOTrainer(
            model=AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
            args=config,
            processing_class=tokenizer,
            train_dataset=Dataset.from_list(texts),
            peft_config=LoraConfig(r=LORA_RANK, lora_alpha=32, target_modules="all-linear"),
            callbacks=[clock],
        )
        assert [
            {key: row[f"{key}_ids"] for key in pairs[0]} for row in trainer.train_dataset
        ] == pairs
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return {"seconds": clock.seconds, "peak_gb": peak_gb()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one object")
    parser.add_argument("--log", type=Path, default=LOG, help="tau-bench's airline trajectories")
    given = parser.parse_args()
    if not given.log.is_file():
        parser.error(f"{given.log} is missing: give tau-bench's gpt-4o-airline.json as --log")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    ours, rows = apart(time_perstep, given.log)
    theirs = apart(time_trl, rows)
    report = {
        "step_dpo": theirs["seconds"] / ours["seconds"],
        "one_pair_at_a_time": theirs["seconds"] / ours["seconds_apart"],
        "context_tokens": [len(context) for context, _ in rows[::2]],
        "perstep": ours,
        "trl": theirs,
    }
    print(json.dumps(report, indent=None if given.json else 2))


if __name__ == "__main__":
    main()
