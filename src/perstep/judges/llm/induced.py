"""A rubric made from people's comments, after AutoLibra."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import tomli_w
from pydantic import BaseModel

from perstep.core.console import stderr
from perstep.core.episode import Episode
from perstep.core.errors import InputError
from perstep.core.files import write_lines
from perstep.core.prompts import prompt_text
from perstep.core.steps import LABELS, Names, listed
from perstep.judges.finding import Found
from perstep.judges.llm.answers import Number, Prose, unjudged
from perstep.judges.llm.client import JudgeClient, with_client
from perstep.judges.llm.criteria import MOST_CRITERIA, Criterion, numbered, read_criteria
from perstep.judges.llm.grouping import batches
from perstep.judges.llm.render import Block
from perstep.judges.llm.rubric import episode_record, grade
from perstep.judges.llm.windows import abridged, joined

SIZES = (4, 8, 12)


class _Aspect(BaseModel):
    behaviour: Prose
    good: bool


class _Proposal(BaseModel):
    name: Prose
    text: Prose


class _Match(BaseModel):
    item: Number
    criterion: Number | None


class Fit(NamedTuple):
    """How well a rubric, graded without the comments, says what the comments say.

    Attributes:
        coverage: The share of the comments' points for which the judge gave the criterion that
            they are about a grade of the same sign.
        redundancy: The share of the judge's grades of met or unmet that answer to no such point.
    """

    coverage: float
    redundancy: float


@with_client
async def induced(
    episodes: list[Episode],
    client: JudgeClient,
    *,
    labels: Names = LABELS,
    rubric_file: Path | None = None,
) -> list[Found]:
    """Grade as `rubric` does, on criteria drawn from people's comments and kept in a file.

    A `rubric_file` that exists is used as it stands, so it can be edited.
    """
    file = Path(rubric_file) if rubric_file else None
    if file and file.suffix != ".toml":
        raise InputError(f"setting rubric_file: name a file that ends in .toml, not {file}")
    if file and file.exists():
        criteria = read_criteria(file)
    elif made := await induce(client, episodes, listed(labels)):
        criteria, fit = made
        summary = f"coverage {fit.coverage:.0%} and redundancy {fit.redundancy:.0%}"
        stderr.print(f"Induced {len(criteria)} criteria, with {summary} on the same comments.")
        if file:
            data = {"criteria": [criterion.model_dump() for criterion in criteria]}
            write_lines(file, [f"# As induced, it had {summary}.", tomli_w.dumps(data).rstrip()])
    else:
        return [found for episode in episodes for found in unjudged(episode)]
    return await client.over(episodes, lambda episode: grade(client, episode, criteria))


async def induce(
    client: JudgeClient, episodes: Sequence[Episode], sources: Sequence[str]
) -> tuple[list[Criterion], Fit] | None:
    """Try rubrics of several sizes, and return the one of most coverage, then least redundancy."""
    if not (commented := [episode for episode in episodes if _comments(episode, sources)]):
        raise InputError(
            f"induced found no comment from {' or '.join(sources)}. Write some in `perstep view`, "
            "name their source with --set labels=NAME, or name a saved rubric as rubric_file."
        )

    async def ground(episode: Episode) -> list[_Aspect]:
        record = await episode_record(
            client, episode, prompt_text("induced.ground"), after=_comments(episode, sources)
        )
        if not (
            found := record
            and await client.answers(f"{record}\n{prompt_text('induced.ground')}", _Aspect)
        ):
            client.note("have comments that the model made nothing of", episode)
        return found or []

    cases = [
        case
        for case in zip(commented, await client.each(ground, commented), strict=True)
        if case[1]
    ]
    points = [_told(aspect) for _, aspects in cases for aspect in aspects]
    if not points:
        return None
    rubrics = dict.fromkeys(await client.each(lambda size: _cluster(client, points, size), SIZES))
    tried = [(list(own), fit) for own in rubrics if own and (fit := await _fit(client, own, cases))]
    return min(tried, key=lambda pair: (-pair[1].coverage, pair[1].redundancy), default=None)


async def _cluster(client: JudgeClient, points: Sequence[str], size: int) -> tuple[Criterion, ...]:
    """Revise the criteria with one batch of points after another. A lost batch loses the rubric."""
    question, criteria = prompt_text("induced.cluster").format(size), dict[str, Criterion]()
    room = client.room(question) // 2
    for _, items in batches(client, points, room):
        so_far = [Block("criterion", f"{c.name}: {c.text}") for c in criteria.values()]
        prompt = f"{joined(abridged(so_far, room, client.chat.count))}{items}\n{question}"
        proposed = [p for p in await client.answers(prompt, _Proposal) if p.name and p.text]
        criteria = {p.name: Criterion(name=p.name, text=p.text) for p in proposed}
        if not 0 < len(criteria) <= MOST_CRITERIA:
            return ()
    return tuple(criteria.values())


async def _fit(
    client: JudgeClient,
    criteria: Sequence[Criterion],
    cases: Sequence[tuple[Episode, list[_Aspect]]],
) -> Fit | None:
    """Measure on the episodes that could be graded. Without any, there is no fit."""
    question = prompt_text("induced.match") + numbered(criteria)

    async def tally(case: tuple[Episode, list[_Aspect]]) -> tuple[int, int, int, int] | None:
        episode, aspects = case
        (_, graded), *_ = await grade(client, episode, criteria)
        about: dict[int, int | None] = {}
        for _, items in batches(client, list(map(_told, aspects)), client.room(question)):
            about |= {m.item: m.criterion for m in await client.answers(items + question, _Match)}
        if graded.score is None or not about:
            client.note("could not be used to measure a rubric", episode)
            return None
        traits = {(n, s > 0) for n, s in enumerate(graded.meta["criteria"].values(), 1) if s}
        said = [(about.get(n), aspect.good) for n, aspect in enumerate(aspects, 1)]
        return sum(p in traits for p in said), len(said), len(traits - set(said)), len(traits)

    if not (tallies := list(filter(None, await client.each(tally, cases)))):
        return None
    covered, points, spare, traits = map(sum, zip(*tallies, strict=True))
    return Fit(covered / points, spare / max(traits, 1))


def _comments(episode: Episode, sources: Sequence[str]) -> list[Block]:
    subjects = [(None, episode.feedback), *enumerate(step.feedback for step in episode.steps)]
    return [
        Block("comment", entry.text + f" (rated {entry.score})" * (entry.score is not None), step)
        for step, feedback in subjects
        for entry in feedback
        if entry.source in sources and entry.text
    ]


def _told(aspect: _Aspect) -> str:
    return f"{'Praised' if aspect.good else 'Faulted'}: {aspect.behaviour}"
