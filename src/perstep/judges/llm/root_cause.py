"""The judge that traces a failure back to the step that caused it."""

from collections.abc import Sequence
from itertools import islice

from perstep.core.episode import Episode
from perstep.core.errors import log
from perstep.core.prompts import prompt_text
from perstep.core.steps import LABELS, Names, listed
from perstep.evaluate.success import task_of
from perstep.judges.blame import CANNOT_TELL, answer, is_in_question
from perstep.judges.checks.verifier import VERIFIER
from perstep.judges.finding import Found, quote
from perstep.judges.llm.answers import undecided, unjudged
from perstep.judges.llm.client import JudgeClient, with_client
from perstep.judges.llm.first_error import Mistake, fault, read
from perstep.judges.llm.grouping import group_names
from perstep.judges.llm.long_episodes import Page, pages
from perstep.judges.llm.options import Votes
from perstep.judges.llm.render import Block, course
from perstep.judges.llm.windows import abridged, joined
from perstep.judges.norms import Norms
from perstep.models.usage import is_dry_run

ENDING_STEPS = 3
MOST_EXAMPLES = 4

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


@with_client
async def root_cause(
    episodes: list[Episode],
    client: JudgeClient,
    *,
    categories: Names = (),
    votes: Votes = 1,
    meta_critique: bool = False,
) -> list[Found]:
    """Trace each failure from the rules' symptom to its cause, and give like causes one name.

    The judge is told the outcome, any verifier's output, and a few of the faults on which people
    commented in other tasks. Successes and broken runs are passed over.
    """
    client.sees.append("outcome")
    kinds = listed(categories) or prompt_text("root_cause.categories").splitlines()
    form = "\n".join([prompt_text("root_cause.kinds"), *kinds, prompt_text("first_error.form")])
    failures = [e for e in episodes if is_in_question(e) and e.status != "failed"]
    if failures and not is_dry_run() and not await _passes_a_trial(client):
        log.warning(
            "root_cause: the model did not find the plain mistake in a short trial episode, so it "
            "was asked no more. Only the rules can say what went wrong."
        )
        client.is_declined = True
        return [found for episode in failures for found in unjudged(episode)]
    norms, examples = Norms(), _examples(episodes)
    for episode in episodes:
        norms.add_judged(episode)

    async def judge(episode: Episode) -> list[Found]:
        symptom, told = _symptom(episode, norms)
        told += [
            Block("verifier", f.text) for f in episode.feedback if f.source == VERIFIER and f.text
        ]
        others = (block for task, block in examples if task != task_of(episode, id(episode)))
        told += islice(others, MOST_EXAMPLES)
        question = client.question(prompt_text("root_cause.question"), form)
        shown = _pages(client, episode, question, 1 + meta_critique, told)
        mistakes, unknown = await read(client, shown, votes, meta_critique)
        if len(mistakes) > 1:
            last = _choice(
                client, episode, mistakes, f"{prompt_text('root_cause.choose')}\n{form}", told
            )
            mistakes = (await read(client, [last], votes)).mistakes or mistakes[:1]
        at = mistakes[0][0] if mistakes else len(episode.steps)
        found: list[Found] = [
            (episode.steps[i], undecided(tie=t)) for i, t in unknown.items() if i < at
        ]
        return found + [fault(episode, place, one, **symptom) for place, one in mistakes]

    found = await client.over(failures, judge)
    await _name_the_others(client, found, [kind.partition(":")[0].lower() for kind in kinds])
    return found


async def _passes_a_trial(client: JudgeClient) -> bool:
    question = f"{prompt_text('first_error.first')}\n{prompt_text('first_error.form')}"
    reading = await read(client, pages(client, _EASY, question))
    return [place for place, _ in reading.mistakes] == [2]


def _symptom(episode: Episode, norms: Norms) -> tuple[dict[str, str], list[Block]]:
    """Return where the rules saw the failure, as `meta` and for the judge. Guesses mislead."""
    seen = answer(0, episode, norms=norms)
    if seen.cause == CANNOT_TELL or seen.confidence == "guess":
        return {}, []
    name = seen.cause + ("" if seen.step is None else f", at step {seen.step + 1}")
    return {"symptom": name}, [Block("symptom", f"{name}. {seen.why}\n{seen.evidence}")]


def _examples(episodes: Sequence[Episode]) -> list[tuple[object, Block]]:
    """Return a fault that people explained from each of a few tasks, with its task."""
    found: dict[object, Block] = {}
    for episode in episodes:
        for step, entry in ((s, f) for s in episode.steps for f in s.feedback):
            if entry.source in LABELS and entry.text and (entry.score or 0) < 0:
                kind = f" ({entry.meta['cause']})" if "cause" in entry.meta else ""
                text = prompt_text("root_cause.example").format(quote(step.text), quote(entry.text))
                found.setdefault(task_of(episode, id(episode)), Block("example", text + kind))
    return list(islice(found.items(), MOST_EXAMPLES + 1))


def _pages(
    client: JudgeClient, episode: Episode, question: str, replies: int, told: Sequence[Block]
) -> list[Page]:
    """Where an episode takes several pages, each of them shows how it ended."""
    shown = pages(client, episode, question, replies=replies, more=told)
    if len(shown) < 2:
        return shown
    return pages(client, episode, question, replies=replies, more=[*told, *_ending(episode)])


def _ending(episode: Episode) -> list[Block]:
    first = len(episode.steps) - ENDING_STEPS
    last = (block for block in course(episode) if (block.step or 0) >= first)
    return [block._replace(tag=f"ending_{block.tag}") for block in last]


def _choice(
    client: JudgeClient,
    episode: Episode,
    mistakes: Sequence[tuple[int, Mistake]],
    question: str,
    told: Sequence[Block],
) -> Page:
    """Return a page with every page's suspect, since a later page may put an earlier one right."""
    reasons = {place: mistake.reason for place, mistake in mistakes}
    blocks = [block for block in course(episode) if block.step in reasons]
    blocks += [Block("suspect", reason, place) for place, reason in reasons.items()]
    blocks.sort(key=lambda block: block.step or 0)
    head, room = client.head(episode, client.room(question), [*told, *_ending(episode)])
    return Page(
        f"{head}{joined(abridged(blocks, room, client.chat.count))}\n{question}", [*reasons]
    )


async def _name_the_others(client: JudgeClient, found: list[Found], known: Sequence[str]) -> None:
    """Have the model sort the causes that are in no category into groups."""
    faults = [f for _, f in found if f.score and f.meta["cause"] not in known]
    names = await group_names(client, [f"{f.meta['cause']}: {f.text or ''}" for f in faults])
    for one, name in zip(faults, names, strict=True):
        one.meta |= {"kind": one.meta["cause"], "cause": name or one.meta["cause"]}
