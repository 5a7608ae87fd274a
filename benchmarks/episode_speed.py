"""A learning pass on real episodes, which share little: the tree beside one row an episode.

The episodes are the four trials of tau-bench's airline task 5: the first in the log that fits the
model's context and saves between 1.3 and 1.45 times its tokens. update_speed.py runs this.
"""

import time

from dpo_speed import LOG, LORA_RANK, MODEL, RATE

import perstep
from perstep import Data, SFTExample

from processes import apart, peak_gb

TASK = "5"


def time_perstep(log):
    """Time all from episodes to the optimiser's step."""
    from perstep.core.settings import TrainSettings
    from perstep.engine.core import Engine
    from perstep.trainer.learner import Learner
    from perstep.trainer.objectives.sft import likelihood

    settings = TrainSettings(model=MODEL, learning_rate=RATE, dtype="float32")
    learner = Learner(Engine.load(settings, LORA_RANK), settings)
    examples = [SFTExample(e) for e in perstep.read(log) if str(e.task) == TASK]
    engine, started = learner.engine, time.perf_counter()
    loss = learner.learn(Data(examples=examples), [(1.0, likelihood)])["loss"]
    seconds = time.perf_counter() - started
    rows = [row_of(likelihood(Data(examples=[one]), engine).requests) for one in examples]
    return {"seconds": seconds, "tokens": engine.computed, "loss": loss, "peak_gb": peak_gb()}, rows


def row_of(requests):
    """Return an episode's ids, and the places of those that the agent wrote."""
    ids = requests[-1].context + requests[-1].action
    assert all(ids[: len(r.context + r.action)] == r.context + r.action for r in requests)
    return ids, [len(r.context) + i for r in requests for i in range(len(r.action))]


def time_stock(rows):
    """Stock `transformers` and PEFT, with no padding, and logits only where the loss reads them."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    from perstep.engine.hardware import choose_device, keep_freed_memory

    keep_freed_memory()
    config = LoraConfig(r=LORA_RANK, lora_alpha=32, target_modules="all-linear")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"), config)
    model.to(device := choose_device("auto"))
    optimiser = torch.optim.Adam([w for w in model.parameters() if w.requires_grad], RATE)
    started, total, loss = time.perf_counter(), sum(len(places) for _, places in rows), 0.0
    for row in rows:
        ids, places = (torch.tensor(x, device=device) for x in row)
        logits = model(ids[None, :-1], logits_to_keep=places - 1, use_cache=False).logits[0]
        share = torch.nn.functional.cross_entropy(logits, ids[places], reduction="sum") / total
        share.backward()
        loss += share.item()
    optimiser.step()
    seconds, tokens = time.perf_counter() - started, sum(len(ids) - 1 for ids, _ in rows)
    return {"seconds": seconds, "tokens": tokens, "loss": loss, "peak_gb": peak_gb()}


def compare(log=LOG):
    """A saving that shows is the share of time saved over the share of tokens saved."""
    ours, rows = apart(time_perstep, log)
    theirs = apart(time_stock, rows)
    assert abs(ours["loss"] - theirs["loss"]) < 1e-3, (ours, theirs)
    saved = 1 - ours["tokens"] / theirs["tokens"]
    return {
        "tau_bench": theirs["seconds"] / ours["seconds"],
        "tau_bench_tokens": theirs["tokens"] / ours["tokens"],
        "tau_bench_saving_shown": (1 - ours["seconds"] / theirs["seconds"]) / saved,
    }, {"perstep": ours, "stock": theirs}
