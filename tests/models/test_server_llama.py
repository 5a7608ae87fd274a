"""A real llama-server, against stock transformers."""

import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from perstep.core.protocols import ContextOverflowError
from perstep.models.loading import open_model
from perstep.models.server.choices import offered
from perstep.models.usage import StopError, rough_tokens

import llama
from helpers import ROOT
from servers import act

pytestmark = pytest.mark.real

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


def asked(text):
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    llama.program()
    model = llama.convert(tmp_path_factory.mktemp("llama") / "smol.gguf")
    flags = "--ctx-size 256 --api-key open-sesame".split()
    with pytest.MonkeyPatch.context() as patch, llama.serving(model, *flags) as url:
        patch.setenv("LLAMA_KEY", "open-sesame")
        yield f"{url}#key_env=LLAMA_KEY"
    model.unlink()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(llama.MODEL)


@pytest.fixture(scope="module")
def logits():
    model = AutoModelForCausalLM.from_pretrained(llama.MODEL, dtype=torch.float32)
    return torch.no_grad()(lambda ids: model(torch.tensor([ids])).logits[0])


def ids_of(messages, tokenizer):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize("temperature", [1.0, 0.6])
def test_ids_and_log_probs_are_those_of_transformers(url, tokenizer, logits, temperature):
    messages = asked("Name a fruit.")
    step = act(url, messages, temperature=temperature, max_tokens=8)
    context, action = step.tokens.context, step.tokens.action
    assert context == ids_of(messages, tokenizer)
    assert tokenizer.decode(action, skip_special_tokens=True) == step.text
    assert step.meta["usage"] == {"input_tokens": len(context), "output_tokens": len(action)}
    assert step.tokens.cut == (action[-1] != tokenizer.eos_token_id)
    true = (logits(context + action)[len(context) - 1 : -1] / temperature).log_softmax(-1)
    expected = true[range(len(action)), action].tolist()
    assert step.tokens.logprobs == pytest.approx(expected, abs=0.05)


def test_a_stop_string_keeps_its_ids(url, tokenizer):
    step = act(url, asked("Say hi"), temperature=0, stop="!")
    assert tokenizer.decode(step.tokens.action) == f"{step.text}!"


def test_choices_are_enforced_and_their_spelling_is_not_recorded(url):
    choices = ['語 "a"', "🙂\\\n"]
    step = act(url, asked("Pick."), choices=choices, max_tokens=1)
    assert step.text in choices
    assert step.tokens is None


def test_a_turn_with_tools_has_ids(url, tokenizer):
    step = act(url, asked("Say hi"), [TOOL], temperature=0, max_tokens=3)
    assert tokenizer.decode(step.tokens.action, skip_special_tokens=True) == step.text
    assert step.tokens.context == ids_of(asked("Say hi"), tokenizer)


def test_odds_are_those_of_transformers(url, tokenizer, logits):
    messages, choices = asked("Is ice cold?"), ["yes", "no"]
    [odds] = asyncio.run(open_model(url).probabilities([messages], choices))
    top = logits(ids_of(offered(messages, choices), tokenizer))[-1].softmax(-1).topk(20)
    words = [tokenizer.decode(i).strip().lower() for i in top.indices]
    yes, no = (sum(p for w, p in zip(words, top.values, strict=True) if w == c) for c in choices)
    assert odds[0] == pytest.approx(float(yes / (yes + no)), abs=0.03)


def test_its_errors_are_understood(url):
    assert open_model(url).max_context == 256
    with pytest.raises(ContextOverflowError):
        act(url, asked("hi " * 300))
    with pytest.raises(StopError, match="wants a key"):
        act(url.replace("LLAMA_KEY", ""), asked("hi"))


@pytest.mark.parametrize(
    "name", ["README.md", "src/perstep/core/registry.py", "examples/lake.jsonl"]
)
def test_the_rough_count_errs_high(tokenizer, name):
    text = (ROOT / name).read_text()[:8000]
    assert 1 <= rough_tokens(text) / len(tokenizer.encode(text)) < 2
