"""`--env prompts` against the real TRL and verl: the same transcripts get the same scores."""

import asyncio
import sys
import warnings
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForSequenceClassification

from perstep.core.grouping import groups
from perstep.core.loading import import_file
from perstep.core.settings import PolicySettings
from perstep.evaluate.success import parts_of
from perstep.models.rendering.renderer import Renderer
from perstep.models.token_model import TokenModel

import tiny
from acting import played
from helpers import ROOT

pytestmark = pytest.mark.slow
moved = import_file(ROOT / "benchmarks" / "moved_trl.py")


class Speaker(TokenModel):
    """Samples these texts as ids: the nth episode has the nth list, with one text for each turn."""

    version = 0

    def __init__(self, tokenizer, *scripts):
        super().__init__(Renderer(tokenizer), 10_000, PolicySettings(max_tokens=500))
        self.scripts, self.tokenizer = iter(scripts), tokenizer

    @contextmanager
    def _seat(self):
        lines = iter(next(self.scripts))

        async def write(sample):
            sample.action = (*self.tokenizer.encode(next(lines)), self.tokenizer.eos_token_id)
            sample.logprobs = [0.0] * len(sample.action)

        yield write


@pytest.fixture
def trl(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    return pytest.importorskip("trl")


def assert_same(trainer, rows, episodes):
    for row, group in zip(rows, groups(episodes), strict=True):
        prompts, scores = moved.trl_scores(trainer, row, group)
        for episode, prompt, theirs in zip(group, prompts, scores, strict=True):
            weights = dict(zip(trainer.reward_func_names, trainer.reward_weights, strict=True))
            total = sum(float(weights[name]) * score for name, score in theirs.items())
            assert parts_of(episode) == pytest.approx(theirs, abs=1e-5)
            assert episode.score == pytest.approx(total, abs=1e-5)
            assert list(prompt) == episode.steps[0].tokens.context


def shorter_than_the_rest(completion_ids, **_):
    sizes = np.array(list(map(len, completion_ids)))
    return (sizes.mean() - sizes) / 10


def characters(prompts, completions, per, **_):
    """It differs if anything in a prompt or in a completion does."""
    return [len(repr(both)) / per for both in zip(prompts, completions, strict=True)]


class OnlyHard:
    async def __call__(self, completions, level, **_):
        await asyncio.sleep(0)
        return [1.0 if own == "hard" else None for own in level]


REPLIES = [
    "<think>\nTwo and two.\n</think>\n\nIt is $\\boxed{4}$.",
    " 5 ",
    "<think>hm",
    "4 4 4 4 4",
]


def test_rewards_of_conversations_score_as_in_trl(trl, tmp_path):
    own = import_module("trl.rewards")
    tokenizer, judge = tiny.tokenizer(), tmp_path / "judge"
    config = tiny.model(num_labels=1).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(judge)
    tokenizer.save_pretrained(judge)
    rewards = [own.accuracy_reward, own.think_format_reward, shorter_than_the_rest, OnlyHard()]
    rewards += [own.get_repetition_penalty_reward(2), own.get_soft_overlong_punishment(30, 25)]
    rewards += [partial(characters, per=100), str(judge)]
    weights = [2.0, 0.5, 1.0, 0.25, 1.0, 1.0, -1.0, 1.0]
    rows = [
        {"prompt": [{"role": "user", "content": "2+2?"}], "solution": "$4$", "level": level}
        for level in ("easy", "hard")
    ]
    env = {"name": "prompts", "rewards": rewards, "reward_weights": weights}
    episodes = played(env, rows, Speaker(tokenizer, *[[text] for text in REPLIES * 2]), samples=4)
    assert [parts_of(episode)["accuracy_reward"] for episode in episodes[:2]] == [1, 0]
    assert_same(
        moved.trl_trainer(tokenizer, tmp_path, weights, reward_funcs=rewards), rows, episodes
    )


def test_plain_text_is_continued_and_scored_as_in_trl(trl, tmp_path):
    tokenizer, rows = tiny.tokenizer(), [{"prompt": "<|im_start|>The sum is"}]
    rewards = [partial(characters, per=100), shorter_than_the_rest]
    env = {"name": "prompts", "rewards": rewards, "verbatim": True}
    episodes = played(env, rows, Speaker(tokenizer, *[[text] for text in REPLIES]), samples=4)
    assert_same(moved.trl_trainer(tokenizer, tmp_path, reward_funcs=rewards), rows, episodes)


class Counter:
    def reset(self, start, **_):
        self.count = start
        return f" It is at {start}."

    def add(self, amount: int, twice: bool = False) -> int:
        """Add to the counter.

        Args:
            amount: How much.
            twice: Whether to add it again.

        Returns:
            The new count.
        """
        if amount < 0:
            raise RuntimeError("it only goes up")
        self.count += amount * (1 + twice)
        return self.count

    def get_reward(self):
        return self.count / 10


class Lamp:
    def reset(self, **row):
        assert "environment" not in row
        self.count = 0

    async def press(self) -> None:
        """Press the switch."""
        self.count += 1


def spell(word: str) -> dict:
    """Count letters.

    Args:
        word: Any word.
    """
    return {"letters": len(word)}


def counted(environments, **_):
    return [one.count for one in environments]


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def test_environments_and_tools_play_and_score_as_in_trl(trl, tmp_path):
    template = import_module("trl.chat_template_utils").qwen3_chat_template
    given = {"tools": [spell], "environment_factory": {"counter": Counter, "lamp": Lamp}}
    rows = [
        {"prompt": [{"role": "user", "content": "Go."}], "start": 3, "environment": name}
        for name in ("counter", "lamp")
    ]
    scripts = [
        [call("add", '{"amount": 2}'), call("add", '{"amount": 1, "twice": true}'), "Done."],
        [call("add", '{"amount": -1}') + "\n" + call("add", '{"size": 1}'), "Sorry."],
        ["<think>\nNo need.\n</think>\n\nNo."],
        [call("press", "{}"), "On."],
        [call("add", '{"amount": 2}'), "Not here."],
        [call("spell", '{"word": "lamp"}'), "Four."],
    ]
    rewards = [counted, partial(characters, per=100), shorter_than_the_rest]
    env = {"name": "prompts", "rewards": rewards} | given
    episodes = played(env, rows, Speaker(tiny.tokenizer(template), *scripts), samples=3)
    assert [parts_of(episode)["counted"] for episode in episodes] == [7, 3, 3, 1, 0, 0]
    trainer = moved.trl_trainer(tiny.tokenizer(template), tmp_path, reward_funcs=rewards, **given)
    assert_same(trainer, rows, episodes)


@pytest.fixture
def verl(monkeypatch):
    """verl's omegaconf needs an older ANTLR than math-verify, so each has its own."""

    def take_antlr():
        return {n: sys.modules.pop(n) for n in list(sys.modules) if n.startswith("antlr4")}

    monkeypatch.setattr(sys, "path", [str(Path(sys.prefix, "verl")), *sys.path])
    ours = take_antlr()
    try:
        with warnings.catch_warnings(action="ignore"):
            pytest.importorskip("verl", reason="no verl: see tests/integrations/verl.txt")
            return import_module("verl.workers.reward_manager")
    finally:
        take_antlr()
        sys.modules.update(ours)


def by_length(data_source, solution_str, ground_truth, extra_info):
    return {"score": len(solution_str) / extra_info["per"], "acc": ground_truth in solution_str}


def against_the_longest(data_sources, solution_strs, ground_truths, extra_infos):
    return [len(text) / max(map(len, solution_strs)) for text in solution_strs]


@pytest.mark.parametrize(
    ("function", "manager"),
    [(None, "Naive"), (by_length, "Naive"), (against_the_longest, "Batch")],
)
def test_verls_functions_score_as_under_its_managers(verl, function, manager):
    tokenizer, texts = tiny.tokenizer(), ["So\n#### 4", "Answer: 4", r"<think>a</think>\boxed{4}"]
    rows = [
        {"data_source": source, "prompt": [{"role": "user", "content": "2+2?"}]}
        | {"reward_model": {"style": "rule", "ground_truth": "4"}, "extra_info": {"per": 8}}
        for source in ("openai/gsm8k", "math_dapo", "HuggingFaceH4/MATH-500")
    ]
    speaker = Speaker(tokenizer, *[[text] for text in texts * 3])
    episodes = played({"name": "prompts", "rewards": function}, rows, speaker, samples=3)
    score = getattr(verl, f"{manager}RewardManager")(tokenizer, 0, function)
    for row, group in zip(rows, groups(episodes), strict=True):
        sampled = [episode.steps[0].tokens for episode in group]
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        tensors = {
            "prompts": torch.tensor([tokens.context for tokens in sampled]),
            "responses": pad([torch.tensor(tokens.action) for tokens in sampled]),
            "attention_mask": pad([torch.ones(len(t.context + t.action)) for t in sampled]).long(),
        }
        columns = {key: [row[key]] * 3 for key in ("data_source", "reward_model", "extra_info")}
        theirs = score(import_module("verl").DataProto.from_dict(tensors, columns), True)
        assert [e.score for e in group] == pytest.approx(theirs["reward_tensor"].sum(1).tolist())
        assert len({episode.score for episode in group}) > 1
        if expected := theirs["reward_extra_info"].get("acc"):
            assert [parts_of(episode)["acc"] for episode in group] == expected
