"""Running a strategy with a scripted policy and plain judges, at either level."""

import random
import re
from copy import copy
from functools import partial
from typing import NamedTuple

import perstep
from perstep.core import threads
from perstep.core.arguments import resources_of
from perstep.core.episode import text_of
from perstep.core.settings import RunSettings
from perstep.engine import budget
from perstep.judges.feedback import add_feedback
from perstep.models.base import Request, Turn
from perstep.rollout.groups import Rollouts
from perstep.rollout.tasks import Tasks
from perstep.search.core import SearchSettings
from perstep.search.driver import searching
from perstep.search.replies import failure, reply
from perstep.search.scoring import JudgePanel, PanelJudge, Relayed
from perstep.search.session import SearchPlan


def words(text):
    """A scripted model's tokens."""
    return [hash(word) for word in re.findall(r"\S+", text)]


class Writer:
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
        self.prefills, self.max_tokens, self.temperature = prefills, max_tokens, 1.0
        self.prompts, self.said, self.temperatures = [], [], []

    def with_sampling(self, **changes):
        twin = copy(self)
        vars(twin).update(changes)
        return twin

    async def write(self, prompt):
        context = words(f"{text_of(prompt.messages)}\n{prompt.opening}")
        most = max(map(len, map(words, prompt.choices))) if prompt.choices else self.max_tokens
        async with budget.writing(id(self.prompts), context, most) as call:
            said = self.say(prompt, random.Random(f"{prompt.seed}/{len(prompt.past)}"))
            call.wrote = words(text_of(said))[:most]
            call.used = len(call.wrote)
            self.prompts.append(prompt)
            self.said.append(said)
            self.temperatures.append(self.temperature)
        if isinstance(said, str):
            said = {"role": "assistant", "content": prompt.opening + said}
        usage = {"input_tokens": len(context), "output_tokens": len(call.wrote)}
        return perstep.Step(action=said, meta={"usage": usage})


def plan_of(strategy, policy=None, judge=(), models=None, chat=None, **settings):
    """`judge` is a plain function, or a list or dict of them. One that takes `chat` is lent it.

    `models` are further `Writer`s by name. `ask` goes to the policy, or to `judge_model` among
    those. Settings are the search's (`budget_tokens`, `aggregate`, `reveal`...) or the strategy's.
    """
    if not isinstance(judge, dict):
        judges = [judge] if callable(judge) else judge
        judge = {getattr(one, "func", one).__name__: one for one in judges}
    panel = []
    for source, one in judge.items():
        borrows = "chat" if chat and "chat" in resources_of(one) else None
        lent = partial(one, chat=Relayed(chat)) if borrows else one
        panel.append(PanelJudge(source, partial(add_feedback, judge=lent, source=source), borrows))
    shared = {
        key: settings.pop(key) for key in list(settings) if key in SearchSettings.model_fields
    }
    everyone = {None: policy or Writer()} | (models or {})

    async def writers(name):
        return everyone[name]

    return SearchPlan(
        partial(strategy, **settings), SearchSettings(**shared), JudgePanel(panel), writers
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
    team = plan_of(strategy, policy, judge, **settings)
    rollouts = Rollouts(None, env, "test", RunSettings(seed=seed, **run or {}), "p/")
    episodes = searching(rollouts, team, None).collect(Tasks(seed).held_out(tasks), 1, "run")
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
    team = plan_of(strategy, policy, judge, level="reply", **settings)
    step, result = threads.run(reply(team, Request(shown, tools, choices, seed, turns)), 60)
    if not step:
        raise failure(result)
    return step, result.nodes
