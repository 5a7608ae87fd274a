"""One checked `Config` from flat settings: the run's, the environment's and the method's."""

import hashlib
import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import tomli_w
from pydantic import ValidationError

from perstep.config.environment import (
    TASK_SETTINGS,
    defaults_of,
    environment_of,
    no_environment,
    starting,
)
from perstep.config.flat import as_plain, flatten, take_prefixed
from perstep.config.resume import is_free_on_resume, require_same
from perstep.config.terms import refuse_foreign
from perstep.config.trained import as_trained
from perstep.core.arguments import DEVICE, Setting, settings_of
from perstep.core.episode import canonical
from perstep.core.errors import InputError, explain, unknown
from perstep.core.loading import located, name_of, part_name
from perstep.core.settings import Compute, LogSettings, RunSettings, TrainSettings
from perstep.formats.credentials import MASK, masked_settings
from perstep.formats.reading import ReadSettings, take_reading
from perstep.pipeline.judging import full_name, steered_by, with_judges
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import LearnStage
from perstep.pipeline.recipe_files import builtin, find
from perstep.rollout.data import read_rows, row_of
from perstep.rollout.tasks import Row, marked, numbered

S = TypeVar("S", bound=RunSettings)


# The ids in stored logs were made before these settings, so their defaults are no part of a name.
_LATER_DEFAULTS: dict[str, Any] = {
    "top_p": 1.0,
    "chat_template_kwargs": {},
    "keep_credentials": False,
}


class SearchRunSettings(RunSettings):
    """The settings of `perstep run --search`."""

    search: str
    judge: str | None = None


@dataclass(frozen=True)
class Config(Generic[S]):
    """The checked settings of a run, of its environment and of its method."""

    settings: S
    make_env: "partial[Any]"
    unmasked_env: dict[str, Any] = field(repr=False)  # its name, and the settings it was given
    method: Pipeline | None
    method_settings: dict[str, Any]
    data: dict[str, Any]  # those of the environment's settings that say where its tasks are
    reading: dict[str, Any] = field(default_factory=dict)  # how to read a log to train on
    env: dict[str, Any] = field(default_factory=dict)  # as it is saved, with credentials masked
    awaited: Sequence[str] = ()  # the method's needs that only its first batches can show

    @property
    def has_rows(self) -> bool:
        return bool(self.data) or hasattr(self.make_env.func, "task_splits")

    def rows(self, at_most: int | None = None) -> tuple[list[Row], list[Row]]:
        """Return the rows of `env.data` and `env.eval_data`, once the environment accepts them.

        An environment with its own tasks may stop at `at_most`, if only the first are to be played.
        """
        rows, held_out = (
            read_rows(self.data[key], self.data.get("columns")) if key in self.data else []
            for key in ("data", "eval_data")
        )
        if not rows and hasattr(self.make_env.func, "task_splits"):
            with starting():
                splits = self.make_env().task_splits
                limit = (
                    {"at_most": at_most}
                    if "at_most" in inspect.signature(splits).parameters
                    else {}
                )
                rows, its_held_out = (list(map(row_of, own)) for own in splits(**limit))
            held_out = held_out or its_held_out
        if hasattr(self.make_env.func, "preflight"):
            with starting():
                self.make_env().preflight([row.data for row in rows + held_out])
        return rows, held_out

    def rows_to_play(self, at_most: int | None = None) -> list[Row]:
        """Return the rows of `env.data`, for a command that holds none out."""
        rows, held_out = self.rows(at_most)
        if held_out and not rows:
            raise InputError(
                "env.eval_data holds tasks out of training, and is not played here. Give the "
                "tasks to play as env.data."
            )
        return rows

    def task_data(self) -> dict[str, Any]:
        """Return each row by the name that its episodes have in a log."""
        rows, held_out = self.rows()
        return dict(numbered(rows) + marked(numbered(held_out)) + rows + marked(held_out))

    def flat(self) -> dict[str, Any]:
        """Return each setting as it is saved: plain data under the keys of `--set`, masked."""
        return masked_settings(self._unmasked())

    def _unmasked(self) -> dict[str, Any]:
        values = self.settings.model_dump() | self.method_settings | self.reading
        values["compute"] = self.settings.compute.model_dump(exclude_defaults=True)
        return flatten(as_plain(values | {"env": self.unmasked_env}))

    def fingerprint(self) -> str:
        """Return a short name for what is being played, which keeps the ids of two runs apart."""
        values = self.flat() | flatten({"env": self.env})
        fixed = {
            key: value
            for key, value in values.items()
            if not is_free_on_resume(key) and (key, value) not in _LATER_DEFAULTS.items()
        }
        return hashlib.sha256(canonical(fixed).encode()).hexdigest()[:6]

    def toml(self) -> str:
        values = self.flat()
        if "env" in values:
            values["env"] = {"name": values.pop("env")} | take_prefixed(values, "env.")
        if compute := take_prefixed(values, "compute."):
            values["compute"] = compute
        return tomli_w.dumps(values).rstrip()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the parts by name. An environment that has none goes whole."""
        given, make = self._unmasked(), self.make_env
        name = self.env.get("name", "")
        has_no_name = make.func.__module__ == "__main__" or "<" in name or name == name_of(partial)
        if has_no_name or _holds_function(make.keywords):
            given = {k: v for k, v in given.items() if k not in {f"env.{n}" for n in make.keywords}}
            given["env"] = make
        return _arrived, (type(self.settings), given, self.unmasked_env, self.awaited)


def _holds_function(value: Any) -> bool:
    """Say whether a setting holds a function itself, whose name may be of no use elsewhere."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return callable(value) or any(map(_holds_function, items))


def _arrived(
    kind: type[S], given: dict[str, Any], env: dict[str, Any], awaited: Sequence[str]
) -> Config[S]:
    return replace(
        resolve(kind, given), env=masked_settings(env), unmasked_env=env, awaited=awaited
    )


def resolve(kind: type[S], given: Mapping[str, Any]) -> Config[S]:
    """Check flat settings. Behind them stand the environment's `defaults`, then the recipe's."""
    _require_credentials(given)
    values = dict(given)
    on_log = issubclass(kind, LogSettings)
    reading = _reading(take_reading(values)) if on_log else {}
    if compute := take_prefixed(values, "compute."):
        values["compute"] = Compute.checked(compute, "compute.")
    make_env: partial[Any]
    if on_log and not any(key.partition(".")[0] == "env" for key in values):
        env, make_env = dict[str, Any](), partial(no_environment)
    else:
        env, make_env = environment_of(values.pop("env", None), take_prefixed(values, "env."))
    defaults = defaults_of(make_env)
    method, offered = None, dict[str, Setting]()
    if issubclass(kind, TrainSettings):
        method, names = pipeline_of(kind, values if on_log else defaults | values)
    elif issubclass(kind, SearchRunSettings):
        method, names = _search(values.get("search"), values.get("judge"))
    if method:
        offered, defaults = method.offered, method.run_defaults | defaults
        values = _without_tables(values, offered) | names
    if clash := offered.keys() & kind.model_fields.keys() - {DEVICE}:
        raise InputError(f"the method has a setting {min(clash)!r}, a name that perstep uses")
    known = {*kind.model_fields, *offered}
    if kind in (RunSettings, SearchRunSettings) and "data" in env:
        # Every row is played, whatever an update would take.
        defaults = {key: value for key, value in defaults.items() if key != "tasks"}
    trained = as_trained(values.get("model"), kind, values, env.get("name"), defaults)
    if values.keys() & {"entropy", "entropy.entropy"} and "explore" in offered:
        values.setdefault("explore", "all")  # a bonus that is asked for is for all tokens
    values = _applicable(defaults, known) | trained | values
    if misspelt := values.keys() - known:
        if issubclass(kind, TrainSettings):
            refuse_foreign([key for key in values if key in misspelt], given, on_log=on_log)
        of_env = [f"env.{key}" for key in TASK_SETTINGS | settings_of(make_env)]
        of_compute = [f"compute.{key}" for key in Compute.model_fields]
        hint = "`perstep docs terms` maps TRL's and verl's names to ours." if method else ""
        raise unknown("setting", min(misspelt), [*known, *of_env, *of_compute], hint)
    chosen = method.take(values) if method else {}
    data = {key: env[key] for key in TASK_SETTINGS if key in env and key not in make_env.keywords}
    try:
        settings = kind(**_with_full_paths(values))
        return Config(settings, make_env, env, method, chosen, data, reading, masked_settings(env))
    except ValidationError as error:
        raise InputError(f"setting {explain(error)}") from error


def _without_tables(values: dict[str, Any], offered: Collection[str]) -> dict[str, Any]:
    """Turn the table of a stage or of a model, such as `[reward]`, into dotted keys."""
    names = {key.partition(".")[0] for key in offered if "." in key}
    tables = {k: v for k, v in values.items() if k in names and isinstance(v, Mapping)}
    dotted = {
        f"{name}.{key}": value for name, table in tables.items() for key, value in table.items()
    }
    return dotted | {key: value for key, value in values.items() if key not in tables}


def _require_credentials(given: Mapping[str, Any]) -> None:
    if lacking := [key for key, value in given.items() if MASK in repr(value)]:
        flags = " ".join(f"--set {key}=..." for key in lacking)
        raise InputError(f"credentials are never saved, so give them again: {flags}")


def require_same_method(
    kind: type[TrainSettings], saved: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    """Refuse another method or judge first, since the saved settings would be unknown to it."""
    names = pipeline_of(kind, {**saved, **given})[1]
    require_same(saved, names, names.keys() & given.keys())


def pipeline_of(
    kind: type[TrainSettings], given: Mapping[str, Any]
) -> tuple[Pipeline, dict[str, Any]]:
    """Return the method with any added judges, and names for both that hold in any folder."""
    name = str(given.get("method", kind.model_fields["method"].default))
    recipe, judges = find(name), TrainSettings.checked({"judge": given.get("judge")}).judge
    if recipe.search and not any(isinstance(stage, LearnStage) for stage in recipe.stages):
        raise InputError(f"{recipe.name} trains nothing: use it with `perstep run --search`")
    method = located(name) if name.endswith(".toml") else name_of(recipe.name)
    names = {"method": method, "judge": list(map(full_name, judges)) if judges else None}
    return Pipeline(with_judges(recipe, judges) if judges else recipe, learns=True), names


def _search(search: Any, judge: Any) -> tuple[Pipeline, dict[str, Any]]:
    """Return the search with its judges, and names for both that hold in any folder."""
    name, by = (part and part_name(part) for part in (search, judge))
    recipe = steered_by(name, by)
    names = {"search": located(name) if name.endswith(".toml") else name_of(recipe.name)}
    return Pipeline(recipe, learns=True), names | ({"judge": full_name(by)} if by else {})


def _applicable(defaults: dict[str, Any], known: set[str]) -> dict[str, Any]:
    """Leave out the defaults that are for another command or method. A misspelt one stays."""
    others = (defaults.keys() - known).intersection(TrainSettings.model_fields)
    if rest := defaults.keys() - known - others:
        others |= {
            key for r in builtin() for key in Pipeline(r, learns=True).offered if key in rest
        }
    return {key: value for key, value in defaults.items() if key not in others}


def _reading(given: dict[str, Any]) -> dict[str, Any]:
    settings = ReadSettings.checked(given)
    if "format" in given:
        given = given | {"format": settings.format}  # a user's reader, by its full path
    is_file = isinstance(given.get("fields"), str | Path)
    return given | {"fields": located(given["fields"])} if is_file else given


def _with_full_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Make paths absolute, so that the saved config works from any folder."""
    full = {}
    if isinstance(model := values.get("model"), str | Path):
        full["model"] = located(model)
    for key in ("data", "eval_data"):
        if isinstance(value := values.get(key), str | Path):
            full[key] = str(value if value == "-" else Path(value).absolute())
    return values | full
