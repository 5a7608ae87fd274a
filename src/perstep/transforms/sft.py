"""Making SFT examples: choosing which steps are imitated, and how much."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from perstep.core.data import Data, SFTExample
from perstep.core.decision import Decision, decisions, is_learnable
from perstep.core.episode import Episode, Step
from perstep.core.errors import log
from perstep.core.excerpts import derived, excerpt, with_action
from perstep.core.grouping import groups, played
from perstep.core.protocols import Metrics
from perstep.core.ratings import Rater, is_success, rater
from perstep.core.steps import LABELS, Names, actions_of, rating
from perstep.transforms.rated_replies import rated_turns
from perstep.transforms.rules import Rule, function_of, holds, warn_if_absent


def make_sft(
    episodes: list[Episode],
    *,
    select: Rule | None = None,
    weight: Rule | None = None,
    prompt: Rule | None = None,
    target: Rule | None = None,
    learner: str | None = None,
) -> Data:
    """Imitate the episodes for which the rule `select` holds, each step by the rule `weight`.

    A step whose weight is missing or not above 0 is only context. `prompt` and `target` are
    functions of a `Decision`, which give other messages to show and another action to imitate. With
    either, each step is an example of its own, and is left out if one of them returns None. The
    recipe's model `learner` learns from the examples.
    """
    selects, weighs = function_of(select or (lambda _: True)), function_of(weight or (lambda _: 1))
    warn_if_absent(select, episodes)
    warn_if_absent(weight, episodes, of_steps=True)
    examples = []
    for episode in (episode for episode in played(episodes) if holds(selects(episode))):
        weights = [max(0.0, float(weighs(step) or 0)) for step in episode.steps]
        if not (prompt or target):
            examples += [SFTExample(episode, weights, learner)] if any(weights) else []
            continue
        for decision in filter(is_learnable, decisions(episode)):
            if weights[decision.place] and (made := _rewritten(decision, prompt, target)):
                examples.append(SFTExample(made, weights[decision.place], learner))
    return Data(episodes, examples)


def _rewritten(decision: Decision, prompt: Rule | None, target: Rule | None) -> Episode | None:
    shown = function_of(prompt)(decision) if prompt else decision.prompt
    action = function_of(target)(decision) if target else decision.step.action
    if shown is None or action is None:
        return None
    if not prompt:
        return with_action(decision.episode, decision.place, action)
    reply = decision.reply(action if target else None)
    return derived(decision.episode, [Step(action=reply)], shown, decision.tools)


def approved(episodes: list[Episode], *, labels: Names = LABELS) -> Data:
    """Imitate the steps that are rated above 0, and no others, however their episode ended."""
    return make_sft(episodes, weight=lambda step: (rating(step, labels) or 0) > 0)


def good_steps(episodes: list[Episode], *, labels: Names = LABELS) -> Data:
    """Imitate each good turn, and each correction. Wrong and unrated turns stay as context.

    These are the turns that `export --as sft` takes. Where nothing is rated good and no outcome is
    known, the episodes are demonstrations: every turn that is not wrong is good.
    """
    rate = _rater(played(episodes), labels)
    whole, corrections = [], []
    for episode in played(episodes):
        weights = [0.0] * len(episode.steps)
        for decision, reply, good, _ in rated_turns(episode, rate, Counter()):
            turn = _turn_of(decision)
            if reply != decision.reply():
                corrections.append(SFTExample(with_action(episode, turn.start, reply)))
            elif good:
                weights[turn.start : turn.stop] = [1.0] * len(turn)
        if any(weights):
            whole.append(SFTExample(episode, weights))
    return Data(episodes, whole + corrections)


def successes(
    episodes: list[Episode],
    *,
    keep_per_task: Annotated[int, Field(ge=1)] = 10,
    labels: Names = LABELS,
) -> tuple[Data, Metrics]:
    """Imitate, of each task, at most `keep_per_task` different successes. ReST-EM.

    The cap keeps easy tasks from crowding out the hard ones. A branch is imitated from its start.
    """
    chosen, solved = list[Episode](), 0
    for group in groups(played(episodes)):
        distinct = {actions_of(e): e for e in group if is_success(e, labels)}
        chosen += list(distinct.values())[:keep_per_task]
        solved += bool(distinct)
    if not chosen:
        log.warning("No episode of a round succeeded, so none is imitated: raise samples.")
    made = [SFTExample(excerpt(episode) if episode.shared else episode) for episode in chosen]
    return Data(episodes, made), {"kept": len(chosen), "tasks": solved}


def _rater(episodes: Sequence[Episode], labels: Names) -> Rater:
    rate = rater(labels)
    said = (rate.own(step) for episode in episodes for step in episode.steps)
    is_rated = any(verdict and verdict.good for verdict in said)
    has_outcomes = any(rate.success(episode) is not None for episode in episodes)
    return rate if is_rated or has_outcomes else replace(rate, unrated="good")


def _turn_of(decision: Decision) -> range:
    """Return the places of a turn's pieces, up to this one."""
    steps, start = decision.episode.steps, decision.place
    while start and steps[start].continues and not steps[start - 1].observation:
        start -= 1
    return range(start, decision.place + 1)
