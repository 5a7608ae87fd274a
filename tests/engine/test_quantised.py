"""QLoRA with the real bitsandbytes, in a process of its own: PEFT looks for it only once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import perstep
from perstep.core.errors import InputError

from helpers import ROOT

PACKAGE = Path(sys.prefix, "bitsandbytes")


def trains_on_four_bits(folder):
    import bitsandbytes
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    from perstep.core.settings import ModelSettings
    from perstep.engine import loading
    from perstep.engine.core import Engine
    from perstep.trainer.run_folder import RunFolder

    import tiny

    model = tiny.save(folder / "model", tiny.model(hidden_size=64, intermediate_size=64))
    given = {"env": "games:Echo", "env.free": True, "max_tokens": 4, "quantize": "nf4"}
    small = {"updates": 2, "tasks": 4, "eval_episodes": 4, "learning_rate": 0.01}
    run = RunFolder(perstep.train(model=model, out=folder / "run", **given, **small).out)
    assert all(row["grad_norm"] > 0 and row["logprob_gap"] < 1e-3 for row in run.rows())

    engine = Engine.load(ModelSettings(model=run.path, quantize="nf4"))
    layer = engine.network.model.get_base_model().model.layers[0].mlp.up_proj.base_layer
    assert isinstance(layer, bitsandbytes.nn.Linear4bit)
    assert (layer.weight.nbytes, engine.network.obstacle) == (64 * 64 // 2, None)

    options = loading.quantised(torch.float32, torch.device("cpu"), 4)
    base = AutoModelForCausalLM.from_pretrained(model, **options)
    stock = PeftModel.from_pretrained(base, run.adapter, is_trainable=True).train()
    for tokens in (s.tokens for e in perstep.read(run.held_out(2)) for s in e.steps):
        expected = tiny.stock_logprobs(stock, tokens.context, tokens.action, tokens.allowed)
        assert tokens.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(not PACKAGE.is_dir(), reason="no bitsandbytes: `make test-slow` installs it")
def test_a_quantised_base_learns_and_samples_as_the_stock_one_does(tmp_path):
    paths = os.pathsep.join(map(str, (PACKAGE, ROOT / "tests")))
    variables = os.environ | {"PYTHONPATH": paths, "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, __file__, tmp_path], env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_a_quantised_model_cannot_learn_whole(model_folder, tmp_path):
    with pytest.raises(InputError, match="only through LoRA"):
        perstep.train(
            env="games:Echo", model=model_folder, quantize="nf4", lora_rank=0, out=tmp_path
        )


if __name__ == "__main__":
    trains_on_four_bits(Path(sys.argv[1]))
