"""Token ids for steps that a model did not write itself. A step is found by its position alone."""

from collections import Counter
from collections.abc import Iterator, Sequence

from perstep.core.decision import Decision, StepPair, decisions
from perstep.core.episode import Episode, Message, Step, Tokens, content_of, text_of, valid_text
from perstep.core.errors import log
from perstep.core.steps import is_cut
from perstep.engine.core import Engine
from perstep.engine.tree import Ids
from perstep.models.rendering.renderer import Renderer, renderer_of
from perstep.models.rendering.transcript import Transcript


class Encoder:
    """Writes conversations with a model's template, and counts what did not fit its context.

    Each step's text is encoded apart from its neighbours', so no token lies across two steps.
    """

    def __init__(self, engine: Engine, max_context: int | None = None, *, closed: bool) -> None:
        """`closed` ends each turn with the token that a policy must learn to write there."""
        self._renderer, self._closed = renderer_of(engine), closed
        self._vocabulary = engine.network.config.vocab_size
        self.limit = engine.room(max_context)
        self.counts: Counter[str] = Counter()

    def steps(self, episode: Episode, preface: str = "") -> list[Tokens | None]:
        """Return each step's ids, or None where the action alone is too long."""
        return [
            next(iter(self._fitted(context, [self._action(decision, decision.reply())])), None)
            for decision, context in self._contexts(episode, preface)
        ]

    def pair(self, pair: StepPair, preface: str = "") -> list[Tokens]:
        """Return both sides after one and the same context, or neither if either is too long."""
        return self.replies(pair.decision, [pair.chosen, pair.rejected], preface)

    def replies(self, at: Decision, replies: Sequence[Message], preface: str = "") -> list[Tokens]:
        """Return each reply after the decision's context, or none if any is too long."""
        return self._fitted(self._context(at, preface), [self._action(at, r) for r in replies])

    def sides(self, alike: Sequence[Decision], preface: str = "") -> list[Tokens]:
        """Return steps that had the same prompt after one context, or none if any is too long."""
        actions = [self._action(decision, decision.reply()) for decision in alike]
        return self._fitted(self._context(alike[0], preface), actions)

    def after(self, decision: Decision, prompt: list[Message], action: Ids) -> Tokens | None:
        """Return the very same action after another prompt, or None if it is too long."""
        context = Transcript(self._renderer).context(_prefaced(prompt, ""), decision.tools)
        context += self._renderer.encode(_written(self._renderer, decision, decision.opening))
        return next(iter(self._fitted(context, [action])), None)

    def as_sampled(self, step: Step, encoded: Tokens) -> Tokens:
        """Return a step's recorded ids if they spell the same prompt, and so are this model's."""
        own, spell = step.tokens, self._renderer.decode
        if not own or max(own.context + own.action) >= self._vocabulary:
            return encoded
        sizes = [[medium.end - medium.start for medium in t.media] for t in (own, encoded)]
        is_same = sizes[0] == sizes[1] and spell(own.keyed()[0]) == spell(encoded.keyed()[0])
        return own if is_same else encoded

    def warn(self) -> None:
        if windowed := self.counts["windowed"]:
            log.warning(
                "%d steps were read without the middle of their context, to fit %d tokens.",
                windowed,
                self.limit,
            )
        if too_long := self.counts["too_long"]:
            log.warning("%d steps were left out: too long for %d tokens.", too_long, self.limit)
        if parallel := self.counts["parallel_calls"]:
            log.warning("%d steps were left out: this model makes one call a turn.", parallel)

    def _context(self, at: Decision, preface: str) -> Ids:
        contexts = self._contexts(at.episode, preface)
        return next(ids for decision, ids in contexts if decision.place == at.place)

    def _contexts(self, episode: Episode, preface: str) -> Iterator[tuple[Decision, Ids]]:
        transcript, context = Transcript(self._renderer), Ids()
        for decision in decisions(episode):
            if decision.opening is None:
                context = transcript.context(_prefaced(decision.prompt, preface), decision.tools)
            yield decision, context
            if not decision.ends_turn:
                context += self._renderer.encode(added(self._renderer, decision, decision.reply()))

    def _action(self, decision: Decision, reply: Message) -> Ids:
        """Return no ids for a reply that the model's format has no way to write."""
        if not self._renderer.can_write(reply):
            return ()
        ids = self._renderer.encode(added(self._renderer, decision, reply))
        was_cut = is_cut(decision.step) and reply == decision.reply()
        ends = not ids or (self._closed and decision.ends_turn and not was_cut)
        return (*ids, self._renderer.end_of(reply)) if ends else ids

    def _fitted(self, context: Ids, actions: Sequence[Ids]) -> list[Tokens]:
        if not all(actions):
            self.counts["parallel_calls"] += 1
            return []
        room = self.limit - max(map(len, actions))
        if room < min(len(context), self.limit // 4 + 1):
            self.counts["too_long"] += 1
            return []
        if len(context) > room:
            self.counts["windowed"] += 1
            context = window(context, room)
        return [Tokens.of(context, action) for action in actions]


def window(ids: Ids, room: int) -> Ids:
    """Return at most `room` ids: the opening, which holds the task, and the latest.

    Lengths are rounded to a power of two, so that neighbouring steps still share their context.
    """
    stride = 1 << max(0, room.bit_length() - 3)
    dropped = -((room - len(ids)) // stride) * stride
    return ids[:stride] + ids[stride + dropped :] if dropped > 0 else ids


def added(renderer: Renderer, decision: Decision, reply: Message) -> str:
    """Return what `reply` adds to the earlier pieces of its turn, as the model would write it."""
    whole, before = (_written(renderer, decision, turn) for turn in (reply, decision.opening))
    opening = decision.opening or {}
    if whole.startswith(before) or not (made := opening.get("tool_calls")):
        return whole.removeprefix(before)
    said, earlier = (content_of(m) for m in (reply, opening))
    words = said.removeprefix(earlier).removeprefix("\n\n")  # they follow a call in their turn
    rest = {"content": words, "tool_calls": reply.get("tool_calls", [])[len(made) :]}
    blank = _written(renderer, decision, {"content": ""})
    return _written(renderer, decision, rest).removeprefix(blank)


def _written(renderer: Renderer, decision: Decision, reply: Message | None) -> str:
    if reply is None:
        return ""
    said = reply | {"role": "assistant", "content": content_of(reply)}
    return valid_text(renderer.written(said, _prefaced(decision.prompt, ""), decision.tools))


def _prefaced(prompt: list[Message], preface: str) -> list[Message]:
    """Add `preface` to the system prompt. A template needs a message, and a role in each."""
    prompt = [{"role": "user"} | message for message in prompt or [{"content": ""}]]
    if not preface:
        return prompt
    system = [text_of(prompt.pop(0))] if prompt[0]["role"] == "system" else []
    return [{"role": "system", "content": "\n\n".join([*system, preface])}, *prompt]
