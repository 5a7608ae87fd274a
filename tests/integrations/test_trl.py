"""Real TRL training on a tiny model."""

import json
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import perstep
from perstep.core.errors import InputError
from perstep.core.loading import import_file
from perstep.integrations.rows import RowCredit
from perstep.pipeline.recipe_files import builtin, find

import tiny
from helpers import ROOT

trl = pytest.importorskip("trl")
Dataset = pytest.importorskip("datasets").Dataset

from perstep.integrations.trl import GRPOTrainer  # noqa: E402

pytestmark = pytest.mark.slow

SEEN = 99  # the token that stands for an observation
GAMES = [  # each turn's tokens, state and reward; then the outcome
    ([([7, 8], "a", 0.0), ([9], "b", 0.5), ([4, 5, 2], "c", 0.0)], 1.0),
    ([([7, 2], "a", 0.0)], 0.0),
    ([([6], "a", -0.25), ([8, 8, 8], "b", 0.0)], 0.0),
    ([([5, 5], "a", 0.0), ([3], "c", 0.0), ([4], "b", 0.0), ([9, 2], "c", 0.25)], 0.5),
]


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("CI", "1")


def game(number):
    """Rollouts are numbered across the batch. The second group has other outcomes."""
    turns, outcome = GAMES[number % 4]
    return turns, outcome if number < 4 else 2 - 3 * outcome


def rollout(prompts, trainer, keys=("step_rewards", "step_states"), **changes):
    first, rows = trainer.accelerator.process_index * len(prompts), []
    for number in range(first, first + len(prompts)):
        turns, outcome = game(number)
        ids = [i for action, *_ in turns for i in [SEEN, SEEN, *action]][2:]
        extra = {"step_states": [t[1] for t in turns], "step_rewards": [t[2] for t in turns]}
        row = {"prompt_ids": [10 + number, 11], "completion_ids": ids, "logprobs": [0.0] * len(ids)}
        row |= {"env_mask": [int(i != SEEN) for i in ids], "result": outcome}
        rows.append(row | {key: extra[key] for key in keys})
    return {key: [row[key] for row in rows] for key in rows[0]} | changes


def result(result, **_):
    return result


def build(folder, kind=GRPOTrainer, config=(), **given):
    """Two groups of four, in micro-batches of two: one SGD step, whose size is the gradient."""
    args = {
        "num_generations": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 4,
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_grad_norm": 0,
        "gradient_checkpointing": False,
        "bf16": False,
        "use_cpu": True,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    data = Dataset.from_list([{"prompt": "go", "level": 3}] * 2)
    usual = {"reward_funcs": result, "rollout_func": rollout, "train_dataset": data}
    usual |= {"processing_class": tiny.tokenizer()}
    config = trl.GRPOConfig(str(folder), **args | dict(config))
    return kind(tiny.model(), args=config, **usual | given)


def train(trainer):
    """Return the change in the weights, and by rollout the advantages that reached the loss."""
    reached, compute = {}, trainer._compute_loss

    def watched(model, inputs):
        learned = inputs["completion_mask"] * inputs.get("tool_mask", 1)
        advantages = inputs["advantages"].view(len(learned), -1).expand_as(learned)
        for prompt, row, mask in zip(inputs["prompt_ids"], advantages, learned, strict=True):
            reached[prompt[0].item() - 10] = row[mask.bool()].tolist()
        return compute(model, inputs)

    trainer._compute_loss = watched
    trainer.train()
    pairs = zip(trainer.model.parameters(), tiny.model().parameters(), strict=True)
    return torch.cat([(new - old).detach().flatten() for new, old in pairs]), reached


def expected(method, unscored=(), **settings):
    """Each rollout's advantages by token, from the same games written as a log."""
    log = [
        {
            "group": number // 4,
            "steps": [{"state": state, "reward": reward} for _, state, reward in game(number)[0]],
            "outcome": None if number in unscored else game(number)[1],
        }
        for number in range(8)
    ]
    return {
        number: [
            step.advantage
            for step, (action, *_) in zip(episode.steps, game(number)[0], strict=True)
            for _ in action
            if step.advantage is not None
        ]
        for number, episode in enumerate(perstep.assign_credit(log, method, **settings))
    }


def near(advantages):
    return {number: pytest.approx(row, abs=1e-6) for number, row in advantages.items()}


def ascent(advantages):
    """The policy gradient by stock `transformers`, one turn at a time, as a mean over tokens."""
    stock, terms = tiny.model(), []
    for number, row in advantages.items():
        context, logprobs = [10 + number, 11], []
        for action, *_ in game(number)[0]:
            logprobs += tiny.stock_logprobs(stock, context, action)
            context = [*context, *action, SEEN, SEEN]
        terms += [a * logprob for a, logprob in zip(row, logprobs, strict=bool(row))]
    torch.stack(terms).mean().backward()
    return torch.cat([weight.grad.flatten() for weight in stock.parameters()])


@pytest.mark.parametrize(("method", "settings"), [("gigpo", {"gamma": 0.5}), ("graph", {})])
def test_each_turn_learns_from_its_own_advantage(tmp_path, method, settings):
    change, reached = train(build(tmp_path, method=method, **settings))
    assert reached == near(wanted := expected(method, **settings))
    assert len(set(reached[3])) > 1
    assert torch.allclose(change, ascent(wanted), atol=1e-5)


@pytest.mark.parametrize(
    "config", [{}, {"loss_type": "grpo"}, {"mask_truncated_completions": True, "num_iterations": 2}]
)
def test_grpo_reproduces_trls_own_update(tmp_path, config):
    weights = {"reward_weights": [1.0, -0.5], "max_steps": 2, "learning_rate": 0.1}
    same = {"config": config | weights, "rollout_func": partial(rollout, keys=())}
    same["reward_funcs"] = [result, lambda completion_ids, **_: [len(c) for c in completion_ids]]
    theirs, their_advantages = train(build(tmp_path, trl.GRPOTrainer, **same))
    ours, our_advantages = train(build(tmp_path, method="grpo", eps=1e-4, **same))
    assert our_advantages == near(their_advantages)
    assert theirs.norm() > 0.01
    assert torch.allclose(ours, theirs, atol=1e-6)


def test_an_unscored_episode_enters_no_baseline_no_loss_and_no_token_count(tmp_path):
    def mostly(result, **_):
        return [None if number == 3 else x for number, x in enumerate(result)]

    trainer = build(tmp_path, method="gigpo", reward_funcs=mostly)
    change, reached = train(trainer)
    assert reached[3] == []
    assert torch.allclose(change, ascent(expected("gigpo", unscored=[3])), atol=1e-5)
    assert trainer.state.log_history[-1]["perstep/unscored"] == 1


def test_the_hook_sees_each_episode_with_its_row(tmp_path):
    numbers = iter(range(8))

    def annotate(episode, row, environment):
        assert (row["level"], episode.messages[0]["content"], environment) == (3, "go", None)
        for step, (ids, state, reward) in zip(episode.steps, game(next(numbers))[0], strict=True):
            assert step.text == tiny.tokenizer().decode(ids, skip_special_tokens=True)
            step.state = {"room": Image.new("L", (2, 2), ord(state))}
            step.reward = np.float32(reward)

    bare = partial(rollout, keys=())
    trainer = build(tmp_path, method="gigpo", on_episode=annotate, rollout_func=bare)
    assert train(trainer)[1] == near(expected("gigpo"))


class Counter:
    def reset(self, **_):
        self.gains = []

    def add(self, n: int) -> int:
        """Add a number.

        Args:
            n: The number.
        """
        self.gains.append(n)
        return sum(self.gains)

    def get_reward(self):
        return float(sum(self.gains) == 3)


def test_turns_of_trls_own_tool_loop_get_rewards_from_their_environment(tmp_path):
    tokenizer = tiny.tokenizer(trl.chat_template_utils.qwen3_chat_template)
    call = '<tool_call>\n{{"name": "add", "arguments": {{"n": {}}}}}\n</tool_call>'.format
    rounds = iter([[call(1), call(5), "no", call(3)], [call(2), "no", "yes"], ["yes"]])
    episodes = []

    def scripted(*_, **__):
        ids = [tokenizer.encode(text + "<|im_end|>") for text in next(rounds)]
        return (ids, None) if trl.__version__.startswith("1.9.") else (ids, None, None)

    def annotate(episode, row, environment):
        for step, gain in zip(episode.steps, environment.gains, strict=False):
            step.reward = -gain / 10
        episodes.append(episode)

    trainer = build(
        tmp_path,
        config={"gradient_accumulation_steps": 2, "max_completion_length": 400},
        method="gigpo",
        on_episode=annotate,
        environment_factory=Counter,
        processing_class=tokenizer,
        rollout_func=None,
        reward_funcs=None,
        train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": "3"}]}]),
    )
    trainer._generate_single_turn = scripted
    change, _ = train(trainer)
    assert [[s.reward for s in e.steps] for e in episodes] == [
        [-0.1, -0.2, 0],
        [-0.5, 0],
        [0],
        [-0.3, 0],
    ]
    assert [e.outcome for e in episodes] == [1, 0, 0, 1]
    second = episodes[0].steps[1]
    assert perstep.core.steps.calls(second)[0][:2] == ("add", {"n": 2})
    assert second.observation == [{"role": "tool", "name": "add", "content": "3"}]
    assert change.norm() > 0


def test_trls_own_sampling_trains_and_evaluates(tmp_path):
    def length(completions, **_):
        return [float(len(text)) for text in completions]

    config = {
        "max_completion_length": 4,
        "per_device_eval_batch_size": 2,
        "num_generations_eval": 2,
    }
    trainer = build(tmp_path, config=config, rollout_func=None, reward_funcs=length)
    assert train(trainer)[0].norm() > 0
    assert trainer.evaluate(trainer.train_dataset)["eval_perstep/unscored"] == 0


def in_one_of_two_processes(folder):
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{folder}/meet", world_size=2, rank=rank)
    config = {"gradient_accumulation_steps": 1, "ddp_backend": "gloo"}
    print(json.dumps(train(build(folder, config=config, method="gigpo"))[1]))


@pytest.mark.skipif(sys.platform != "linux", reason="it names Linux's loopback interface")
def test_a_group_that_spans_processes_is_gathered(tmp_path):
    code = f"import test_trl; test_trl.in_one_of_two_processes({str(tmp_path)!r})"
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    path = f"{ROOT}/tests:{ROOT}/tests/integrations:{os.environ.get('PYTHONPATH', '')}"
    shared |= {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    start = partial(subprocess.Popen, [sys.executable, "-c", code], stdout=subprocess.PIPE)
    workers = [start(env=os.environ | shared | {"RANK": r, "LOCAL_RANK": r}) for r in "01"]
    try:
        outputs = [json.loads(w.communicate(timeout=300)[0].splitlines()[-1]) for w in workers]
    finally:
        for worker in workers:
            worker.kill()
    wanted = near(expected("gigpo"))
    assert outputs == [{str(n): wanted[n] for n in numbers} for numbers in ((0, 1), (2, 3))]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "gigpo", "gama": 1}, "Did you mean 'gamma'"),
        ({"method": "ppo"}, "runs only in `perstep train`"),
        ({"config": {"importance_sampling_level": "sequence"}}, "must be 'token'"),
        ({"config": {"multi_objective_aggregation": "normalize_then_sum"}}, "weighted sum"),
        ({"rollout_func": partial(rollout, step_rewards=[[0]] * 8)}, "a rollout has 3 turns"),
        ({"rollout_func": partial(rollout, step_rewards=[[0]])}, "each of 8 rollouts"),
        ({"rollout_func": partial(rollout, env_mask=[[1]] * 8)}, "a 0 or a 1 for each token"),
        ({"on_episode": lambda *_: [1.0]}, "in place"),
        ({"on_episode": lambda e, *_: setattr(e.steps[0], "reward", "x")}, r"steps\[0\].reward"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, given, message):
    with pytest.raises(InputError, match=message):
        build(tmp_path, **given).train()


def test_an_untested_trl_is_warned_of_and_its_checks_change_nothing(tmp_path, monkeypatch, caplog):
    unchecked, _ = train(build(tmp_path))
    assert "tested with" not in caplog.text
    monkeypatch.setattr(trl, "__version__", "1.100.0.dev0")
    assert torch.equal(train(build(tmp_path))[0], unchecked)
    assert "This is TRL 1.100.0.dev0" in caplog.text


def after(change):
    return lambda stock: lambda *args, **kwargs: change(stock(*args, **kwargs))


def before_loss(change):
    return lambda stock: lambda self, model, inputs, **_: stock(self, model, change(inputs))


def changing(key, change):
    return lambda batch: batch | {key: change(batch[key])}


def without(key):
    return lambda batch: {name: value for name, value in batch.items() if name != key}


SCORE = "_generate_and_score_completions"
CHANGES = {  # what a later TRL might do to a method, by the fault that is then named
    "_generate has other results": ("_generate", after(lambda out: (*out[:2], *out[3:]))),
    "another shape": ("_calculate_rewards", after(lambda rewards: rewards.sum(1))),
    "lacks ..advantages": (SCORE, after(without("advantages"))),
    "is not the rollouts": (SCORE, after(changing("completion_ids", lambda ids: ids.flip(0)))),
    "not those that were credited": (
        "_prepare_inputs",
        after(changing("completion_ids", lambda ids: ids.roll(1, 1))),
    ),
    "an advantage and a mask": (
        "compute_loss",
        before_loss(changing("advantages", lambda each: each.mean(1))),
    ),
    "a mask for each token": ("compute_loss", before_loss(without("tool_mask"))),
}


@pytest.mark.parametrize("fault", CHANGES)
def test_a_changed_private_method_is_refused_before_a_weight_moves(tmp_path, monkeypatch, fault):
    name, change = CHANGES[fault]
    monkeypatch.setattr(trl, "__version__", "2.0.0")
    monkeypatch.setattr(trl.GRPOTrainer, name, change(getattr(trl.GRPOTrainer, name)))
    trainer = build(tmp_path)
    with pytest.raises(InputError, match=f"TRL 2.0.0 cannot be used: .*{fault}.* 1.9 to"):
        trainer.train()
    assert all(map(torch.equal, trainer.model.parameters(), tiny.model().parameters()))


def test_a_private_method_that_is_gone_is_named(tmp_path, monkeypatch):
    monkeypatch.delattr(trl.GRPOTrainer, "_calculate_rewards")
    with pytest.raises(InputError, match="it has no _calculate_rewards"):
        build(tmp_path)


@pytest.mark.parametrize(
    ("method", "named"),
    [("gspo", "ratio = 'sequence'"), ("cispo", ", cispo."), ("dapo", "dynamic_sampling")],
)
def test_what_a_recipe_leaves_to_trl_is_named(tmp_path, caplog, method, named):
    build(tmp_path, method=method)
    assert named in caplog.text


@pytest.mark.parametrize("name", [recipe.name for recipe in builtin() if recipe.family == "credit"])
def test_only_a_method_that_needs_values_is_refused_and_a_judge_left_out_is_named(name, caplog):
    judges = {s.name for s in find(name).stages if hasattr(s, "judge") and (s.live or s.uses)}
    if "value" in judges:
        with pytest.raises(InputError, match="`perstep train`"):
            RowCredit(name, {})
    else:
        RowCredit(name, {})
        assert all(f"the judge {judge}" in caplog.text for judge in judges)


def test_a_key_that_is_nearly_ours_is_pointed_out(tmp_path, caplog):
    build(tmp_path, rollout_func=partial(rollout, keys=(), step_reward=[[0]] * 8)).train()
    assert "Did you mean 'step_rewards'?" in caplog.text


def test_the_example_trains(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = import_file(ROOT / "examples" / "trl_turns.py").trainer_of(model_folder)
    trainer.train()
    assert [row["perstep/unscored"] for row in trainer.state.log_history[:2]] == [0, 0]
