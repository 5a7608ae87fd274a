"""The reply level: a search for one reply, whose steps are its paragraphs. None is executed."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, pairwise
from random import Random
from typing import Any

from perstep.core.decision import decisions
from perstep.core.episode import Episode, Message, Step, Tokens, Tool
from perstep.core.pieces import Cut, cut_step, paragraphs, sentences, spaced, words_of
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.core.steps import action_message
from perstep.engine.budget import OutOfBudgetError
from perstep.evaluate.success import SEARCH
from perstep.models.base import Act, Request, Turn
from perstep.models.reply_format import FREE, requested_format, requesting_format
from perstep.rollout.branches import copy_of
from perstep.rollout.echoes import news
from perstep.rollout.play import RefusedError, append, unadvised
from perstep.search.core import SearchSettings
from perstep.search.episodes import begun
from perstep.search.reveal import blind_step
from perstep.search.session import Order, Result, SearchPlan, Session, reason


def _lines(text: str) -> list[int]:
    return spaced(text, (match.end() for match in re.finditer(r"\n(?:[ \t\r]*\n)*", text)))


_CUTS: dict[str, Callable[[str], list[int]]] = {
    "paragraph": paragraphs,
    "line": _lines,
    "sentence": sentences,
}


class Replies:
    """Where there are tools or choices, a reply is one step."""

    executes = False

    def __init__(self, prompt: Request, name: str, settings: SearchSettings) -> None:
        is_whole = prompt.tools or prompt.choices or prompt.format != FREE
        self._cuts = None if is_whole else _CUTS.get(settings.pieces)
        self._prompt, tools = prompt, list(prompt.tools)
        self.root = Episode(id=name, group=name, tools=tools, steps=[], status="open")
        self.root.messages = unadvised(prompt.past[0]) if prompt.past else prompt.messages
        for turn in prompt.past:
            notes = turn.step.meta.get(SEARCH, {}).get("notes", ())
            self.root.steps.append(blind_step(turn.step, settings.reveal, notes))
        if self.root.steps and not self.root.steps[-1].observation:
            self.root.steps[-1].observation = news(prompt.messages)

    async def grow(
        self, node: Episode, name: str, order: Order
    ) -> tuple[Episode, Exception | None]:
        kept = list(map(copy_of, node.steps[: order.keep]))
        child = self.root.model_copy(update={"id": name, "steps": kept, "feedback": [], "meta": {}})
        goal = order.keep + order.steps if order.steps else None
        try:
            while child.status == "open" and (goal is None or len(child.steps) < goal):
                await self._extend(child, order, goal)
        except (OutOfBudgetError, ContextOverflowError, ModelError) as error:
            return child, error
        return child, None

    def record(self, node: Episode) -> Episode:
        return node

    async def _extend(self, child: Episode, order: Order, goal: int | None) -> None:
        """Add what one call writes: a local model's next paragraph, or all that a server says."""
        earlier = child.steps[len(self.root.steps) :]
        prompt = self._prompt._replace(seed=order.seed + len(earlier), begun=earlier)
        start = order.start * (len(child.steps) == order.keep)
        prompt = begun(prompt, start or prompt.start * (not earlier))
        cuts, place, has_paused = self._cuts, len(prompt.opening), False

        def pause(text: str) -> bool:
            nonlocal has_paused
            ends = cuts(f"{text}.") if cuts and "\n" in text[place:] else []
            return (
                has_paused := any(
                    text[place:end].strip() or prompt.start for end in ends if end > place
                )
            )

        step = await order.write(prompt._replace(pause=pause if cuts else None), True)
        if not cuts:
            pieces, goes_on = [step], False
        elif order.action:
            pieces, goes_on = [step], len(step.text) in cuts(f"{step.text}.")
        else:
            said = words_of(step)[len(prompt.opening) - len(prompt.start) :]
            opened = {} if earlier else action_message(step)  # the first piece has the reasoning
            step.action = opened | {"role": "assistant", "content": said}
            pieces, goes_on = [step] if has_paused else _pieces(step, cuts(said)), has_paused
        if goal and order.prefills and len(child.steps) + len(pieces) > goal:
            pieces, goes_on = pieces[: goal - len(child.steps)], True
        for piece in pieces:
            piece.continues = len(child.steps) > len(self.root.steps)
            piece.context = piece.context or step.context
            if piece.continues:
                child.steps.append(piece)
            else:
                append(child, piece, prompt.messages, list(prompt.tools))
        child.status = "open" if goes_on else "done"


def _pieces(step: Step, cuts: Sequence[int]) -> list[Step]:
    """The first has the call's usage. Ids are not cut, since nothing says where."""
    if not cuts:
        return [step]
    pieces = list(cut_step(step.model_copy(update={"tokens": None}), list(map(Cut, cuts))))
    for number, piece in enumerate(pieces):
        piece.meta = {
            key: value for key, value in step.meta.items() if key != "usage" or not number
        }
    return pieces


async def reply(
    plan: SearchPlan, prompt: Request, name: str = "reply"
) -> tuple[Step | None, Result]:
    """Search for one reply. Return it as one step, if there is one, and the whole search."""
    level = Replies(prompt, name, plan.settings)
    result = await Session(plan, level, prompt.seed).run()
    if not result.chosen:
        return None, result
    step = _joined(result.chosen, len(level.root.steps))
    score = result.chosen.meta[SEARCH].get("score")
    notes = sorted(step.meta.keys() - blind_step(step, "nothing").meta.keys())
    found = {"score": score} if score is not None else {}
    step.meta[SEARCH] = result.report | found | ({"notes": notes} if notes else {})
    return step, result


def failure(result: Result) -> Exception:
    """Return what to raise for a search that has no reply."""
    assert result.error
    is_spent = isinstance(result.error, OutOfBudgetError)
    return RefusedError(reason(result.error)) if is_spent else result.error


def _joined(node: Episode, past: int) -> Step:
    """Return a reply's pieces as one step. Verdicts on pieces, and on the whole, go with it."""
    first, *later = pieces = node.steps[past:]
    step, start = copy_of(first), len(first.text)
    if later:
        step.action, step.tokens = list(decisions(node))[-1].reply(), _chained(pieces)
        step.feedback = [f.model_copy(update={"span": f.span or (0, start)}) for f in step.feedback]
        step.train = all(piece.train for piece in pieces)
    for piece in later:
        for entry in piece.feedback:
            low, high = entry.span or (0, len(piece.text))
            step.feedback.append(entry.model_copy(update={"span": (start + low, start + high)}))
        step.meta |= {key: value for key, value in piece.meta.items() if key != "given_tokens"}
        start += len(piece.text)
    sources = {entry.source for entry in step.feedback}
    step.feedback += [entry for entry in node.feedback if entry.source not in sources]
    return step


def _chained(pieces: Sequence[Step]) -> Tokens | None:
    """Return the ids of the whole, if each piece was drawn after exactly the ids before it."""
    tokens = [piece.tokens for piece in pieces if piece.tokens]
    if len(tokens) < len(pieces) or any(
        b.context != a.context + a.action or a.temperature != b.temperature
        for a, b in pairwise(tokens)
    ):
        return None
    action = list(chain.from_iterable(t.action for t in tokens))
    logprobs = list(chain.from_iterable(t.logprobs or () for t in tokens))
    whole = {"action": action, "logprobs": logprobs if len(logprobs) == len(action) else None}
    return tokens[0].model_copy(update=whole | {"cut": tokens[-1].cut})


class Steered:
    """The policy that searches for each reply. `searched` is told of each search as it ends."""

    def __init__(
        self,
        plan: SearchPlan,
        name: str = "reply",
        searched: Callable[[Result], Any] = lambda _: None,
    ) -> None:
        self._plan, self._name, self._searched = plan, name, searched

    @contextmanager
    def conversation(self, seed: int, past: Sequence[Turn] = ()) -> Iterator[Act]:
        turns = list(past)

        async def act(
            messages: list[Message], tools: list[Tool], choices: Sequence[str] | None
        ) -> Step:
            own_seed = Random(f"{seed}/{len(turns)}").getrandbits(63)
            prompt = Request(messages, tools, choices, own_seed, tuple(turns))
            prompt = prompt._replace(format=requested_format())
            name = f"{self._name}/{len(turns) + 1}"
            with requesting_format(None):  # it is not for the judges
                step, result = await reply(self._plan, prompt, name)
            self._searched(result)
            if not step:
                raise failure(result)
            turns.append(Turn(step.context or messages, tools, step))
            return step

        yield act
