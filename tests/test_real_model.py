"""The default model, with its real weights, tokenizer and template."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import perstep
from perstep.core.settings import ModelSettings
from perstep.trainer.run_folder import RunFolder

import tiny
from helpers import ROOT

pytestmark = pytest.mark.real
MODEL = ModelSettings().model


def test_free_text_over_two_turns_matches_the_stock_model_and_template():
    env = f"{ROOT}/examples/parcel_desk.py:ParcelDesk"
    episodes = perstep.run(env=env, tasks=1, samples=3, dtype="float32")
    stock = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    for episode in episodes:
        first, second = episode.steps
        messages = [*episode.messages, first.action, *first.observation]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(second.tokens.context) == text
        expected = tiny.stock_logprobs(stock, second.tokens.context, second.tokens.action)
        assert second.tokens.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_frozen_lake_begins_to_be_learned(tmp_path):
    summary = perstep.train(env="frozen-lake", updates=14, out=tmp_path, dtype="float32")
    assert summary.after.interval[0] > summary.before.interval[1]
    rows = RunFolder(tmp_path).rows()
    assert all(row["logprob_gap"] < 1e-4 and row["tokens_saved"] > 0.9 for row in rows)


def test_granite_calls_tools_in_its_own_syntax_on_the_tree(tmp_path, caplog):
    env, model = f"{ROOT}/examples/clinic.py:Clinic", "ibm-granite/granite-4.0-350m"
    small = {"updates": 1, "tasks": 4, "eval_episodes": 1, "dtype": "float32"}
    perstep.train(env=env, model=model, out=tmp_path, **small)
    run, tokenizer = RunFolder(tmp_path), AutoTokenizer.from_pretrained(model)
    assert "flat path" not in caplog.text
    assert run.rows()[0]["logprob_gap"] < 1e-4
    episode = next(e for e in perstep.read(run.episodes(1)) if e.success)
    first, second = episode.steps
    messages = [*episode.messages, first.action, *first.observation]
    text = tokenizer.apply_chat_template(
        messages, episode.tools, add_generation_prompt=True, tokenize=False
    )
    assert tokenizer.decode(second.tokens.context) == text
