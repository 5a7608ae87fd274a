"""Decoding in float32 beside other engines: 8 samples of 128 tokens. update_speed.py runs this.

The peers run the base model, and perstep runs it under its adapter.
"""

import sys
import tempfile
import timeit

from trainers import LORA_RANK, SAMPLES, generate

from processes import apart

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS = list(range(1000, 1032)), 128


def with_perstep():
    from perstep.core.settings import ModelSettings
    from perstep.engine.core import Engine
    from perstep.engine.sampling import Sample

    sampler = Engine.load(
        ModelSettings(model=MODEL, device="cpu", dtype="float32"), LORA_RANK
    ).sampler

    def write():
        sampler.reset()
        sampler.step(samples := [Sample(tuple(PROMPT), (n,), TOKENS) for n in range(SAMPLES)])
        while len(sampler):
            sampler.step()
        return [sample.action for sample in samples]

    return write


def with_transformers():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    return lambda: generate(model, [PROMPT] * SAMPLES, TOKENS)[0]


def with_ctranslate2():
    import ctranslate2
    import torch
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(MODEL).convert(folder, None, "float32", True)
        threads = torch.get_num_threads()
        engine = ctranslate2.Generator(folder, compute_type="float32", intra_threads=threads)
    prompts = [AutoTokenizer.from_pretrained(MODEL).convert_ids_to_tokens(PROMPT)] * SAMPLES
    how = {"min_length": TOKENS, "max_length": TOKENS, "include_prompt_in_result": False}
    how |= {"sampling_topk": 0, "return_scores": True}
    return lambda: [result.sequences_ids[0] for result in engine.generate_batch(prompts, **how)]


def tokens_per_second(engine):
    write = engine()
    assert list(map(len, write())) == [TOKENS] * SAMPLES
    rate = SAMPLES * TOKENS / min(timeit.repeat(write, number=1, repeat=2))
    print(f"decoding {engine.__name__}: {rate:.0f} tokens a second", file=sys.stderr)
    return rate


def compare():
    engines = with_perstep, with_transformers, with_ctranslate2
    rates = {e.__name__.removeprefix("with_"): apart(tokens_per_second, e) for e in engines}
    best = max(rate for name, rate in rates.items() if name != "perstep")
    return {"decoding_vs_fastest": rates["perstep"] / best}, rates
