"""Choosing which episodes are learned from. The given episodes are never changed."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Annotated, TypeAlias

from pydantic import Field

from perstep.core.episode import Episode, text_of
from perstep.core.errors import InputError
from perstep.core.groups import groups, is_informative, spread
from perstep.core.protocols import Metrics
from perstep.core.settings import Count
from perstep.core.steps import is_error, observation_messages

_Share: TypeAlias = Annotated[float, Field(gt=0, le=1)]

_FEWEST = 2  # successes, and failures, that resample-on-correct leaves in a group


def informative(episodes: list[Episode]) -> list[Episode]:
    """Drop the groups whose returns are all equal. Yu et al. 2025, DAPO."""
    return _among(episodes, filter(is_informative, groups(episodes)))


def most_varied(episodes: list[Episode], *, keep_groups: _Share = 0.25) -> list[Episode]:
    """Keep the floor(keep_groups * n) groups whose returns vary most. Wang et al. 2025, RAGEN.

    Their code keeps nothing of fewer than four groups. This keeps at least one. A group with no
    score at all is not among the n.
    """
    scored = (group for group in groups(episodes) if any(e.score is not None for e in group))
    ranked = sorted(scored, key=spread, reverse=True)
    return _among(episodes, ranked[: max(1, math.floor(round(keep_groups * len(ranked), 9)))])


def mask_truncated(episodes: list[Episode]) -> list[Episode]:
    """Learn nothing from episodes that a limit ended. They stay in the baseline. Mini-o3."""

    def masked(episode: Episode) -> Episode:
        steps = [step.model_copy(update={"train": False}) for step in episode.steps]
        return episode.model_copy(update={"steps": steps})

    return [masked(episode) if episode.status == "truncated" else episode for episode in episodes]


def resample_on_correct(episodes: list[Episode], *, keep_share: _Share = 0.5) -> list[Episode]:
    """Shrink each group, keeping its rate of success: the cleanest successes, the first failures.

    Shang et al. 2025, rStar2-Agent. At least two of each kind stay, where there are two.
    """
    kept = []
    for group in groups(episodes):
        scored = [episode for episode in group if episode.score is not None]
        wins = sorted((episode for episode in scored if episode.success), key=untidiness)
        losses = [episode for episode in scored if not episode.success]
        fewest_wins, fewest_losses = min(_FEWEST, len(wins)), min(_FEWEST, len(losses))
        size = max(round(keep_share * len(scored)), fewest_wins + fewest_losses)
        quota = round(len(wins) * size / max(1, len(scored)))
        quota = min(max(quota, fewest_wins), size - fewest_losses)
        kept.append(wins[:quota] + losses[: size - quota])
    return _among(episodes, kept)


def untidiness(episode: Episode) -> float:
    """The share of tool results that are errors, plus min((answers - 1) / turns, 1).

    With no tool result the first term is 0.5. With <answer> tags missing or unbalanced the second
    is 1.
    """
    results = [m for s in episode.steps for m in observation_messages(s) if m.get("role") == "tool"]
    failed = [is_error(result) or "error" in text_of(result).lower() for result in results]
    text = "".join(step.text for step in episode.steps)
    answers = text.count("<answer>")
    is_tagged = answers and answers == text.count("</answer>")
    surplus = min((answers - 1) / len(episode.steps), 1) if is_tagged else 1
    return (fmean(failed) if failed else 0.5) + surplus


def overlong(
    episodes: list[Episode],
    *,
    length_limit: Count = 2048,
    length_buffer: Count = 512,
    length_penalty: Annotated[float, Field(ge=0)] = 1.0,
) -> tuple[list[Episode], Metrics]:
    """Add min(0, -penalty (length - (limit - buffer)) / buffer) to each outcome. DAPO.

    Length is the tokens that the policy wrote in the whole episode. `success` stays as it was.
    """
    if length_buffer > length_limit:
        raise InputError(f"length_buffer {length_buffer} is more than length_limit {length_limit}")
    shaped, penalised, unmeasured = [], 0, 0
    for episode in episodes:
        length = _written(episode)
        excess = (length or 0) - (length_limit - length_buffer)
        unmeasured += length is None
        if excess > 0 and episode.outcome is not None:
            penalised += 1
            outcome = episode.outcome - length_penalty * excess / length_buffer
            shaped.append(episode.model_copy(update={"outcome": outcome}))
        else:
            shaped.append(episode)
    return shaped, {"penalised": penalised, "unmeasured": unmeasured}


def _written(episode: Episode) -> int | None:
    """Count the tokens that the policy wrote, from its ids or from a log's `usage`."""

    def reported(meta: dict[str, object]) -> int | None:
        usage = meta.get("usage")
        count = usage.get("output_tokens") if isinstance(usage, dict) else None
        return count if isinstance(count, int) else None

    counts = [len(s.tokens.action) if s.tokens else reported(s.meta) for s in episode.steps]
    return reported(episode.meta) if None in counts else sum(filter(None, counts))


def _among(episodes: list[Episode], kept: Iterable[Sequence[Episode]]) -> list[Episode]:
    chosen = {id(episode) for group in kept for episode in group}
    return [episode for episode in episodes if id(episode) in chosen]
