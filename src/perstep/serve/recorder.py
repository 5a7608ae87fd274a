"""From requests and replies to episodes."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from perstep.core.episode import Episode, Step
from perstep.core.errors import log
from perstep.core.steps import action_message, is_cut
from perstep.formats.credentials import masked
from perstep.formats.records import Object
from perstep.models.usage import StopError
from perstep.rollout.echoes import as_sampled, news
from perstep.rollout.play import CUT, append, past, unadvised
from perstep.serve.ask import Ask, RequestError
from perstep.serve.histories import history_keys
from perstep.serve.journal import Journal, Place
from perstep.serve.notes import Note, reply_key

MOST_STEPS = 500
MOST_BYTES = 64 * 2**20  # of one episode, so that its line stays one that can be read


class Recorder:
    """A request belongs to the episode in its URL, or else to the conversation that it extends."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.ambiguous = 0  # requests that could have gone on with several conversations

    def require_writable(self) -> None:
        """Refuse a request that could not be recorded, before anything is paid for it."""
        self._journal.require_writable()

    @contextmanager
    def watching_ledger(self) -> Iterator[None]:
        """A disk that has no room for the budget's ledger has none for the log."""
        try:
            yield
        except StopError as error:
            if isinstance(error.__cause__, OSError):
                self._journal.fail(error.__cause__)
            raise

    def recall(self, ask: Ask) -> bool:
        """Put the conversation of `previous_response_id` before a request's messages, if known."""
        if not ask.body.get("previous_response_id"):
            return True
        found = self._previous(ask)
        if not found or not (episode := self._journal.load(found[0])):
            return False
        turn = past(episode)[found[1]]
        shown, step = unadvised(turn), turn.step
        own = int(bool(ask.body.get("instructions")))  # they are not carried over
        earlier = shown[1:] if step.meta.get("instructions") else shown
        ask.messages[own:own] = [*earlier, action_message(step)]
        return True

    def episode_of(self, ask: Ask) -> Episode:
        """Return the episode so far, which is blank if the request begins one."""
        return self._place(ask)[0]

    def add(self, ask: Ask, steps: Sequence[Step], completion: str) -> None:
        """Record a step for each choice of the answer with this id, which a server may reuse."""
        episode, extended = self._place(ask)
        if not episode.steps and not ask.episode and len(self._candidates(ask)) > 1:
            self._note_ambiguity()
        shown = as_sampled(ask.messages, episode.steps)
        observed = [len(episode.steps) - 1] if episode.steps else []
        replies, histories = [], []
        for choice, step in enumerate(steps):
            if episode.steps:
                episode.steps[-1].observation = news(shown)
            step.agent = ask.role and _storable(ask.role)
            step.meta |= {"completion": completion}
            if ask.body.get("instructions"):
                step.meta["instructions"] = True
            replies.append((reply_key(completion, choice), len(episode.steps)))
            if not ask.episode:
                keys = history_keys(ask, [*shown, action_message(step)])
                histories += [(key, len(episode.steps)) for key in keys]
            append(episode, step, shown, ask.tools)
        episode.status = "open" if action_message(steps[-1]).get("tool_calls") else "done"
        episode.reason = None
        if is_cut(steps[-1]):
            episode.status, episode.reason = "truncated", CUT
        self._journal.save(episode, observed, replies, histories, extended)

    def note(self, name: str | None, note: Note) -> Object:
        """Take feedback. An outcome ends the episode, which then goes to the log."""
        self.require_writable()
        name = name and self._current_id(name)
        if not name and note.completion is None:
            raise RequestError("give a completion's id, or post to /episodes/NAME/v1/feedback")
        if len(found := self._journal.with_reply(note.key, name)) > 1:
            raise RequestError(
                "the server gave this id to completions of several episodes: name each episode, "
                "and post to /episodes/NAME/v1/feedback",
                409,
            )
        name, step = found[0] if found else (name, None)
        if not (episode := self._journal.load(name or "")):
            raise RequestError(
                "no such episode is open: it is unknown, or already in the log because it got "
                "its outcome or was idle",
                404,
            )
        remark = note.remark(len(episode.steps), step)
        remark.apply(episode)
        episode.task = note.task or episode.task
        episode.group = note.group or episode.group
        if has_ended := episode.outcome is not None:
            episode.status = "truncated" if episode.reason == CUT else "done"
        self._journal.save(episode, [] if remark.step is None else [remark.step])
        if has_ended:
            self._journal.write(str(episode.id))
        return {"episode": episode.id, "step": remark.step, "ended": has_ended}

    def _place(self, ask: Ask) -> tuple[Episode, int | None]:
        """Return a request's episode, and the step whose history it was found by."""
        name = own = ask.episode and self._current_id(ask.episode)
        step = None
        if not own and len(found := self._candidates(ask)) == 1:
            [(name, step)] = found
        if not (episode := self._journal.load(name or "")):
            return Episode(id=own or ask.id, messages=ask.messages, tools=ask.tools, steps=[]), None
        if len(episode.steps) < MOST_STEPS and self._journal.size(str(name)) < MOST_BYTES:
            return episode, step
        episode.status, episode.reason = "truncated", "it is as long as a served episode may be"
        log.warning("Episode %s is too long, so it ends here and goes on as a new one.", name)
        self._journal.save(episode, [])
        self._journal.write(str(episode.id))
        return self._place(ask)

    def _candidates(self, ask: Ask) -> list[Place]:
        """Return the steps that a request may follow."""
        if ask.body.get("previous_response_id"):
            previous = self._previous(ask)
            return [previous] if previous and self._journal.is_unextended(previous) else []
        matches = map(self._journal.with_history, history_keys(ask, ask.messages))
        return next(filter(None, matches), [])

    def _previous(self, ask: Ask) -> Place | None:
        found = self._journal.with_reply(reply_key(ask.body["previous_response_id"], 0))
        return found[0] if len(found) == 1 else None

    def _note_ambiguity(self) -> None:
        self.ambiguous += 1
        if self.ambiguous == 1:
            log.warning(
                "A request fits several conversations, so it begins a new episode. To tell them "
                "apart, give each its own `user`, or the base URL /episodes/NAME/v1."
            )

    def _current_id(self, name: str) -> str:
        """Return the id that a name stands for now: a name that is used again gets a number."""
        name = _storable(name)
        ids = (f"{name}/{number}" if number > 1 else name for number in count(1))
        return next(one for one in ids if not self._journal.is_written(one))


def _storable(name: str) -> str:
    """Return a name from a URL, or its digest if it holds a credential."""
    return hashlib.sha256(name.encode()).hexdigest()[:32] if masked(name)[1] else name
