"""Running a strategy with a scripted policy and plain judges, at either level."""

import random
import re
from functools import partial
from typing import NamedTuple

import perstep
from perstep.core import threads
from perstep.core.arguments import resources_of
from perstep.core.episode import text_of
from perstep.core.settings import PolicySettings, RunSettings
from perstep.engine import budget
from perstep.models.base import Model, Request, Turn
from perstep.rollout.groups import Rollouts
from perstep.rollout.tasks import Tasks
from perstep.search.core import SearchSettings
from perstep.search.driver import searching
from perstep.search.replies import failure, reply
from perstep.search.scoring import JudgePanel, PanelJudge
from perstep.search.session import SearchPlan


def words(text):
    """A scripted model's tokens."""
    return [hash(word) for word in re.findall(r"\S+", text)]


class Writer(Model):
    """A policy that says `say(prompt, rng)`, or else picks any choice. Its tokens are words.

    `prompt` has `messages`, `tools`, `choices` and `opening`. `say` returns what follows the
    opening, or a message. A list is said in turn. Like a server that can prefill, it writes to the
    end of the reply, of which a search keeps the paragraphs that it asked for.
    `prompts` and `said` hold all that it was asked, and answered.
    """

    def __init__(self, say=None, prefills=True, max_tokens=50):
        if isinstance(say, list):
            say = partial(lambda script, *_: script.pop(0), list(say))
        self.say = say or (lambda prompt, rng: rng.choice(prompt.choices))
        self.prefills, self._settings = prefills, PolicySettings(max_tokens=max_tokens)
        self.prompts, self.said, self.temperatures = [], [], []

    async def generate(self, prompt):
        limit, temperature = self._settings.max_tokens, self._settings.temperature
        context = words(f"{text_of(prompt.messages)}\n{prompt.opening}")
        most = max(map(len, map(words, prompt.choices))) if prompt.choices else limit
        async with budget.writing(id(self.prompts), context, most) as call:
            said = self.say(prompt, random.Random("{}/{}".format(*prompt.seeds)))
            call.wrote = words(text_of(said))[:most]
            call.used = len(call.wrote)
            self.prompts.append(prompt)
            self.said.append(said)
            self.temperatures.append(temperature)
        if isinstance(said, str):
            said = {"role": "assistant", "content": prompt.opening + said}
        usage = {"input_tokens": len(context), "output_tokens": len(call.wrote)}
        return perstep.Step(action=said, meta={"usage": usage})


def plan_of(strategy, policy=None, judge=(), models=None, chat=None, **settings):
    """`judge` is a plain function, or a list or dict of them. One that takes `chat` is given it.

    `models` are further `Writer`s by name. `ask` goes to the policy, or to `judge_model` among
    those. Settings are the search's (`budget_tokens`, `aggregate`, `reveal`...) or the strategy's.
    """
    if not isinstance(judge, dict):
        judges = [judge] if callable(judge) else judge
        judge = {getattr(one, "func", one).__name__: one for one in judges}
    panel = []
    for source, one in judge.items():
        uses = "chat" if chat and "chat" in resources_of(one) else None
        panel.append(PanelJudge(source, partial(one, chat=chat) if uses else one, uses))
    shared = {
        key: settings.pop(key) for key in list(settings) if key in SearchSettings.model_fields
    }
    everyone = {None: policy or Writer()} | (models or {})

    async def model_named(name):
        return everyone[name]

    return SearchPlan(
        partial(strategy, **settings), SearchSettings(**shared), JudgePanel(panel), model_named
    )


class Played(NamedTuple):
    """The chosen episode of each task, and the whole log."""

    chosen: list
    episodes: list

    @property
    def one(self):
        [chosen] = self.chosen
        return chosen


def played(strategy, env, policy=None, judge=(), *, tasks=1, seed=0, run=None, **settings):
    """Play by a search, as `perstep run` does. `run` holds settings such as `max_steps`."""
    plan = plan_of(strategy, policy, judge, **settings)
    rollouts = Rollouts(None, env, "test", RunSettings(seed=seed, **run or {}), "p/")
    episodes = searching(rollouts, plan, None).collect(Tasks(seed).held_out(tasks), 1, "run")
    return Played([e for e in episodes if e.meta["search"]["chosen"]], episodes)


def replied(
    strategy,
    policy,
    judge=(),
    *,
    messages="Go.",
    past=(),
    tools=(),
    choices=None,
    seed=0,
    **settings,
):
    """Search for one reply, and return it as a step with the search's nodes, or raise.

    `past` holds earlier turns, as pairs of an action and what answered it.
    """
    shown = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    turns = []
    for action, answer in past:
        step = perstep.Step(action={"role": "assistant", "content": action})
        step.observation = [{"role": "user", "content": answer}]
        turns.append(Turn(shown, list(tools), step))
        shown = [*shown, step.action, *step.observation]
    plan = plan_of(strategy, policy, judge, level="reply", **settings)
    step, result = threads.run(reply(plan, Request(shown, tools, choices, seed, turns)), 60)
    if not step:
        raise failure(result)
    return step, result.nodes
