"""Policies that learn a long task, all with perstep's default loss and optimiser.

Each is a generator of the policy, as a probability for every move, before each update.
"""

import math
import tempfile
from bisect import bisect_left
from functools import lru_cache
from itertools import count
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from transformers.utils import logging

import perstep
from perstep.api.logs import crediting
from perstep.api.rollouts import rollouts_of
from perstep.api.trainer_setup import learners_of
from perstep.audit.exact import Rules
from perstep.config.flat import gather
from perstep.config.resolve import resolve
from perstep.core.episode import canonical, text_of
from perstep.core.settings import TrainSettings
from perstep.rollout.plan import Plan
from perstep.rollout.tasks import Tasks
from perstep.trainer.context import Context, run_stages
from perstep.trainer.objectives.policy_gradient import fading

GROUP = 16  # episodes in an update, all of one group
# Estimators are compared under one loss, and not each under its paper's.
SAME_LOSS = {
    "entropy": 0.05,
    "barrier": 0.06,
    "explore": "choices",
    "kl": 0.0,
    "agg": "token-mean",
    "normalize_advantages": True,
}

logging.disable_progress_bar()


def on_engine(make_env, rules, method, settings, seed, model=None):
    """Train `model` with LoRA, or the small transformer from scratch, as `perstep train` does."""
    given = {"env": make_env, "method": method, "seed": seed, "dtype": "float32", "history": 0}
    given |= {"tasks": 1, "samples": GROUP, "max_steps": make_env().horizon} | SAME_LOSS | settings
    with tempfile.TemporaryDirectory() as folder:
        source = {"model": model} if model else small_transformer(rules, Path(folder), seed)
        config = resolve(TrainSettings, gather(None, given | source))
        learners = learners_of(config)
        yield from updates(config, learners, rules, seed)  # a reference is read from the folder


def updates(config, learners, rules, seed):
    context, tasks = context_of(config, learners), Tasks(seed)
    rollouts, memory = context.get("rollouts"), context.get("memory")
    bound = config.method_settings, context
    stages, playing = config.method.stages(*bound), config.method.rollout_stages(*bound)
    prompts, rows = views(rules)
    for number in count(1):
        chances = rollouts.policy.score_choices(prompts.values())
        yield chances.reshape(len(prompts), -1)[rows].ravel()
        plan = Plan(number, tasks.training(number, 1), rollouts, tasks, playing, memory=memory)
        run_stages(stages, perstep.Data(plan.play()), context)


def context_of(config, learners):
    """Return what a method's stages can use while these models learn."""
    engine = learners["policy"].engine
    rollouts = rollouts_of(config, engine)
    return Context(engine=lambda: engine, rollouts=lambda: rollouts, memory={}, learners=learners)


def table(make_env, rules, method, settings, seed):
    """Train a softmax for each observation."""
    logits = torch.zeros(len(views(rules)[0]), len(make_env.func.actions), requires_grad=True)
    return directly(lambda: logits, [logits], make_env(), rules, method, settings, seed)


def off_engine(make_env, rules, method, settings, seed):
    """Train the small transformer on all observations at once: ten times as fast, for tuning."""
    with tempfile.TemporaryDirectory() as folder:
        small_transformer(rules, Path(folder), seed)
        model = LlamaForCausalLM.from_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [prompt.messages for prompt in views(rules)[0].values()]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    actions = tokenizer.convert_tokens_to_ids(list(make_env.func.actions))

    def logits():
        return model(ids["input_ids"], logits_to_keep=1, use_cache=False).logits[:, 0, actions]

    return directly(logits, list(model.parameters()), make_env(), rules, method, settings, seed)


def directly(logits, weights, env, rules, method, settings, seed):
    """Train any function that gives a row of logits for each observation."""
    settings, rng = dict(settings), np.random.default_rng(seed)
    optimiser = torch.optim.Adam(weights, settings.pop("learning_rate"), (0.9, 0.99), fused=True)
    prompts, rows = views(rules)
    row_of = {view: row for row, view in enumerate(prompts)}
    context = Context(memory={})
    recipe = crediting(method, context)
    stages = recipe.stages(recipe.choose(settings), context)

    def choose(observation):
        return env.actions[bisect_left(bounds[row_of[observation]], rng.random())]

    for done in count():
        logprobs = logits().log_softmax(-1)
        policy = logprobs.detach().double().softmax(-1).numpy()
        yield policy[rows].ravel()
        bounds = policy.cumsum(1)[:, :-1].tolist()
        played = [play(env, choose, seed * 10**6 + done, sample) for sample in range(GROUP)]
        credited = run_stages(stages, perstep.Data(played), context).episodes
        steps = [step for episode in credited for step in episode.steps]
        advantages = torch.tensor([step.advantage for step in steps])
        advantages /= advantages.square().mean().sqrt().clamp(min=1e-6)
        seen = logprobs[[row_of[step.meta["saw"]] for step in steps]]
        taken = seen[range(len(steps)), [env.actions.index(step.text) for step in steps]]
        entropy = -(seen.exp() * seen).sum(1) / math.log(len(env.actions))
        exploring = fading(done, 100) * (0.05 * entropy + 0.06 * seen.mean(1))
        optimiser.zero_grad()
        (-advantages * taken - exploring).mean().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()


def play(env, choose, seed, sample):
    """Return one episode, in which `choose` maps an observation to an action."""
    observation, info = env.reset(seed=seed, options={"sample": sample})
    steps, ended, opening = [], False, [{"role": "user", "content": observation}]
    while not ended and len(steps) < env.horizon:
        state, saw, action = info["state"], observation, choose(observation)
        observation, reward, ended, _, info = env.step(action)
        steps.append(_step(state, saw, action, observation, reward))
    success = reward >= 1 if ended else False
    return perstep.Episode(group=seed, messages=opening, steps=steps, outcome=0.0, success=success)


@lru_cache(20_000)
def _step(state, saw, action, observation, reward):
    """Estimators copy the steps that they credit, so episodes can share one."""
    given = {"action": action, "observation": observation, "reward": reward}
    return perstep.Step(state=canonical(state), meta={"saw": saw}, **given)


def views(rules: Rules):
    """Return the distinct prompts by their text, and each state's place among them."""
    texts = [text_of(prompt.messages) for prompt in rules.prompts]
    prompts = dict(zip(texts, rules.prompts, strict=True))
    return prompts, [list(prompts).index(text) for text in texts]


def small_transformer(rules: Rules, folder: Path, seed: int):
    text = " ".join(" ".join([text_of(p.messages), *p.choices]) for p in rules.prompts)
    return small_llama(text, folder, seed)


def small_llama(text: str, folder: Path, seed: int):
    """Save a random Llama of two layers and width 64, with a token for each word of the text."""
    words = ["<end>", "<unknown>", "user", "assistant", *sorted(set(text.split()))]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", chat_template=template
    ).save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=len(words), num_attention_heads=4, eos_token_id=0, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return {"model": str(folder), "lora_rank": 0}
