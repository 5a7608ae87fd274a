"""Judging a log, blaming its failures, and auditing judges against its labels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from difflib import get_close_matches
from fnmatch import filter as matching
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from perstep.api import panel
from perstep.api.log_context import log_context
from perstep.api.logs import as_episode, crediting
from perstep.audit.labels import ADVANTAGE, Agreement, Kind, Labels, Threshold, without_labels
from perstep.core.arguments import Setting, choose
from perstep.core.console import progress
from perstep.core.episode import HUMAN, Episode, Feedback
from perstep.core.errors import InputError, log, warning_once
from perstep.core.loading import part_name
from perstep.core.protocols import Part
from perstep.core.registry import JUDGES
from perstep.core.selecting import Selection, keys_of, no_value, slicer
from perstep.core.steps import LABELS, Names, listed
from perstep.formats.reading import ReadSettings, all_episodes
from perstep.judges.attempts import attempts
from perstep.judges.blame import REPLAY, Blame, answers, is_failure, is_in_question
from perstep.judges.marks import findings
from perstep.judges.norms import Norms
from perstep.judges.reference import has_reference, reference_of
from perstep.judges.rules import RULES, STEERING
from perstep.judges.writes import changes_state
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import Recipe, TransformStage
from perstep.trainer.context import Context

METHODS = ("graph", "grpo", "gigpo")
READER = "hindsight"
"""The judge that `judge` and `audit` ask when they are given a model and no judge."""

TRACER = "root_cause"
"""The judge that `blame` asks in that case."""

_KEY_EXAMPLES = 200
_SPLIT = TransformStage(transform="split")

_AUDIT_SETTINGS = {
    "labels": Setting(Names, LABELS),
    "threshold": Setting(Threshold, "auto"),
}


class Judged(NamedTuple):
    """Episodes with feedback, and the tools that were only assumed to change state."""

    episodes: list[Episode]
    assumed: list[str] | None


class Blamed(NamedTuple):
    """An answer for each failure, and for each episode without an outcome that looks wrong.

    `false_alarms` counts the successes in which the rules find a fault all the same.
    """

    failures: list[Blame]
    suspects: list[Blame]
    false_alarms: int
    assumed: list[str] | None
    failed_judges: list[str]


class Group(NamedTuple):
    """The episodes that share a value of some key, which is None for those that have none."""

    value: str | None
    episodes: int
    failures: list[Blame]
    suspects: list[Blame]


class Audited(NamedTuple):
    """What the labels hold, and how each scorer agrees with them."""

    counts: dict[str, int]
    results: list[Agreement]
    assumed: list[str] | None
    failed_judges: list[str]


def judge_log(
    episodes: Iterable[Episode | dict[str, Any]],
    judges: str | Path | Part | Sequence[str | Path | Part],
    **settings: Any,
) -> list[Episode]:
    """Return the episodes with the judges' feedback. The given ones are not changed.

    Args:
        episodes: Episodes, or dicts in the same shape.
        judges: A built-in name, a reward model's run, your own as a function or as
            `file.py:name`, or a list of these.
        **settings: The judges' settings, and the `model`, `env` and `max_cost` that they may use.
    """
    read = [as_episode(*given) for given in enumerate(episodes)]
    if isinstance(judges, str):
        judges = listed(judges)
    names = list(map(part_name, judges if isinstance(judges, Sequence) else [judges]))
    return judge(read, names, settings).episodes


def judge(
    episodes: list[Episode],
    names: Sequence[str],
    given: Mapping[str, Any],
    places: Sequence[int] | None = None,
) -> Judged:
    """Run the judges in order. Each sees the feedback of those before it.

    Given `places`, only the rules judge the whole log, and the others the episodes there.
    """
    methods, given = panel.pipelines_of(names), dict(given)
    if "split_at" in given:
        methods = {
            "split": Pipeline(Recipe(name="split", stages=(_SPLIT,)), learns=False)
        } | methods
    with _context_of(given) as context, progress("Judging", len(methods)) as advance:
        settings = panel.checked_settings(methods.values(), given, context)
        assumed = _assumed(episodes, settings)
        for name, method in methods.items():
            if places is None or name in RULES:
                episodes = panel.run(name, method, episodes, settings, context)
            else:
                shown = _shown_to(name, episodes, places)
                some = panel.run(name, method, [episodes[i] for i in shown], settings, context)
                new = dict(zip(shown, some, strict=True))
                episodes = [new.get(i, episode) for i, episode in enumerate(episodes)]
            advance()
    return Judged(episodes, assumed)


def blame(
    episodes: list[Episode],
    names: Sequence[str],
    given: Mapping[str, Any],
    places: Sequence[int] | None = None,
) -> Blamed:
    """Blame by these judges or sources of feedback, then by the log's verdicts and the rules.

    Given `places`, the answers are for those episodes, and count among them. The whole log still
    shows what successes do.
    """
    if "split_at" in given:
        raise InputError("blame counts a log's own steps: split it first, with `perstep judge`")
    first = [] if names else [HUMAN]  # a judge outranks the user only if it is named
    names = names or _usual_judges(given)
    stored = _stored(episodes, names, given)
    others = [name for name in names if name not in (*stored, *RULES)]
    judged, assumed = judge(episodes, [*RULES, *others], given, places)
    trusted = [name if name in stored else panel.source_of(name) for name in names]
    norms = Norms(state_changing=given.get("state_changing", ()))
    for episode in judged:
        norms.add_judged(episode)
    if places is not None:
        judged = [judged[place] for place in places]
    found = answers(judged, norms, [*first, *trusted])
    failures = [one for one in found if is_failure(judged[one.index])]
    suspects = [one for one in found if not is_failure(judged[one.index])]
    successes = (episode for episode in judged if episode.success and not is_failure(episode))
    alarms = sum(bool(findings(episode, Norms())[0]) for episode in successes)
    return Blamed(failures, suspects, alarms, assumed, failed_judges(judged, others))


def read_selected(log: str, reading: ReadSettings) -> tuple[list[Episode], list[int]]:
    """Return a whole log, which `blame` learns from, and the places that `where` selects."""
    whole = all_episodes(log, reading.model_copy(update={"where": ()}))
    selection = Selection(reading.where)
    places = [place for place, episode in enumerate(whole) if selection.keeps(episode)]
    selection.check()
    return whole, places


def values_by(episodes: Sequence[Episode], key: str) -> list[list[str]]:
    """Return each episode's values of a key, which some episode must have."""
    values = list(map(slicer(key), episodes))
    if not any(values):
        known = {name for episode in episodes[:_KEY_EXAMPLES] for name in keys_of(episode)}
        raise no_value(f"--by {key}", key, known)
    return values


def groups_of(result: Blamed, values: Sequence[Sequence[str]]) -> list[Group]:
    """Return the answers by their episodes' values. The group with the most comes first."""
    named: list[Sequence[str | None]] = [own or [None] for own in values]
    sizes = Counter(chain.from_iterable(named))
    groups = {value: Group(value, size, [], []) for value, size in sizes.items()}
    for found in result.failures:
        for value in named[found.index]:
            groups[value].failures.append(found)
    for found in result.suspects:
        for value in named[found.index]:
            groups[value].suspects.append(found)
    return sorted(groups.values(), key=lambda group: -len(group.failures) - len(group.suspects))


def audit(
    episodes: list[Episode], judges: Sequence[str], methods: Sequence[str], given: Mapping[str, Any]
) -> Audited:
    """Score judges, sources of feedback and methods. With none named, score all that apply.

    Each judge and method sees the feedback of the judges before it, as in `judge`.
    """
    if "split_at" in given:
        raise InputError("labels are on a log's own steps, so an audit cannot split them")
    chosen = choose(_AUDIT_SETTINGS, {k: v for k, v in given.items() if k in _AUDIT_SETTINGS})
    truth = listed(chosen["labels"])
    labels, blind = Labels(episodes, truth), without_labels(episodes, truth)
    stored = _stored(episodes, judges, given)
    if not judges and not methods:
        asked = [*RULES, *[READER] * has_model(given)]
        stored = sorted(_sources(episodes) - {*truth, *asked})
        judges, methods = asked, METHODS if _has_groups(episodes) else ()
    if circular := set(stored) & set(truth):
        raise InputError(
            f"{min(circular)} is among the labels, and cannot be scored against itself: "
            "name the true labels alone, with --set labels=NAME"
        )
    runs: dict[tuple[str, Kind], Pipeline] = {
        (name, "judge"): method
        for name, method in panel.pipelines_of(
            [name for name in judges if name not in stored]
        ).items()
    }
    given, threshold, steps = dict(given), chosen["threshold"], len(runs) + len(methods)
    results = [labels.measure(name, "source", episodes, name, threshold) for name in stored]
    with _context_of(given) as context, warning_once(), progress("Auditing", steps) as advance:
        runs |= {(m, "method"): crediting(m, context) for m in methods}
        settings = panel.checked_settings(runs.values(), given, context, _AUDIT_SETTINGS)
        assumed = _assumed(episodes, settings)
        for (name, kind), method in runs.items():
            source = panel.source_of(name) if kind == "judge" else ADVANTAGE
            scored = panel.run(name, method, blind, settings, context)
            results.append(labels.measure(name, kind, scored, source, threshold))
            blind = scored if kind == "judge" else blind
            advance()
    failed = failed_judges(blind, [name for name, kind in runs if kind == "judge"])
    return Audited(labels.counts, results + labels.baselines(), assumed, failed)


def failed_judges(episodes: Sequence[Episode], names: Sequence[str]) -> list[str]:
    """Return the judges that were asked for verdicts, all of which are missing."""
    said = {name: _said_by(episodes, name) for name in names}
    return [name for name, own in said.items() if own and all("missing" in f.meta for f in own)]


def has_verdicts(episodes: Sequence[Episode], names: Sequence[str]) -> bool:
    """Say whether any judge gave a verdict. A rule, or a user's own, passes a step by silence."""

    def has_judged(name: str) -> bool:
        if said := _said_by(episodes, name):
            return any("missing" not in entry.meta for entry in said)
        if name == "reference":
            return any(map(has_reference, episodes))
        return name in (*RULES, *STEERING) or name not in JUDGES

    return any(map(has_judged, names))


def scores(episode: Episode, source: str) -> list[float]:
    """Return the score of each of a source's verdicts. Mere text, or an edit, counts as 0."""
    entries = feedback_from(episode, source)
    return [f.score or 0.0 for f in entries if f.score is not None or f.text or f.edit]


def feedback_from(episode: Episode, source: str) -> list[Feedback]:
    """Return what a source said of an episode and of its steps."""
    entries = chain(episode.feedback, *(step.feedback for step in episode.steps))
    return [entry for entry in entries if entry.source == source]


def has_model(given: Mapping[str, Any]) -> bool:
    return "model" in given or "judge_model" in given


def _usual_judges(given: Mapping[str, Any]) -> list[str]:
    """With an environment, `model` is the policy, which is not asked to explain its failures."""
    if "env" in given:
        return [TRACER, REPLAY] if "judge_model" in given else [REPLAY]
    return [TRACER] if has_model(given) else []


def _shown_to(judge: str, episodes: Sequence[Episode], places: Sequence[int]) -> Sequence[int]:
    """The judges that build on the rules need the successes too, and spend nothing on them."""
    if judge not in (TRACER, REPLAY):
        return places
    return sorted({*places, *(i for i, e in enumerate(episodes) if not is_in_question(e))})


def _said_by(episodes: Sequence[Episode], judge: str) -> list[Feedback]:
    source = panel.source_of(judge)
    return [entry for episode in episodes for entry in feedback_from(episode, source)]


def _sources(episodes: Sequence[Episode]) -> set[str]:
    steps = [step for episode in episodes for step in episode.steps]
    found = {
        entry.source
        for step in steps
        for entry in step.feedback
        if entry.score is not None or "missing" in entry.meta
    }
    return found | ({ADVANTAGE} if any(step.advantage is not None for step in steps) else set())


def _stored(
    episodes: Sequence[Episode], names: Sequence[str], given: Mapping[str, Any]
) -> list[str]:
    sources = _sources(episodes) | {entry.source for e in episodes for entry in e.feedback}
    return panel.stored(names, sources, given)


def _context_of(given: dict[str, Any]) -> AbstractContextManager[Context]:
    return log_context(given, dry_run=bool(given.pop("dry_run", False)))


def _has_groups(episodes: Sequence[Episode]) -> bool:
    groups = Counter(e.group for e in episodes if e.group is not None and e.score is not None)
    return any(size > 1 for size in groups.values())


def _assumed(episodes: Sequence[Episode], settings: Mapping[str, Any]) -> list[str] | None:
    """Return the tools that are guessed to change state, or None if nothing is guessed."""
    if "state_changing" not in settings:
        return None
    tools = {attempt.name for episode in episodes for attempt in attempts(episode)}
    tools |= {call.name for episode in episodes for call in reference_of(episode).actions or ()}
    if not (globs := listed(settings["state_changing"])):
        return sorted(filter(changes_state(()), tools)) if tools else None
    if unused := [glob for glob in globs if not matching(tools, glob)]:
        nearest = [name for glob in unused for name in get_close_matches(glob, tools, 1, 0.8)]
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        log.warning("state_changing: no tool in the log matches %s.%s", ", ".join(unused), hint)
    return None
