"""Judging a log, blaming its failures, and auditing judges against its labels."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from fnmatch import filter as matching
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from perstep.api.lending import take_lenders
from perstep.api.logs import as_episode
from perstep.audit.labels import ADVANTAGE, Agreement, Kind, Labels, Threshold, without_labels
from perstep.console import progress
from perstep.episode import Episode, Feedback
from perstep.errors import InputError, log, unknown, warning_once
from perstep.formats.reading import ReadSettings
from perstep.judges import JUDGES, RULES
from perstep.judges.attempts import attempts
from perstep.judges.blame import CANNOT_TELL, Blame, answer, is_failure
from perstep.judges.reference import reference_of
from perstep.judges.writes import changes_state, patterns
from perstep.learn import CRITIC
from perstep.parts import RESOURCES, ModelError, Setting, choose, describe
from perstep.policies.spending import metered
from perstep.recipes.method import Lenders, Method
from perstep.recipes.schema import JudgeStage, Recipe, TransformStage, builtin, find
from perstep.settings import RunSettings

METHODS = ("graph", "grpo", "gigpo")
READER = "hindsight"
"""The judge that `judge` and `audit` ask when they are given a model and no judge."""

TRACER = "root_cause"
"""The judge that `blame` asks in that case."""

_SPLIT = TransformStage(transform="perstep.judges.splitting:split")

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
    return judge([as_episode(*given) for given in enumerate(episodes)], names, settings).episodes


def judge(episodes: list[Episode], names: Sequence[str], given: Mapping[str, Any]) -> Judged:
    """Run the judges in order. Each sees the feedback of those before it."""
    methods, given = _judges(names), dict(given)
    if "split_at" in given:
        methods = {"split": Method(Recipe(name="split", stages=(_SPLIT,)), learns=False)} | methods
    with _borrowing(given) as lenders, progress("Judging", len(methods)) as advance:
        _check_use(lenders, methods.values())
        settings = _settings(methods.values(), given)
        assumed = _assumed(episodes, settings)
        for name, method in methods.items():
            episodes = _run(name, method, episodes, settings, lenders)
            advance()
    return Judged(episodes, assumed)


def blame(episodes: list[Episode], names: Sequence[str], given: Mapping[str, Any]) -> Blamed:
    """Blame by the rules, and before them by these judges or sources of feedback in the log."""
    if "split_at" in given:
        raise InputError("blame counts a log's own steps: split it first, with `perstep judge`")
    names = names or [TRACER] * has_model(given)
    stored = _stored(episodes, names, given)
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
    runs: dict[tuple[str, Kind], Method] = {
        (name, "judge"): method
        for name, method in _judges([name for name in judges if name not in stored]).items()
    }
    given, threshold, steps = dict(given), chosen["threshold"], len(runs) + len(methods)
    results = [labels.measure(name, "source", episodes, name, threshold) for name in stored]
    with _borrowing(given) as lenders, warning_once(), progress("Auditing", steps) as advance:
        runs |= {(m, "method"): Method(find(m), learns=False, lent=lenders) for m in methods}
        _check_use(lenders, runs.values())
        settings = _settings(runs.values(), given, _AUDIT_SETTINGS)
        assumed = _assumed(episodes, settings)
        for (name, kind), method in runs.items():
            source = source_of(name) if kind == "judge" else ADVANTAGE
            scored = _run(name, method, blind, settings, lenders)
            results.append(labels.measure(name, kind, scored, source, threshold))
            advance()
        return Audited(labels.counts, results + labels.baselines(), assumed)


def scores(episode: Episode, source: str) -> list[float]:
    """Return the score of each of a source's verdicts. One that is only text counts as 0."""
    entries = feedback_from(episode, source)
    return [entry.score or 0.0 for entry in entries if entry.score is not None or entry.text]


def feedback_from(episode: Episode, source: str) -> list[Feedback]:
    """Return what a source said of an episode and of its steps."""
    entries = chain(episode.feedback, *(step.feedback for step in episode.steps))
    return [entry for entry in entries if entry.source == source]


def has_model(given: Mapping[str, Any]) -> bool:
    return "model" in given or "judge_model" in given


def source_of(name: str) -> str:
    """Return the source under which a judge's feedback is kept. A recipe's is its last judge's."""
    last = [stage for stage in _recipe(name).stages if isinstance(stage, JudgeStage)][-1]
    return last.judge.rpartition(":")[2]


def check_keys(given: Mapping[str, Any], offered: Mapping[str, Setting]) -> None:
    """Reject an unknown setting. What was meant may be one of those that reading took."""
    if strange := given.keys() - offered.keys():
        raise unknown("setting", min(strange), {*offered, *ReadSettings.model_fields})


@contextmanager
def _borrowing(given: dict[str, Any]) -> Iterator[Lenders]:
    """Take the model, the environment and the budget out of `given`, and keep to the budget."""
    budget = RunSettings.checked({"max_cost": given.pop("max_cost", None)})
    dry_run = bool(given.pop("dry_run", False))
    if dry_run and "://" not in str(given.get("judge_model", given.get("model"))):
        raise InputError("--dry-run estimates what a server would be asked: give one as --model")
    with metered(budget.max_cost, dry_run=dry_run):
        yield take_lenders(given)


def _check_use(lenders: Lenders, methods: Iterable[Method]) -> None:
    if lenders and not any(method.resources for method in methods):
        log.warning("None of these judges uses --model or --env.")


def _recipe(name: str) -> Recipe:
    """Return the recipe that is one judge, or else a named recipe's judges and its settings."""
    if name in JUDGES or (":" in name and not name.endswith(".toml")):
        return Recipe(name=name, stages=(JudgeStage(judge=name),))
    if not name.endswith(".toml") and name not in _recipes():
        raise unknown("judge", name, [*JUDGES, *_recipes()], "Name your own as file.py:name.")
    recipe = find(name)
    judges = [stage for stage in recipe.stages if isinstance(stage, JudgeStage)]
    if not (stages := tuple(stage for stage in judges if _works_on_logs(stage))):
        raise InputError(f"{name} has no judge that works on a log")
    return recipe.model_copy(update={"stages": stages})


def _works_on_logs(stage: JudgeStage) -> bool:
    """The critic, and a reward model that is learning, exist only in a run."""
    return stage.judge != CRITIC and not getattr(stage, "model", None)


@cache
def _recipes() -> list[str]:
    return [r.name for r in builtin() if any(getattr(s, "judge", "") in JUDGES for s in r.stages)]


def _judges(names: Sequence[str]) -> dict[str, Method]:
    sources = Counter(map(source_of, set(names)))
    if clash := [source for source, count in sources.items() if count > 1]:
        raise InputError(
            f"two judges are named {clash[0]}, and would replace each other's feedback"
        )
    return {name: Method(_recipe(name), learns=False, lent=RESOURCES) for name in names}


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


def _stored(
    episodes: Sequence[Episode], names: Sequence[str], given: Mapping[str, Any]
) -> list[str]:
    """Return the names that stand for feedback already in the log, not for a judge to run.

    A judge that needs a model runs again only if one is given.
    """

    def runs(name: str) -> bool:
        return name in JUDGES and (has_model(given) or not _judges([name])[name].resources)

    sources = _sources(episodes) | {entry.source for e in episodes for entry in e.feedback}
    for name in names:
        is_known = name in (*JUDGES, *sources) or ":" in name or name.endswith(".toml")
        if not is_known and name not in _recipes():
            hint = "Name a judge, your own as file.py:name, or a source of feedback in the log."
            raise unknown("judge", name, {*JUDGES, *sources, *_recipes()}, hint)
    return [name for name in dict.fromkeys(names) if name in sources and not runs(name)]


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
