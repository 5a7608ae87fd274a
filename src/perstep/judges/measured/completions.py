"""Rollout labels with no environment: a model finishes the reasoning, and a checker reads it."""

from collections.abc import Iterator, Sequence
from itertools import islice

from perstep.core.decision import decisions
from perstep.core.episode import Episode, Message, canonical, text_of
from perstep.core.errors import log
from perstep.core.prompts import prompt_text
from perstep.core.protocols import ContextOverflowError, ModelError
from perstep.core.settings import Count
from perstep.judges.finding import Found
from perstep.judges.gaps import steps_of, unscored
from perstep.judges.measured.answers import NO_GOLD, gold_answers, graded
from perstep.judges.measured.labelling import Labelling, Prefix, labels
from perstep.models.base import Model
from perstep.models.concurrent import ask_each


def completions(
    episodes: list[Episode],
    chat: Model,
    *,
    labelling: Labelling = "hard",
    value_rollouts: Count = 8,
    completion_tokens: Count = 512,
) -> Iterator[Found]:
    """Label reasoning steps by whether a model that goes on from them reaches the reference."""

    async def complete(job: tuple[list[Message], int]) -> str | None:
        try:
            reply = await chat.reply(
                job[0], seed=job[1], temperature=1.0, max_tokens=completion_tokens
            )
        except (ContextOverflowError, ModelError) as error:
            log.warning("A completion failed, and is left out: %s", error)
            return None
        return text_of(reply)

    def probe(prefixes: Sequence[Prefix]) -> list[list[bool]]:
        prompts = [_prompt(*prefix) for prefix in prefixes]
        distinct = {canonical(prompt): prompt for prompt in prompts}
        jobs = [(prompt, seed) for prompt in distinct.values() for seed in range(value_rollouts)]
        replies = iter(ask_each(complete, jobs, "Completions"))
        said = {
            key: [r for r in islice(replies, value_rollouts) if r is not None] for key in distinct
        }
        return [
            graded(said[canonical(prompt)], gold_answers(episode))
            for (episode, _), prompt in zip(prefixes, prompts, strict=True)
        ]

    answerable = [episode for episode in episodes if gold_answers(episode)]
    plain = list(filter(_is_plain, answerable))
    yield from labels(plain, _succeeded, probe, labelling, "completions")
    yield from unscored(
        steps_of(e for e in episodes if not gold_answers(e)), "completions", NO_GOLD
    )
    why = "their episodes have observations, which only monte_carlo and --env can continue"
    yield from unscored(steps_of(e for e in answerable if not _is_plain(e)), "completions", why)


def _is_plain(episode: Episode) -> bool:
    return not any(step.observation for step in episode.steps[:-1])


def _succeeded(episode: Episode) -> bool | None:
    if episode.success is not None:
        return episode.success
    return next(iter(graded([episode.steps[-1].text], gold_answers(episode))), None)


def _prompt(episode: Episode, taken: int) -> list[Message]:
    """A chat cannot be handed half a turn, so the steps are a turn, and the next one goes on."""
    made = list(islice(decisions(episode), max(taken, 1)))
    if not taken:
        *earlier, last = made[0].prompt or [{"role": "user"}]
        return [
            *earlier,
            last | {"content": f"{text_of(last)}\n\n{prompt_text('completions.solve')}".lstrip()},
        ]
    return [
        *made[-1].prompt,
        made[-1].reply(),
        {"role": "user", "content": prompt_text("completions.go_on")},
    ]
