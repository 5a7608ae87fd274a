"""Do a TRL script's own rewards and data give the same scores here as in TRL?

    python benchmarks/moved_trl.py grpo_demo.py --json
    python benchmarks/moved_trl.py grpo_demo.py --log runs/moved/episodes/*.jsonl --json

perstep plays the script's data under the script's rewards, or has done so in the logs. Then the
real `GRPOTrainer` is handed the same sampled ids in place of its own, a group at a time. It decodes
them, runs any tools and calls the rewards by itself. The script is not edited.
"""

import argparse
import ast
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np

import perstep
from perstep.core.grouping import groups
from perstep.core.loading import find
from perstep.evaluate.success import parts_of
from perstep.rollout.data import read_rows

MODEL = "ibm-granite/granite-4.0-350m"


class Scored(Exception):
    """TRL has its rewards, and need not go on to learn."""


def trl_trainer(tokenizer, folder, weights=None, **given):
    """Its model never runs, so it is a tiny one."""
    import trl
    from datasets import Dataset
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "max_position_embeddings": 2**15}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    usual = {"use_cpu": True, "bf16": False, "report_to": "none", "max_completion_length": 2**14}
    args = trl.GRPOConfig(str(folder), reward_weights=weights, **usual)
    unread = Dataset.from_list([{"prompt": "unread"}])
    return trl.GRPOTrainer(
        model, args=args, processing_class=tokenizer, train_dataset=unread, **given
    )


def trl_scores(trainer, row, group):
    """Return the prompts' ids, and by episode the score of each reward, as TRL finds them."""
    found, turns = {}, iter(range(sys.maxsize))

    def generate(prompt_ids, *_, **__):
        found.setdefault("prompts", prompt_ids)
        turn = next(turns)
        ids = [list(e.steps[turn].tokens.action) for e in group if turn < len(e.steps)]
        assert len(ids) == len(prompt_ids), "TRL went on with other episodes"
        return ids, None, None

    def calculate(*given):
        found["scores"] = type(trainer)._calculate_rewards(trainer, *given).tolist()
        raise Scored

    trainer._generate_single_turn, trainer._calculate_rewards = generate, calculate
    with suppress(Scored):
        trainer._generate_and_score_completions([dict(row) for _ in group])
    named = [zip(trainer.reward_func_names, own, strict=True) for own in found["scores"]]
    return found["prompts"], [{k: v for k, v in own if not np.isnan(v)} for own in named]


def given_to_trainer(script):
    """Return the names of the rewards and of the data in the script's call of `GRPOTrainer`."""
    for node in ast.walk(ast.parse(script.read_bytes())):
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("GRPOTrainer"):
            given = {keyword.arg: keyword.value for keyword in node.keywords}
            rewards = getattr(given["reward_funcs"], "elts", [given["reward_funcs"]])
            names = (f"{script}:{ast.unparse(one)}" for one in [*rewards, given["train_dataset"]])
            *rewards, data = names
            return rewards, data
    sys.exit(f"{script} makes no GRPOTrainer")


def compare(script, log, model, tasks, max_tokens):
    from transformers import AutoTokenizer

    rewards, data = given_to_trainer(script)
    episodes = [episode for file in log for episode in perstep.read(file)] or perstep.run(
        env={"name": "prompts", "data": data, "rewards": rewards},
        model=model,
        tasks=tasks,
        samples=4,
        max_tokens=max_tokens,
    )
    rows, differences, same_prompts = dict(read_rows(data)), [], 0
    with tempfile.TemporaryDirectory() as folder:
        functions = [find(name, "reward", may_train=True) for name in rewards]
        trainer = trl_trainer(AutoTokenizer.from_pretrained(model), folder, reward_funcs=functions)
        for group in groups(episodes):
            prompts, scores = trl_scores(trainer, rows[group[0].task], group)
            for episode, prompt, theirs in zip(group, prompts, scores, strict=True):
                ours = parts_of(episode)
                differences += [abs(ours[name] - score) for name, score in theirs.items()]
                differences.append(abs(episode.score - sum(theirs.values())))
                same_prompts += list(prompt) == list(episode.steps[0].tokens.context)
    return {
        "transcripts": len(episodes),
        "largest_difference": max(differences),
        "same_prompt_ids": same_prompts,
        "distinct_returns": len({episode.score for episode in episodes}),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("script", type=Path)
    parser.add_argument("--log", nargs="+", default=[], help="episodes that perstep has scored")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tasks", type=int, default=3)
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--json", action="store_true")
    given = vars(parser.parse_args())
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    as_json = given.pop("json")
    with redirect_stdout(sys.stderr):  # reward functions like to print
        found = compare(**given)
    print(json.dumps(found) if as_json else "\n".join(f"{k}: {v}" for k, v in found.items()))


if __name__ == "__main__":
    main()
