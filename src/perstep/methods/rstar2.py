"""rStar2-Agent: keeping the cleanest successes of each group."""

from statistics import fmean

from perstep import Episode, text_of
from perstep.core import Share, groups, is_error, observation_messages
from perstep.transforms import filter_by

_FEWEST = 2  # successes, and failures, that resample-on-correct leaves in a group


def resample_on_correct(episodes: list[Episode], *, keep_share: Share = 0.5) -> list[Episode]:
    """Shrink each group, keeping its rate of success: the cleanest successes, the first failures.

    Shang et al. 2025, rStar2-Agent. At least two of each kind stay, where there are two.
    """
    kept = set[int]()
    for group in groups(episodes):
        scored = [episode for episode in group if episode.score is not None]
        wins = sorted((episode for episode in scored if episode.success), key=untidiness)
        losses = [episode for episode in scored if not episode.success]
        fewest_wins, fewest_losses = min(_FEWEST, len(wins)), min(_FEWEST, len(losses))
        size = max(round(keep_share * len(scored)), fewest_wins + fewest_losses)
        quota = round(len(wins) * size / max(1, len(scored)))
        quota = min(max(quota, fewest_wins), size - fewest_losses)
        kept.update(map(id, wins[:quota] + losses[: size - quota]))
    return filter_by(episodes, where=lambda episode: id(episode) in kept)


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
