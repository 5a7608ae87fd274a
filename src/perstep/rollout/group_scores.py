"""Scoring the episodes of a group together, for an environment that has `score_group`."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from perstep.core.episode import Episode, valid_text
from perstep.core.errors import InputError, log
from perstep.core.protocols import Ended, Group
from perstep.core.settings import RunSettings
from perstep.models.base import Policy
from perstep.models.usage import raise_if_stopped
from perstep.rollout.environment import EnvError, Info, score_group
from perstep.rollout.remarks import Remark

SCORED_AMONG = "scored_among"  # in an episode's meta: how many episodes were scored together


def unscored(episode: Episode, env: Any) -> list[Ended]:
    """Return the episode with its environment, if it has ended and that has yet to score it."""
    has_ended = bool(episode.steps) and episode.status in ("done", "truncated")
    return [Ended(episode, env)] if has_ended and hasattr(env, "score_group") else []


class Waiting:
    """Episodes that wait for the rest of their group."""

    def __init__(self, episodes: Iterable[Episode]) -> None:
        self._left = Counter(episode.group for episode in episodes)
        self._episodes = defaultdict[str | None, list[Episode]](list)
        self._ended = defaultdict[str | None, list[Ended]](list)

    def add(self, episode: Episode, ended: list[Ended]) -> tuple[list[Episode], list[Ended]]:
        """Return the episodes that need wait no longer, and what must be scored for them first.

        `ended` has the episode itself if it is to be scored, and any that its search tried.
        """
        group, ready = episode.group, [] if ended else [episode]
        self._episodes[group] += [episode] if ended else []
        self._ended[group] += ended
        self._left[group] -= 1
        if self._left[group]:
            return ready, []
        in_order = sorted(self._ended.pop(group), key=lambda one: _place(one.episode))
        return ready + self._episodes.pop(group), in_order


async def score(
    ended: Sequence[Ended], earlier: Sequence[Ended], policy: Policy, settings: RunSettings
) -> None:
    """Write the verdicts into the episodes that have `ended`. If that fails, so do they all."""
    updates = getattr(settings, "updates", 0) or 1
    tokenizer = getattr(getattr(policy, "renderer", None), "tokenizer", None)
    group = Group(ended, earlier, _updates_before(ended[0].episode, updates), updates, tokenizer)
    try:
        verdicts = await score_group(group, settings.step_timeout)
    except EnvError as error:
        raise_if_stopped()
        cause = error.__cause__ if isinstance(error.__cause__, InputError) else error
        log.warning("A group failed, and is counted but not scored: %s", cause)
        for episode, _ in ended:
            episode.status, episode.reason = "failed", valid_text(str(cause))
            episode.outcome = episode.success = None
        return
    for (episode, _), verdict in zip(ended, verdicts, strict=True):
        _apply(verdict, episode)
        episode.meta[SCORED_AMONG] = len(earlier) + len(ended)


def _apply(verdict: Info, episode: Episode) -> None:
    """As for the `info` of a last step. An outcome that the verdict does not give stands."""
    given = verdict.model_fields_set
    if given & {"outcome", "success"}:
        episode.success, episode.rewards_only = verdict.success, False
    if "outcome" in given:
        episode.outcome = None if math.isnan(verdict.outcome or 0) else verdict.outcome
    episode.meta |= verdict.model_extra or {}
    for remark in (Remark(feedback=verdict.feedback), *verdict.remarks):
        remark.apply(episode)
    if episode.success is None and "success" not in given:
        episode.rewards_only |= bool(episode.reward_parts)
        episode.success = episode.implied_success


def _updates_before(episode: Episode, updates: int) -> int:
    """Read the update from the group's name, as in `RUN/u3/TASK`. Any other is after the last."""
    label = str(episode.group).split("/")[-2:][0].partition(".")[0]
    return int(label[1:]) - 1 if label[:1] == "u" and label[1:].isdecimal() else updates


def _place(episode: Episode) -> tuple[int, str]:
    """Order a group by its ids, so that which episode ended first decides nothing."""
    return len(str(episode.id)), str(episode.id)
