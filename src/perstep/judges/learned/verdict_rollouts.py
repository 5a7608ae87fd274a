"""Training a generative reward model: its verdicts are episodes, for any policy gradient."""

from collections.abc import Iterator, Sequence
from itertools import islice
from statistics import fmean
from typing import Annotated, TypeAlias

from pydantic import Field

from perstep.core.decision import decisions
from perstep.core.episode import Episode, Message
from perstep.core.protocols import Metrics
from perstep.core.ratings import step_labels_of
from perstep.core.steps import Names
from perstep.judges.learned.generative import GenerativeJudge

VerdictSamples: TypeAlias = Annotated[int, Field(ge=2)]
LabelledStep: TypeAlias = tuple[
    list[Message], float
]  # a question about a step, and the step's label


def labelled_steps(
    judge: GenerativeJudge, episode: Episode, labels: Names
) -> Iterator[tuple[int, LabelledStep]]:
    """Yield the place of each labelled step, with the question on it and its label."""
    given = step_labels_of(episode, labels)
    for decision in decisions(episode):
        if decision.place in given and (prompt := judge.prompt(decision)):
            yield decision.place, (prompt, given[decision.place])


def sampled_verdicts(
    judge: GenerativeJudge, cases: Sequence[LabelledStep], samples: int, version: int
) -> list[list[Episode]]:
    """Return a group of sampled verdicts on each step, as episodes of the reward model."""
    prompts = [prompt for prompt, _ in cases for _ in range(samples)]
    answers = iter(judge.sample([(p, version * 2**32 + n) for n, p in enumerate(prompts)]))
    return [
        [Episode(task=f"step-{n}", messages=prompt, steps=s) for s in islice(answers, samples)]
        for n, (prompt, _) in enumerate(cases)
    ]


def verdict_score(judge: GenerativeJudge, answer: Episode) -> float:
    """Return the score that a sampled verdict stands for."""
    return judge.scale.scores[answer.steps[-1].text]


def set_reward(answer: Episode, reward: float) -> None:
    """Give a sampled verdict its reward."""
    answer.outcome, answer.success = reward, reward >= 1


def as_batch(groups: Sequence[list[Episode]], left_out: int) -> tuple[list[Episode], Metrics]:
    """Return the groups as one batch, with their mean reward and a count of the steps left out."""
    answers = [answer for group in groups for answer in group]
    earned = {"reward": fmean(answer.outcome or 0.0 for answer in answers)} if answers else {}
    return answers, earned | {"steps_left_out": left_out}
