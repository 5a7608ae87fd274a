"""Judging a log, blaming its failures, and auditing judges against its labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from fnmatch import filter as matching
from itertools import chain
from typing import Any, NamedTuple

from perstep.api.lending import take_lenders
from perstep.api.logs import _episode
from perstep.audit.labels import ADVANTAGE, Agreement, Kind, Labels, Threshold, without_labels
from perstep.console import progress
from perstep.episode import Episode
from perstep.errors import InputError, log, unknown, warning_once
from perstep.formats.reading import ReadSettings
from perstep.judges import JUDGES, RULES
from perstep.judges.attempts import attempts
from perstep.judges.blame import CANNOT_TELL, Blame, answer, is_failure
from perstep.judges.reference import reference_of
from perstep.judges.writes import changes_state, patterns
from perstep.parts import ModelError, Setting, choose, describe
from perstep.policies.spending import metered
from perstep.recipes.method import Lenders, Method
from perstep.recipes.schema import JudgeStage, Recipe, find
from perstep.settings import RunSettings

METHODS = ("graph", "grpo", "gigpo")

_AUDIT_SETTINGS = {
    "labels": Setting(str | list[str], ["human", "label"]),
    "threshold": Setting(Threshold, "auto"),
}


class Judged(NamedTuple):
    """Episodes with feedback, and the tools that were only assumed to change state."""

    episodes: list[Episode]
    assumed: list[str] | None


class Blamed(NamedTuple):
    """An answer for each failure, and for each episode without an outcome that looks wrong.

    `false_alarms` counts the successes that differ from their reference all the same.
    """

    failures: list[Blame]
    suspects: list[Blame]
    false_alarms: int
    assumed: list[str] | None


class Audited(NamedTuple):
    """What the labels hold, and how each scorer agrees with them."""

    counts: dict[str, int]
    results: list[Agreement]
    assumed: list[str] | None


def judge_log(
    episodes: Iterable[Episode | dict[str, Any]], judges: str | Sequence[str], **settings: Any
) -> list[Episode]:
    """Return the episodes with the judges' feedback. The given ones are not changed.

    Args:
        episodes: Episodes, or dicts in the same shape.
        judges: A name from docs/judges.md, your own as `file.py:name`, or a list of these.
        **settings: The judges' settings, and the `model`, `env` and `max_cost` that they may use.
    """
    names = [judges] if isinstance(judges, str) else judges
    return judge([_episode(*given) for given in enumerate(episodes)], names, settings).episodes


def judge(episodes: list[Episode], names: Sequence[str], given: Mapping[str, Any]) -> Judged:
    """Run the judges in order. Each sees the feedback of those before it."""
    methods, given = _judges(names), dict(given)
    with _borrowing(given) as lenders, progress("Judging", len(methods)) as advance:
        settings = _settings(methods.values(), given)
        assumed = _assumed(episodes, settings)
        for name, method in methods.items():
            episodes = _run(name, method, episodes, settings, lenders)
            advance()
    return Judged(episodes, assumed)


def blame(episodes: list[Episode], names: Sequence[str], given: Mapping[str, Any]) -> Blamed:
    """Blame by the rules, and before them by these judges or sources of feedback in the log."""
    stored = _stored(episodes, names)
    others = [name for name in names if name not in (*stored, *RULES)]
    judged, assumed = judge(episodes, [*RULES, *others], given)
    trusted = [name if name in stored else source_of(name) for name in names]
    answers = [
        answer(index, episode, trusted)
        for index, episode in enumerate(judged)
        if is_failure(episode) or episode.success is None
    ]
    failures = [a for a in answers if is_failure(judged[a.index])]
    suspects = [a for a in answers if not is_failure(judged[a.index]) and a.cause != CANNOT_TELL]
    alarms = sum(min(scores(e, "reference"), default=0) < 0 for e in judged if e.success)
    return Blamed(failures, suspects, alarms, assumed)


def audit(
    episodes: list[Episode], judges: Sequence[str], methods: Sequence[str], given: Mapping[str, Any]
) -> Audited:
    """Score judges, sources of feedback and methods. With none named, score all that apply."""
    chosen = choose(_AUDIT_SETTINGS, {k: v for k, v in given.items() if k in _AUDIT_SETTINGS})
    truth = patterns(chosen["labels"])
    labels, blind = Labels(episodes, truth), without_labels(episodes, truth)
    if not judges and not methods:
        judges = [*RULES, *sorted(_sources(episodes) - {*truth, *JUDGES})]
        methods = METHODS if _has_groups(episodes) else ()
    stored = _stored(episodes, judges)
    if circular := set(stored) & set(truth):
        raise InputError(
            f"{min(circular)} is among the labels, and cannot be scored against itself: "
            "name the true labels alone, with --set labels=NAME"
        )
    runs: dict[tuple[str, Kind], Method] = {
        (name, "judge"): method
        for name, method in _judges([name for name in judges if name not in stored]).items()
    }
    runs |= {(name, "method"): Method(find(name), learns=False) for name in methods}
    given, threshold = dict(given), chosen["threshold"]
    results = [labels.measure(name, "source", episodes, name, threshold) for name in stored]
    with _borrowing(given) as lenders, warning_once(), progress("Auditing", len(runs)) as advance:
        settings = _settings(runs.values(), given, _AUDIT_SETTINGS)
        assumed = _assumed(episodes, settings)
        for (name, kind), method in runs.items():
            source = source_of(name) if kind == "judge" else ADVANTAGE
            scored = _run(name, method, blind, settings, lenders)
            results.append(labels.measure(name, kind, scored, source, threshold))
            advance()
        return Audited(labels.counts, results + labels.baselines(), assumed)


def scores(episode: Episode, source: str) -> list[float]:
    """Return the score of each of a source's verdicts on an episode and its steps, or else 0."""
    entries = chain(episode.feedback, *(step.feedback for step in episode.steps))
    return [entry.score or 0.0 for entry in entries if entry.source == source]


def source_of(name: str) -> str:
    """Return the source under which a judge's feedback is kept."""
    return name.rpartition(":")[2]


def check_keys(given: Mapping[str, Any], offered: Mapping[str, Setting]) -> None:
    """Reject an unknown setting. What was meant may be one of those that reading took."""
    if strange := given.keys() - offered.keys():
        raise unknown("setting", min(strange), {*offered, *ReadSettings.model_fields})


@contextmanager
def _borrowing(given: dict[str, Any]) -> Iterator[Lenders]:
    """Take the model, the environment and the budget out of `given`, and keep to the budget."""
    budget = RunSettings.checked({"max_cost": given.pop("max_cost", None)})
    with metered(budget.max_cost):
        yield take_lenders(given)


def _judges(names: Sequence[str]) -> dict[str, Method]:
    sources = Counter(map(source_of, set(names)))
    if clash := [source for source, count in sources.items() if count > 1]:
        raise InputError(
            f"two judges are named {clash[0]}, and would replace each other's feedback"
        )
    recipes = (Recipe(name=name, stages=(JudgeStage(judge=name),)) for name in names)
    return {recipe.name: Method(recipe, learns=False) for recipe in recipes}


def _settings(
    methods: Iterable[Method], given: Mapping[str, Any], own: Mapping[str, Setting] | None = None
) -> dict[str, Any]:
    """Check the given settings against all that are offered. Each method keeps its defaults."""
    offered = {key: value for method in methods for key, value in method.offered.items()}
    offered |= own or {}
    check_keys(given, offered)
    checked = choose(offered, given)
    return {key: value for key, value in checked.items() if key in (*given, "state_changing")}


def _run(
    name: str,
    method: Method,
    episodes: list[Episode],
    settings: Mapping[str, Any],
    lenders: Lenders,
) -> list[Episode]:
    own = {key: value for key, value in settings.items() if key in method.offered}
    try:
        for stage in method.stages(method.choose(own), lenders=lenders):
            episodes = stage(episodes)[0]
    except InputError:
        raise
    except ModelError as error:
        raise InputError(f"{name}: {error}") from error
    except Exception as error:
        raise InputError(f"{name} raised {describe(error)}") from error
    return episodes


def _sources(episodes: Sequence[Episode]) -> set[str]:
    steps = [step for episode in episodes for step in episode.steps]
    found = {entry.source for step in steps for entry in step.feedback if entry.score is not None}
    return found | ({ADVANTAGE} if any(step.advantage is not None for step in steps) else set())


def _stored(episodes: Sequence[Episode], names: Sequence[str]) -> list[str]:
    """Return the names that stand for feedback already in the log, not for a judge to run."""
    sources = _sources(episodes) | {entry.source for e in episodes for entry in e.feedback}
    for name in names:
        if name not in (*JUDGES, *sources) and ":" not in name:
            hint = "Name a judge, your own as file.py:name, or a source of feedback in the log."
            raise unknown("judge", name, {*JUDGES, *sources}, hint)
    return [name for name in dict.fromkeys(names) if name in sources and name not in JUDGES]


def _has_groups(episodes: Sequence[Episode]) -> bool:
    groups = Counter(e.group for e in episodes if e.group is not None and e.score is not None)
    return any(size > 1 for size in groups.values())


def _assumed(episodes: Sequence[Episode], settings: Mapping[str, Any]) -> list[str] | None:
    """Return the tools that are guessed to change state, or None if nothing is guessed."""
    if "state_changing" not in settings:
        return None
    tools = {attempt.name for episode in episodes for attempt in attempts(episode)}
    tools |= {call.name for episode in episodes for call in reference_of(episode).actions or ()}
    if not (globs := patterns(settings["state_changing"])):
        return sorted(filter(changes_state(()), tools)) if tools else None
    if unused := [glob for glob in globs if not matching(tools, glob)]:
        nearest = [name for glob in unused for name in get_close_matches(glob, tools, 1, 0.8)]
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        log.warning("state_changing: no tool in the log matches %s.%s", ", ".join(unused), hint)
    return None
