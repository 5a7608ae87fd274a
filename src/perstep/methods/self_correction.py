"""Self-Correction: a second model learns to improve a frozen generator's drafts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from perstep import Branch, Data, Episode, SFTExample, Step
from perstep.core import Location, decisions, derived, groups, random_place, with_advice
from perstep.rollout import Rollouts, advice, origin
from perstep.search import Search, next_turn

if TYPE_CHECKING:
    from perstep.engine import Engine


CORRECTOR = "corrector"  # the recipe's model


def corrections(
    episodes: list[Episode], engine: "Engine", rollouts: Rollouts | None = None
) -> list[Episode]:
    """Let the corrector redo one step of each failure, and play on. Without an env, do nothing."""
    if not rollouts:
        return episodes
    from perstep.models import LocalModel

    corrector, points = LocalModel(engine, rollouts.settings), []
    for episode in episodes:
        if episode.steps and episode.score is not None and not episode.success:
            place = random_place(episode)
            told = advice(episode.steps[place])
            points.append(Branch(episode, place, advice=told, policy=corrector))
    return episodes + rollouts.branch(points, f"c{len(episodes)}", keep=False)


async def corrected(
    search: Search, *, corrector: Location, rounds: Annotated[int, Field(ge=1)] = 1
) -> Episode:
    """Let the policy draft each turn, and the corrector rewrite it `rounds` times over."""
    node = search.root
    while node.status == "open":
        keep = len(node.steps)
        node = await next_turn(search, node)
        for _ in range(rounds):
            told = advice(Step(action=[*decisions(node)][-1].reply()))
            node = await next_turn(search, node, told, keep=keep, model=str(corrector))
    return node


def improving_pairs(data: Data, *, closeness: Annotated[float, Field(ge=0)] = 1.0) -> Data:
    """For each episode that another beats, make an example of the other's action where they part.

    Welleck et al. 2022, Self-Correction. The other is the one with the most gain in return
    + closeness x the likeness of the two actions' words. These examples replace any earlier ones.
    """
    examples = [example for example in data.examples if example.model != CORRECTOR]
    for group in groups(episode for episode in data.episodes if episode.score is not None):
        for worse in group:
            if found := list(_improvements(worse, group, closeness)):
                _, place, better = max(found, key=lambda improvement: improvement[0])
                examples.append(_example(worse, place, better, group))
    return replace(data, examples=examples)


def _example(worse: Episode, place: int, better: Step, group: Sequence[Episode]) -> SFTExample:
    """A step that was itself a correction has advice in its prompt, and its parent's has none."""
    by_id = {episode.id: episode for episode in group}
    at = list(decisions(origin(worse, place, by_id)))[place]
    prompt = with_advice(at.prompt, advice(worse.steps[place]))
    target = better.model_copy(update={"context": None, "observation": None})
    return SFTExample(derived(worse, [target], prompt, at.tools), model=CORRECTOR)


def _improvements(
    worse: Episode, group: Sequence[Episode], closeness: float
) -> Iterator[tuple[float, int, Step]]:
    for better in group:
        gain = (better.score or 0.0) - (worse.score or 0.0)
        if gain > 0 and (place := _parting(worse, better)) is not None:
            old, new = (episode.steps[place].text.split() for episode in (worse, better))
            likeness = SequenceMatcher(None, old, new).ratio()
            yield gain + closeness * likeness, place, better.steps[place]


def _parting(one: Episode, other: Episode) -> int | None:
    """Return where two episodes first act differently, unless chance has parted them by then."""
    for place, (a, b) in enumerate(zip(one.steps, other.steps, strict=False)):
        if a.text != b.text:
            return place if one.messages == other.messages else None
        if a.observation != b.observation:
            break
    return None
