"""Episodes as a model's ids, and the likelihood of texts after them. This imports torch."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch

from perstep.core.console import progress
from perstep.core.decision import Decision, decisions
from perstep.core.episode import Episode, Step, valid_text
from perstep.core.errors import InputError, log
from perstep.core.steps import seen_messages
from perstep.engine.batching import Batcher
from perstep.engine.core import Engine
from perstep.engine.packing import ScoreRequest
from perstep.engine.sampling import Sample
from perstep.engine.tree import Ids
from perstep.models.concurrent import ask_each
from perstep.models.encoding import added
from perstep.models.rendering.renderer import renderer_of

_AT_ONCE = 256  # requests between two moves of the progress bar


class Chain(NamedTuple):
    """A whole episode as one sequence. Every state is a prefix, so the tree stores it once.

    Attributes:
        spans: Where each step's action lies.
        states: The length before the first step, and after each step and its observation.
        is_recorded: Whether the ids are those that this model sampled.
    """

    ids: Ids
    spans: list[tuple[int, int]]
    states: list[int]
    is_recorded: bool

    def is_mid_turn(self, length: int) -> bool:
        """Say whether a prefix ends in an action, as opposed to where a new turn opens."""
        return any(start < length == end for start, end in self.spans)


class Score(NamedTuple):
    """Means over the tokens of a text."""

    logprob: float
    entropy: float


class Reader:
    """What likelihood judges ask of an engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.renderer = renderer_of(engine)
        self.max_context, self.stop_ids = engine.room(), self.renderer.stop_ids
        self._answer_lead = self.renderer.encode(self.renderer.answer_lead())

    def chain(self, episode: Episode) -> Chain | None:
        """Return an episode's ids, or None if the chat template cannot write it."""
        made = list(decisions(episode))
        try:
            if made and made[0].prompt:
                return self._chain(made)
        except InputError as error:
            log.warning("The model cannot read an episode: %s.", error)
        return None

    def encode(self, text: str) -> Ids:
        return self.renderer.encode_words(text)

    def actions(self, episode: Episode) -> list[list[ScoreRequest]]:
        """Ask for each step's own tokens. Sampled ones keep the context and choices they had."""
        if not (chain := self.chain(episode)):
            return [[] for _ in episode.steps]
        if not chain.is_recorded:
            return [
                [ScoreRequest(chain.ids[:start], chain.ids[start:end])]
                for start, end in chain.spans
            ]
        return [
            [ScoreRequest.of(*t.keyed(), t.allowed, 1.0)]
            for step in episode.steps
            if (t := step.tokens)
        ]

    def replies(self, episode: Episode, texts: Sequence[str]) -> list[list[ScoreRequest]]:
        """Ask for each text as what a user says to each step."""
        if not (chain := self.chain(episode)):
            return [[] for _ in episode.steps]
        turn = self.renderer.encode(self.renderer.handover)
        replies = list(map(self.encode, texts))
        return [
            [ScoreRequest(chain.ids[:end] + turn, r) for r in replies] for _, end in chain.spans
        ]

    def answering(self, chain: Chain, length: int, lead: str) -> Ids:
        """Return a prefix of the chain, and then the words that lead in to an answer."""
        if chain.is_mid_turn(length):
            return chain.ids[:length] + self.encode("\n\n" + lead.rstrip())
        return chain.ids[:length] + self._answer_lead + self.encode(lead.rstrip())

    def answer(self, chain: Chain, length: int, lead: str, answer: str) -> ScoreRequest:
        """Ask for an answer's tokens alone. A space that ends the lead-in belongs to them."""
        space = lead[len(lead.rstrip()) :]
        return ScoreRequest(self.answering(chain, length, lead), self.encode(space + answer))

    def fits(self, request: ScoreRequest) -> bool:
        return len(request.context) + len(request.action) <= self.max_context

    def scores(
        self, rows: Sequence[Sequence[ScoreRequest]], label: str
    ) -> list[list[Score] | None]:
        """Score each row's requests. A row with one that is empty or too long gets None."""
        fit = [bool(row) and all(r.action and self.fits(r) for r in row) for row in rows]
        requests = [r for row, fits in zip(rows, fit, strict=True) if fits for r in row]
        found: list[Score] = []
        with progress(label, -(-len(requests) // _AT_ONCE)) as advance:
            for start in range(0, len(requests), _AT_ONCE):
                found += self._scores(requests[start : start + _AT_ONCE])
                advance()
        rest = iter(found)
        return [list(islice(rest, len(r))) if ok else None for r, ok in zip(rows, fit, strict=True)]

    def lines(self, prompts: Sequence[tuple[Ids, int]]) -> list[str]:
        """Sample the rest of a line after each context, in at most so many tokens."""
        batcher = Batcher(self.engine.sampler)

        def ends(ids: Ids) -> bool:
            return ids[-1] in self.stop_ids or "\n" in self.renderer.decode(ids).lstrip()

        async def line(place: int) -> str:
            context, room = prompts[place]
            sample = Sample(context, (self.engine.version, place), room, ends=ends)
            with batcher.seat() as write:
                await write(sample)
            text = self.renderer.decode(tuple(i for i in sample.action if i not in self.stop_ids))
            return " " + text.strip().partition("\n")[0]

        return ask_each(line, range(len(prompts)), "Forced answers")

    def _scores(self, requests: Sequence[ScoreRequest]) -> Iterator[Score]:
        counts = [len(request.decisions()) for request in requests]
        with torch.no_grad():
            table = torch.zeros(sum(counts), 2, dtype=torch.float64)
            for pack in self.engine.scorer.packs(requests):
                columns = torch.stack([pack.logprobs, pack.entropy], 1)
                table[pack.places.cpu()] = columns.cpu().double()
        for rows in table.split(counts):
            yield Score(*(rows.sum(0) / max(len(rows), 1)).tolist())

    def _chain(self, made: list[Decision]) -> Chain:
        """Recorded ids are this model's if it writes the opening as they have it."""
        opening = self.renderer.render(made[0].prompt, made[0].tools)
        ids = list(self.renderer.encode(valid_text(opening), start=True))
        first = made[0].step.tokens
        is_recorded = first is not None and first.keyed()[0] == tuple(ids)
        is_recorded &= all(decision.step.tokens for decision in made)
        spans, states = [], [len(ids)]
        for decision in made:
            if is_recorded:
                action = self._sampled(decision.step)
            else:
                action = self.renderer.encode(added(self.renderer, decision, decision.reply()))
            spans.append((len(ids), len(ids) + len(action)))
            ids += action
            seen = seen_messages(decision.step)
            if seen or (decision.ends_turn and decision is not made[-1]):
                ids += self.renderer.encode(
                    valid_text(self.renderer.closing(seen, decision.reply()))
                )
            states.append(len(ids))
        return Chain(tuple(ids), spans, states, is_recorded)

    def _sampled(self, step: Step) -> Ids:
        action = tuple(step.tokens.action if step.tokens else ())
        return action[:-1] if action and action[-1] in self.stop_ids else action
