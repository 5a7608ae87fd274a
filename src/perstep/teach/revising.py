"""Playing on from a step with a critic's advice, and what each side learns from the result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Annotated, Literal, NamedTuple, TypeAlias

from pydantic import Field

from perstep.episode import Episode, Step
from perstep.judges.llm.panel import Panelists
from perstep.parts import Metrics, Policy
from perstep.policies.chat import open_chat
from perstep.policies.helping import ChatPolicy
from perstep.rollout.groups import Branch, Rollouts
from perstep.steps import Names, spoken
from perstep.teach.comments import comment
from perstep.teach.critics import REVIEW, is_review
from perstep.teach.pairing import Taught
from perstep.transforms.decisions import decisions
from perstep.transforms.lessons import addressed, excerpt, imitated, lesson, played, preferred

ADVISED_BY = "advised_by"  # in a revision's meta: the id of the review that it followed

Advisor: TypeAlias = Literal["policy", "critic"]


class Case(NamedTuple):
    """A review, the episode that it read, and the scored revisions that followed its advice."""

    review: Episode
    episode: Episode
    stopped_at: int | None
    revisions: list[Episode]

    @property
    def gain(self) -> float:
        """The revisions' mean return less the episode's, or 0 if nothing was revised."""
        gains = [(e.score or 0.0) - (self.episode.score or 0.0) for e in self.revisions]
        return fmean(gains) if gains else 0.0


def advice(draft: Step, words: str = "") -> str:
    """Return what a model is told when it is to do a step again."""
    told = f"A reviewer says:\n{words}\n\n" if words else ""
    return f"Your draft of the next action:\n{draft.text}\n\n{told}Give a better action instead."


def revisions(
    episodes: list[Episode],
    rollouts: Rollouts,
    *,
    branches: Annotated[int, Field(ge=1)] = 1,
    only_failures: bool = False,
    panelists: Panelists = (),
) -> list[Episode]:
    """Play on from each step that a review stopped, with its advice.

    That step is redone by the policy, or else by each of the `panelists`.

    The revisions of one step are a group, so an advised step is never compared with a plain one.
    """
    writers: list[Policy | None]
    writers = [ChatPolicy(open_chat(str(model)), rollouts.settings) for model in panelists]
    stopped = [
        (review, Branch(episode, place, None, advice(episode.steps[place], _words(review)), writer))
        for review, episode, place, _ in _cases(episodes)
        if place is not None and not (only_failures and episode.success)
        for writer in writers or [None]
    ] * branches
    redone = rollouts.branch([point for _, point in stopped], f"r{len(episodes)}", keep=False)
    for (review, point), revision in zip(stopped, redone, strict=True):
        revision.group = f"{point.episode.id}/revised/{point.shared}"
        revision.meta[ADVISED_BY] = review.id
    return episodes + redone


def improvement(
    episodes: list[Episode], *, verdict_weight: Annotated[float, Field(ge=0)] = 0.25
) -> tuple[list[Episode], Metrics]:
    """Pay a review its gain, + verdict_weight if it stopped a failure or passed a success.

    The gain is WaltzRL's improvement reward. A review whose revisions all broke is left unscored.
    """
    cases = _settled(episodes)
    right = [(case.stopped_at is None) == bool(case.episode.success) for case in cases]
    paid = [
        _paid(case.review, case.gain + verdict_weight * is_right)
        for case, is_right in zip(cases, right, strict=True)
    ]
    return _replaced(episodes, paid), _measured(cases) | ({"right": fmean(right)} if cases else {})


def requests(episodes: list[Episode]) -> tuple[list[Episode], Metrics]:
    """Pay a request for advice the mean gain of its task's requests, and going without it 0. CAFE.

    The policy is its own critic, so the reviews become its to learn from, all but their words.
    """
    cases, gains, paid = _settled(episodes), defaultdict[str | None, list[float]](list), []
    for case in cases:
        gains[case.episode.group] += [case.gain] * bool(case.revisions)
    for review, episode, _, revised in cases:
        made = addressed(_paid(review, fmean(gains[episode.group]) if revised else 0.0), "policy")
        if revised:
            made.steps = [*made.steps[:-1], made.steps[-1].model_copy(update={"train": False})]
        paid.append(made)
    return _replaced(episodes, paid), _measured(cases)


def reweighted(
    episodes: list[Episode], *, advice_shift: Annotated[float, Field(ge=0, le=1)] = 0.5
) -> list[Episode]:
    """Scale advantages by 1 - advice_shift before a request, and 1 + advice_shift after. CAFE."""
    revised = [episode for episode in episodes if episode.parent and ADVISED_BY in episode.meta]
    latest_first = sorted(revised, key=lambda episode: -episode.shared)
    asked_at = {e.parent.episode: e.shared for e in latest_first if e.parent}

    def scaled(episode: Episode, stop: int, factor: float) -> Episode:
        steps = [
            step.model_copy(update={"advantage": factor * step.advantage})
            if step.advantage and place < stop
            else step
            for place, step in enumerate(episode.steps)
        ]
        return episode.model_copy(update={"steps": steps})

    before = [scaled(e, asked_at[e.id], 1 - advice_shift) for e in episodes if e.id in asked_at]
    after = [scaled(episode, len(episode.steps), 1 + advice_shift) for episode in revised]
    return _replaced(episodes, before + after)


def advice_pairs(episodes: list[Episode], *, advisor: Advisor = "policy") -> list[Episode]:
    """Add, of the advice on each step, that which gained most against that which gained least."""
    rivals = defaultdict[tuple[str | None, int | None], list[Case]](list)
    for case in _cases(episodes):
        if case.revisions:
            rivals[case.episode.id, case.stopped_at].append(case)
    pairs = []
    for cases in rivals.values():
        best, worst = (pick(cases, key=lambda case: case.gain) for pick in (max, min))
        if best.gain > worst.gain and _words(best.review) != _words(worst.review):
            sides = [lesson(c.review, "advice_pairs", c.review.steps[-1:]) for c in (best, worst)]
            pairs += [addressed(side, advisor) for side in preferred(sides[0], sides[1])]
    return episodes + pairs


def better_revisions(episodes: list[Episode]) -> list[Episode]:
    """Add, to be imitated with the advice in view, each revision that beat its episode. CGI."""
    return episodes + [
        imitated(excerpt(revision, "better_revisions", revision.shared))
        for case in _cases(episodes)
        for revision in case.revisions
        if (revision.score or 0.0) > (case.episode.score or 0.0)
    ]


def vindicated(
    episodes: list[Episode], *, advisor: Advisor = "policy"
) -> tuple[list[Episode], Metrics]:
    """Imitate each review that passed a success, or whose advice turned a failure into one.

    Critic-CoT and AutoMathCritique, which so need no label on any step.
    """
    cases = list(_cases(episodes))
    kept = [
        addressed(imitated(lesson(review, "vindicated", review.steps)), advisor)
        for review, episode, place, revised in cases
        if (place is None if episode.success else any(e.success for e in revised))
    ]
    return episodes + kept, {"reviews": len(cases), "kept": len(kept)}


def recoveries(episodes: list[Episode]) -> list[Episode]:
    """Imitate the successes, and each revision that became one as if it had had no advice."""
    won = [e for e in played(episodes) if e.success and ADVISED_BY not in e.meta]
    lessons = [excerpt(episode, "recoveries") for episode in won if not is_review(episode)] + [
        unprompted(revision, case.episode, "recoveries")
        for case in _cases(episodes)
        for revision in case.revisions
        if revision.success
    ]
    return episodes + list(map(imitated, lessons))


def second_tries(episodes: list[Episode], rollouts: Rollouts, *, comments: Names = ()) -> Taught:
    """Play each criticised episode again, in its group, with the critique in view. Agent-RRM."""
    heard = [(e, comment([*decisions(e)][-1], comments)) for e in played(episodes)]
    points = [
        Branch(episode, 0, advice=f"A review of your last try:\n{words}\n\nTry again.")
        for episode, words in heard
        if words
    ]
    return episodes + rollouts.branch(points, "again", keep=False), {"tries": len(points)}


def unprompted(branch: Episode, parent: Episode, by: str, steps: int | None = None) -> Episode:
    """Return an advised branch's own steps as a lesson, under the prompt that its parent had."""
    made = excerpt(branch, by, start := branch.shared, steps and start + steps)
    made.steps[start].context = parent.steps[start].context
    return made


def _cases(episodes: Sequence[Episode]) -> Iterator[Case]:
    by_id, followed = {e.id: e for e in episodes}, defaultdict[str | None, list[Episode]](list)
    for episode in episodes:
        if ADVISED_BY in episode.meta and episode.score is not None:
            followed[episode.meta[ADVISED_BY]].append(episode)
    for review in filter(is_review, episodes):
        about = review.meta[REVIEW]
        yield Case(review, by_id[about["of"]], about["step"], followed[review.id])


def _settled(episodes: Sequence[Episode]) -> list[Case]:
    """Return the cases whose gain is known: all but those whose every revision broke."""
    tried = {episode.meta[ADVISED_BY] for episode in episodes if ADVISED_BY in episode.meta}
    return [case for case in _cases(episodes) if case.revisions or case.review.id not in tried]


def _words(review: Episode) -> str:
    said = review.steps[-1].text
    return said[spoken(said)].strip()


def _paid(review: Episode, reward: float) -> Episode:
    return review.model_copy(update={"outcome": reward})


def _replaced(episodes: Sequence[Episode], changed: Sequence[Episode]) -> list[Episode]:
    by_id = {episode.id: episode for episode in changed}
    return [by_id.get(episode.id, episode) for episode in episodes]


def _measured(cases: Sequence[Case]) -> Metrics:
    columns = {
        "stopped": [float(case.stopped_at is not None) for case in cases],
        "gain": [case.gain for case in cases if case.revisions],
    }
    return {name: fmean(values) for name, values in columns.items() if values}
