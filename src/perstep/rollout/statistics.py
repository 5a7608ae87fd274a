"""What a batch of episodes cost, and what went wrong in it."""

from collections.abc import Sequence

from perstep.core.episode import Episode, text_of
from perstep.core.errors import InputError, log
from perstep.core.protocols import Metrics
from perstep.core.steps import action_message, is_cut, reasoning_of
from perstep.rollout.play import OVERFLOW


def counts(episodes: Sequence[Episode]) -> Metrics:
    """Count episodes, steps, and everything that a limit or a fault cut short."""
    steps = [step for episode in episodes for step in episode.own_steps]
    return {
        "episodes": len(episodes),
        "branches": sum(episode.parent is not None for episode in episodes),
        "steps": len(steps),
        "branch_steps": sum(len(episode.own_steps) for episode in episodes if episode.parent),
        "failed": sum(episode.status == "failed" for episode in episodes),
        "truncated": sum(episode.status == "truncated" for episode in episodes),
        "overflowed": sum((episode.reason or "").startswith(OVERFLOW) for episode in episodes),
        "cut_actions": sum(map(is_cut, steps)),
    }


def require_some(episodes: Sequence[Episode]) -> None:
    """Stop, with the cause, if not one episode got as far as a step and a verdict."""
    if any(episode.steps and episode.status != "failed" for episode in episodes):
        return
    if not episodes:
        raise InputError("no episode was played")
    raise InputError(f"none of {len(episodes)} episodes could be played: {episodes[0].reason}")


def unshared_tokens(episodes: Sequence[Episode]) -> int:
    """Count the tokens of one sequence a step, as if nothing were shared."""
    tokens = [step.tokens for episode in episodes for step in episode.own_steps if step.tokens]
    return sum(len(t.context) + len(t.action) for t in tokens)


class CutReplies:
    """Counts replies as their episodes end, to say at once if a limit is cutting most of them."""

    FEWEST = 8

    def __init__(self) -> None:
        self._replies = self._cut = self._in_thought = 0
        self._has_warned = False

    def add(self, episode: Episode) -> None:
        cut = list(map(action_message, filter(is_cut, episode.own_steps)))
        self._replies += len(episode.own_steps)
        self._cut += len(cut)
        self._in_thought += sum(bool(reasoning_of(reply)) and not text_of(reply) for reply in cut)
        if self._replies >= self.FEWEST:
            self.warn()

    def warn(self) -> None:
        if self._has_warned or self._cut <= self._replies / 2:
            return
        self._has_warned = True
        advice = "Raise it"
        if self._in_thought > self._cut / 2:
            advice = "Most were still thinking: raise it, or set thinking=false"
        log.warning(
            "%d of %d actions were cut at max_tokens. %s.", self._cut, self._replies, advice
        )


def warn_of_trouble(episodes: Sequence[Episode]) -> None:
    """Warn of limits that were hit often, and of groups whose episodes began differently."""
    count = counts(episodes)
    if count["overflowed"]:
        log.warning(
            "%d episodes outgrew the context and were truncated; see the setting history.",
            count["overflowed"],
        )
    if leaked := sum(bool(of.meta.get("leaked")) for e in episodes for of in (e, *e.own_steps)):
        log.warning("%d messages gave the answer away, or the goal, which was hidden.", leaked)
    openings: dict[str | None, Episode] = {}
    for episode in filter(lambda episode: episode.messages, episodes):
        if openings.setdefault(episode.group, episode).messages != episode.messages:
            log.warning(
                "Episodes with one seed began differently, so they compare badly. "
                "Draw the task from random.Random(seed) in reset."
            )
            break
