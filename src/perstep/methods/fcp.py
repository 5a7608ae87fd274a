"""FCP and DRESS: the policy learns which replies draw which feedback, and is asked for good ones.

A run asks for feedback by its `instructions`, such as `<feedback>Correct.</feedback>`.
"""

import re
from collections.abc import Iterator, Sequence

from perstep import Data, Episode, SFTExample, Step, text_of
from perstep.core import (
    Message,
    Metrics,
    Names,
    Rater,
    Verdict,
    comment,
    commented_steps,
    correction,
    decisions,
    derived,
    is_learnable,
    log,
    played,
    signal,
    warn_of_silence,
)
from perstep.judges import as_data
from perstep.rollout import instructed, noted

GOOD, WRONG = "Correct.", "Wrong."
_ASKED = re.compile(r"<feedback>.*?</feedback>", re.DOTALL)


def conditioned(episodes: list[Episode], *, comments: Names = ()) -> tuple[Data, Metrics]:
    """Imitate every step, good or wrong, under the feedback that it got. FCP, and FAFT.

    That feedback takes the place of what was asked for. It opens with the verdict, if one is known.
    """
    warn_of_silence(episodes, comments)
    made, counts = [], dict.fromkeys(("good", "wrong", "silent"), 0.0)
    for episode in played(episodes):
        places: dict[str, set[int]] = {}
        for place, words in _conditions(episode, comments):
            places.setdefault(words, set()).add(place)
            counts["good"] += words.startswith(GOOD)
            counts["wrong"] += words.startswith(WRONG)
        counts["silent"] += len(places.pop("", ()))
        made += [_imitated_under(episode, words, own) for words, own in places.items()]
    return Data(episodes, made), counts


def refinements(episodes: list[Episode], *, advice: Names = ()) -> Data:
    """Imitate each correction as the next turn, after the user has given the advice. DRESS."""
    made = []
    for decision, text in commented_steps(episodes, advice):
        if edit := correction(decision):
            steps = [
                Step(action=decision.reply(), observation=text, train=False),
                Step(action=edit),
            ]
            prompt = _under(decision.prompt, GOOD, decision.episode)
            made.append(derived(decision.episode, steps, prompt, decision.tools))
    return Data(episodes, list(map(SFTExample, made)))


def _conditions(episode: Episode, sources: Names) -> Iterator[tuple[int, str]]:
    verdicts = Rater(unrated="outcome")(episode)
    for decision in filter(is_learnable, decisions(episode)):
        text, is_last = comment(decision, sources), decision.step is episode.steps[-1]
        good = _is_good(decision.step, verdicts[decision.place], is_last, bool(text))
        opening = "" if good is None else GOOD if good else WRONG
        yield decision.place, text if text == opening else f"{opening} {text}".strip()


def _is_good(step: Step, verdict: Verdict, is_last: bool, has_comment: bool) -> bool | None:
    """The outcome does not speak for an earlier step that has a score or a comment of its own."""
    if verdict.by != "outcome" or is_last:
        return verdict.good
    if (score := signal(step, "turn_score")) is not None:
        return score >= 1
    return None if has_comment else verdict.good


def _imitated_under(episode: Episode, words: str, places: set[int]) -> SFTExample:
    """One more step is kept, which says whether the last of these ended its turn."""
    steps = [
        step.model_copy(update={"context": step.context and _under(step.context, words, episode)})
        for step in episode.steps[: max(places) + 2]
    ]
    made = derived(episode, steps, _under(episode.messages, words, episode))
    return SFTExample(made, [float(place in places) for place in range(len(steps))])


def _under(messages: Sequence[Message], words: str, episode: Episode) -> list[Message]:
    """Put the words where the episode was asked for feedback, or else after its system prompt."""
    condition, instructions = f"<feedback>{as_data(words)}</feedback>", noted(episode) or ""
    if asked := _ASKED.search(instructions):
        before, found, after = text_of(messages[:1]).rpartition(asked[0])
        if found:
            return [messages[0] | {"content": before + condition + after}, *messages[1:]]
    elif instructions:
        log.warning("Episodes were played with instructions that have no <feedback>…</feedback>.")
    return instructed(messages, condition)
