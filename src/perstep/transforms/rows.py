"""From episodes to the rows of each kind of data set."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from perstep.episode import Episode, Message
from perstep.formats import datasets
from perstep.formats.datasets import Row, Shaper
from perstep.steps import action_message, seen_messages
from perstep.transforms.examples import Example, examples, rated_steps
from perstep.transforms.pairs import pairs
from perstep.transforms.verdicts import Rater


class Draft(NamedTuple):
    """A row to be made, the episode that it comes from, and why each of its labels is as it is."""

    make: Callable[[], Row]
    episode: Episode
    grounds: Sequence[str]


Kind: TypeAlias = Callable[[Sequence[Episode], Rater, Counter[str]], Iterator[Draft]]


def sft(episodes: Sequence[Episode], rate: Rater, dropped: Counter[str]) -> Iterator[Draft]:
    """A row for each good turn. TRL puts no loss on a prompt, and any other turn is only there."""
    shaper = Shaper()
    for episode in episodes:
        for decision, reply, good, by in examples(episode, rate, dropped):
            if good:
                make = partial(shaper.chat, decision.prompt, decision.tools, completion=reply)
                yield Draft(make, episode, [_ground(good, by)])
            else:
                dropped[f"turns that are {_ground(good, by)}"] += 1


def kto(episodes: Sequence[Episode], rate: Rater, dropped: Counter[str]) -> Iterator[Draft]:
    """A row for each turn that is good or wrong."""
    shaper = Shaper()

    def row(example: Example) -> Row:
        decision, reply, good, _ = example
        return shaper.chat(decision.prompt, decision.tools, completion=reply) | {"label": good}

    for episode in episodes:
        for example in examples(episode, rate, dropped):
            yield Draft(partial(row, example), episode, [_ground(example.good, example.by)])


def dpo(episodes: Sequence[Episode], rate: Rater, dropped: Counter[str]) -> Iterator[Draft]:
    """A row for each correction, and for each place where trials fork."""
    shaper, paired = Shaper(), set()
    for decision, chosen, rejected, by in pairs(episodes, rate):
        paired.add(id(decision.episode))
        make = partial(
            shaper.chat, decision.prompt, decision.tools, chosen=chosen, rejected=rejected
        )
        yield Draft(make, decision.episode, [f"pairs from {by}"])
    dropped["unsuccessful episodes with no correction and no new fork from a better trial"] += sum(
        rate.success(episode) is False and id(episode) not in paired for episode in episodes
    )


def stepwise(episodes: Sequence[Episode], rate: Rater, dropped: Counter[str]) -> Iterator[Draft]:
    """A row for each episode, up to its last label. A step with none joins the next one's text."""
    for episode in episodes:
        steps, grounds = [], []
        pending: list[Message] = []
        for decision, verdict in rated_steps(episode, rate, dropped):
            pending += [action_message(decision.step)] * (decision.step.action is not None)
            if verdict.good is not None:
                steps.append((pending, verdict.good))
                grounds.append(_ground(verdict.good, verdict.by))
                pending = []
            pending += seen_messages(decision.step)
        if steps:
            prompt = episode.messages or episode.steps[0].context or []
            yield Draft(partial(datasets.stepwise, prompt, steps), episode, grounds)


KINDS: dict[str, Kind] = {"sft": sft, "dpo": dpo, "kto": kto, "stepwise": stepwise}


def _ground(good: bool, by: str) -> str:
    return f"{'good' if good else 'wrong'} by {by}"
