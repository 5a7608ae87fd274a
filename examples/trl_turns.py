"""TRL trains on the thermostat, with GiGPO's credit by turn: `python trl_turns.py [MODEL]`."""

import sys

import torch
from datasets import Dataset
from thermostat import Thermostat
from trl import GRPOConfig

from perstep.integrations.trl import GRPOTrainer

ASK = "\nWill you heat or cool? I will"


def play(prompt, model, tokenizer):
    """Return an episode as one row, whose mask is 1 on the tokens that the model wrote."""
    env = Thermostat()
    view, _ = env.reset(seed=int(prompt), options={})
    opening = tokenizer.encode(view + ASK)
    ids, mask, states = [], [], []
    while True:
        context = torch.tensor([opening + ids], device=model.device)
        action = model.generate(context, max_new_tokens=1, do_sample=True, top_k=0)[0, -1].item()
        ids, mask, states = [*ids, action], [*mask, 1], [*states, view]
        view, reward, done, cut, _ = env.step(tokenizer.decode(action).strip())
        if done or cut:
            row = {"prompt_ids": opening, "completion_ids": ids, "env_mask": mask}
            return row | {"step_states": states, "result": reward}
        seen = tokenizer.encode(f".\n{view}{ASK}", add_special_tokens=False)
        ids, mask = ids + seen, mask + [0] * len(seen)


def rollout(prompts, trainer):
    rows = [play(prompt, trainer.model, trainer.processing_class) for prompt in prompts]
    return {key: [row[key] for row in rows] for key in rows[0]} | {"logprobs": None}


def solved(result, **_):
    return result


def trainer_of(model="HuggingFaceTB/SmolLM2-135M-Instruct"):
    config = GRPOConfig(
        "runs/trl",
        max_steps=2,
        logging_steps=1,
        num_generations=4,
        per_device_train_batch_size=8,
        activation_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    seeds = Dataset.from_dict({"prompt": [str(seed) for seed in range(64)]})
    given = {"train_dataset": seeds, "reward_funcs": solved, "rollout_func": rollout}
    return GRPOTrainer(model, args=config, **given, method="gigpo", gamma=0.9)


if __name__ == "__main__":
    trainer_of(*sys.argv[1:]).train()
