"""Judges that name one step: the first that was wrong, or the one that caused a failure."""

from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel, Field

from perstep.core.episode import Episode
from perstep.core.errors import log
from perstep.core.prompts import prompt_text
from perstep.judges.blame import CANNOT_TELL, answer
from perstep.judges.finding import FAULT, Found
from perstep.judges.llm.answers import Number, Prose, elect, undecided, unjudged, verdict
from perstep.judges.llm.client import JudgeClient, with_client
from perstep.judges.llm.grouping import group_names
from perstep.judges.llm.long_episodes import pages
from perstep.judges.llm.options import Votes
from perstep.judges.llm.render import Block
from perstep.models.usage import is_dry_run

_EASY = Episode.model_validate(
    {
        "messages": [{"role": "user", "content": "Look up the price of a lamp, and tell me."}],
        "steps": [
            {"action": "I will look it up.", "observation": "Thank you."},
            {"action": "price(item='lamp')", "observation": "The lamp costs $40."},
            {"action": "The lamp costs $95.", "observation": "That is dear. Goodbye."},
            {"action": "Goodbye."},
        ],
    }
)


class _Error(BaseModel):
    step: Number | None
    reason: Prose = ""
    kind: Prose = ""
    where: Prose = Field("action", alias="in")


class _Search(NamedTuple):
    """The error, if one was found, and for each step without a verdict whether it was a tie."""

    error: _Error | None
    at: int
    unknown: dict[int, bool]


@with_client
async def first_error(
    episodes: list[Episode], client: JudgeClient, *, votes: Votes = 1, meta_critique: bool = False
) -> list[Found]:
    """Score the first wrong step -1, and those before it 1. The later ones get no score."""

    async def judge(episode: Episode) -> list[Found]:
        search = await _search(
            client,
            episode,
            client.question(prompt_text("first_error.first"), prompt_text("first_error.form")),
            votes,
            meta_critique,
        )
        before = range(episode.shared, search.at)
        sound = [(episode.steps[i], verdict(1.0)) for i in before if i not in search.unknown]
        later = [(step, verdict(None)) for step in episode.steps[search.at + 1 :]]
        return [*sound, *_found(episode, search), *later]

    return await client.over(episodes, judge)


@with_client
async def root_cause(
    episodes: list[Episode], client: JudgeClient, *, votes: Votes = 1, meta_critique: bool = False
) -> list[Found]:
    """Trace each failure from the rules' symptom to its cause, and give like causes one name.

    The judge is told the outcome. Successes and broken runs are passed over.
    """
    client.sees.append("outcome")
    question = client.question(prompt_text("first_error.root"), prompt_text("first_error.form"))
    failures = [e for e in episodes if not e.success and e.status != "failed"]
    if failures and not is_dry_run() and not await _passes_a_trial(client):
        log.warning(
            "root_cause: the model did not find the plain mistake in a short trial episode, so it "
            "was asked no more. Only the rules can say what went wrong."
        )
        return [found for episode in failures for found in unjudged(episode)]

    async def judge(episode: Episode) -> list[Found]:
        seen = answer(0, episode)
        symptom = seen.cause + ("" if seen.step is None else f", at step {seen.step + 1}")
        told = [Block("symptom", f"{symptom}. {seen.why}\n{seen.evidence}")]
        told *= seen.cause != CANNOT_TELL
        search = await _search(client, episode, question, votes, meta_critique, told)
        return _found(episode, search, **({"symptom": symptom} if told else {}))

    found = await client.over(failures, judge)
    faults = [feedback for _, feedback in found if feedback.score]
    names = await group_names(client, [f"{f.meta['cause']}: {f.text or ''}" for f in faults])
    for fault, name in zip(faults, names, strict=True):
        fault.meta |= {"kind": fault.meta["cause"], "cause": name or fault.meta["cause"]}
    return found


async def _passes_a_trial(client: JudgeClient) -> bool:
    search = await _search(
        client, _EASY, f"{prompt_text('first_error.first')}\n{prompt_text('first_error.form')}"
    )
    return bool(search.at == 2)


async def _search(
    client: JudgeClient,
    episode: Episode,
    question: str,
    votes: int = 1,
    meta_critique: bool = False,
    more: Sequence[Block] = (),
) -> _Search:
    """Read page after page until one holds the error. A ballot for a step not on it is void."""
    unknown: dict[int, bool] = {}
    for page in pages(client, episode, question, replies=1 + meta_critique, more=more):
        box = await client.poll(page.prompt, _Error, lambda _: None, votes, meta_critique)
        ballots = [b for b in box[None] if b.step is None or b.step - 1 in page.steps]
        if not (won := elect(ballots, lambda ballot: ballot.step)):
            unknown |= dict.fromkeys(page.steps, bool(ballots))
        elif won.step is not None:
            at = won.step - 1
            return _Search(won, at, {step: tie for step, tie in unknown.items() if step < at})
    return _Search(None, len(episode.steps), unknown)


def _found(episode: Episode, search: _Search, **meta: str) -> list[Found]:
    found: list[Found] = [(episode.steps[i], undecided(tie=t)) for i, t in search.unknown.items()]
    if error := search.error:
        cause = error.kind.lower() or "mistake"
        fault = verdict(FAULT, error.reason, cause=cause, shows="cause", **meta)
        if error.where.lower() == "result" and episode.steps[search.at].observation:
            fault.target = "observation"
        found.append((episode.steps[search.at], fault))
    return found
