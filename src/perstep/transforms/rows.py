"""From episodes to the rows of each kind of data set."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from perstep.core.decision import Decision
from perstep.core.episode import Episode, Message, content_of
from perstep.core.ratings import Rater
from perstep.core.steps import action_message, reasoning_of, seen_messages
from perstep.formats import datasets
from perstep.formats.datasets import Row, Shaper
from perstep.transforms.rated_replies import RatedReply, rated_steps, rated_turns
from perstep.transforms.step_pairs import pairs


class Draft(NamedTuple):
    """A row to be made, the episode that it comes from, and why each of its labels is as it is.

    Where the row before can take its turn instead, `addition` makes the messages to add there.
    """

    make: Callable[[], Row]
    episode: Episode
    grounds: Sequence[str]
    addition: Callable[[], list[Message]] | None = None


Kind: TypeAlias = Callable[[Sequence[Episode], Rater, Counter[str]], Iterator[Draft]]


def sft(episodes: Sequence[Episode], rate: Rater, dropped: Counter[str]) -> Iterator[Draft]:
    """A row for each unbroken run of good turns. Any other turn is only in later prompts."""
    shaper = Shaper()

    def row(example: RatedReply) -> Row:
        return shaper.chat(
            example.decision.prompt, example.decision.tools, completion=example.reply
        )

    for episode in episodes:
        before: RatedReply | None = None
        has_thought = False
        for example in rated_turns(episode, rate, dropped):
            decision, reply, good, by = example
            if not good:
                dropped[f"turns that are {_ground(good, by)}"] += 1
                continue
            seen = _seen_between(before, decision, has_thought) if before else None
            addition = None if seen is None else partial(shaper.turn, seen, reply)
            yield Draft(partial(row, example), episode, [_ground(good, by)], addition)
            before, has_thought = example, _thinks(reply) or (has_thought and seen is not None)


def _seen_between(before: RatedReply, after: Decision, has_thought: bool) -> list[Message] | None:
    """Return the messages between two turns, if the second can follow the first in one row.

    Chat templates drop the reasoning before a user's message, so that it would not be learned.
    """
    added = after.since(before.decision)
    if not added or added[0] != before.reply or after.tools != before.decision.tools:
        return None
    seen = added[1:]
    roles = {message.get("role", "user") for message in seen}
    return None if "assistant" in roles or (has_thought and "user" in roles) else seen


def _thinks(reply: Message) -> bool:
    return bool(reasoning_of(reply)) or "</think>" in content_of(reply)


def kto(episodes: Sequence[Episode], rate: Rater, dropped: Counter[str]) -> Iterator[Draft]:
    """A row for each turn that is good or wrong."""
    shaper = Shaper()

    def row(example: RatedReply) -> Row:
        decision, reply, good, _ = example
        return shaper.chat(decision.prompt, decision.tools, completion=reply) | {"label": good}

    for episode in episodes:
        for example in rated_turns(episode, rate, dropped):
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
