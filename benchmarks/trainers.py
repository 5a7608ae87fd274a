"""Whole updates of perstep and of TRL's `GRPOTrainer`, each timed as sampling and learning."""

import tempfile
import time

SAMPLES = 8
LORA_RANK = 16
RATE = 1e-5


def perstep_updates(engine, policy, env, settings):
    """Run real updates: environments, chat template, sampler, credit, loss and optimiser.

    Yield the episodes and the metrics of each.
    """
    from perstep.pipeline.pipeline import Pipeline
    from perstep.pipeline.recipe_files import find
    from perstep.rollout.groups import Rollouts
    from perstep.rollout.tasks import Tasks
    from perstep.trainer.context import Context, run_stages
    from perstep.trainer.learner import Learner
    from perstep.trainer.sources import RolloutSource

    method = Pipeline(find("grpo"), learns=True)
    context = Context(engine=lambda: engine, learners={"policy": Learner(engine, settings)})
    stages = method.stages(method.choose({"kl": 0.0, "agg": "token-mean"}), context)
    source = RolloutSource(settings, Tasks(0), Rollouts(policy, env, "timed", settings), engine)
    for number in range(1, 10_000):
        context.metrics.clear()
        with source.batch(number, context) as batch:
            data = run_stages(stages, batch.data, context)
        yield data.episodes, batch.report(data, context.metrics)


def trl_timings(name, tokenizer, prompts, rollout, check, is_enough, our_kernels=False, **given):
    """Return the seconds of each update, until `is_enough` of them.

    `rollout` takes the model and a count of rows, or is None for TRL's own sampling. `check` sees
    the lengths of the rows. With `our_kernels`, the model's matrices go through perstep's products.
    """
    import numpy as np
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from perstep.engine import layers
    from perstep.engine.hardware import choose_device, choose_dtype

    device = choose_device("auto")
    dtype = choose_dtype("auto", device)
    rng, sampling, timings = np.random.default_rng(0), [], []

    def rollout_func(prompts, trainer):
        trainer.model.eval()
        with torch.no_grad():
            result = rollout(trainer.model, len(prompts))
        trainer.model.train()
        return result | {"logprobs": None}

    class Timed(GRPOTrainer):
        def _generate(self, prompts):
            started = time.perf_counter()
            result = super()._generate(prompts)
            sampling.append(time.perf_counter() - started)
            assert self.args.activation_checkpointing == given["activation_checkpointing"]
            check([len(p) + len(c) for p, c in zip(*result[:2], strict=True)])
            return result

    class Clock(TrainerCallback):
        def on_step_begin(self, *args, **kwargs):
            self.started = time.perf_counter()

        def on_step_end(self, args, state, control, model, **kwargs):
            timings.append((sampling[-1], time.perf_counter() - self.started - sampling[-1]))
            control.should_training_stop = is_enough(timings)
            changed = [weight for weight in model.parameters() if weight.requires_grad]
            torch.autograd.graph.increment_version(changed)  # so that our kernels merge them again

    with tempfile.TemporaryDirectory() as scratch:
        config = GRPOConfig(
            output_dir=scratch,
            max_steps=10_000,
            gradient_accumulation_steps=len(prompts) // given["per_device_train_batch_size"],
            num_generations=SAMPLES,
            learning_rate=RATE,
            use_cpu=device.type == "cpu",
            bf16=dtype == torch.bfloat16,
            report_to="none",
            save_strategy="no",
            disable_tqdm=True,
            **given,
        )
        trainer = Timed(
            model=AutoModelForCausalLM.from_pretrained(name, dtype=dtype),
            args=config,
            processing_class=tokenizer,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            reward_funcs=lambda prompts, **_: rng.random(len(prompts)).tolist(),
            peft_config=LoraConfig(r=LORA_RANK, lora_alpha=32, target_modules="all-linear"),
            rollout_func=rollout and rollout_func,
            callbacks=[Clock()],
        )
        if our_kernels:
            layers.speed_up(trainer.model, device)
        trainer.train()
    assert len(sampling) == len(timings)
    return timings


def generate(model, rows, length, cache=None):
    """One batched call of stock `generate`, for exactly `length` tokens from the plain softmax."""
    import torch

    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows], device=model.device)
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.tensor(mask, device=model.device),
        do_sample=True,
        top_k=0,
        min_new_tokens=length,
        max_new_tokens=length,
        use_cache=True,
        return_dict_in_generate=True,
        **({"cache": cache} if cache else {}),
    )
    return output.sequences[:, width:].tolist(), output.cache
