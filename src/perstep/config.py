"""A run's whole configuration: gathered from a file and from arguments, checked, and saved."""

import hashlib
import inspect
import os
from collections.abc import Callable, Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import filterfalse
from pathlib import Path
from typing import Any, Generic, NoReturn, TypeAlias, TypeVar

import tomli_w
from pydantic import ValidationError
from pydantic_core import to_jsonable_python

from perstep.core.arguments import DEVICE, Setting, choose, settings_of
from perstep.core.console import stderr
from perstep.core.episode import canonical
from perstep.core.errors import InputError, explain, needs_extras, unknown
from perstep.core.files import read_toml
from perstep.core.loading import Location, describe, load, located, name_of, part_name
from perstep.core.protocols import Env, Part
from perstep.core.registry import ENVIRONMENTS
from perstep.core.settings import (
    GUIDANCE,
    Compute,
    LogSettings,
    PolicySettings,
    RunSettings,
    Settings,
    TrainSettings,
)
from perstep.formats.credentials import MASK, masked_settings
from perstep.formats.reading import ReadSettings, take_reading
from perstep.pipeline.judging import full_name, steered_by, with_judges
from perstep.pipeline.pipeline import Pipeline
from perstep.pipeline.recipe import LearnStage, builtin, find
from perstep.rollout.data import read_rows
from perstep.rollout.tasks import Row, marked, numbered
from perstep.trainer.run_folder import RunFolder

S = TypeVar("S", bound=RunSettings)
EnvGiven: TypeAlias = str | Callable[..., Env] | Mapping[str, Any] | None

_DATA = {
    "data": Setting(Location, None),
    "eval_data": Setting(Location, None),
    "columns": Setting(dict[str, str], None),
}

# What a run folder brings with it as a model. Its templates are saved with its tokenizer.
_OF_THE_MODEL = ("thinking", "chat_template_kwargs", "renderer", "image_tiles", "instructions")
_OF_PLAY = (*PolicySettings.model_fields, "history", "max_steps", "guidance")

# The ids in stored logs were made before these settings, so their defaults are no part of a name.
_LATER_DEFAULTS: dict[str, Any] = {
    "top_p": 1.0,
    "chat_template_kwargs": {},
    "keep_credentials": False,
}

FREE_ON_RESUME = frozenset(
    {
        "cache_gb",
        "checkpoint_every",
        "compute",
        "concurrency",
        "device",
        "eval_every",
        "gradient_checkpointing",
        "keep_checkpoints",
        "keep_copies",
        "max_cost",
        "merge",
        "pack_tokens",
        "report_to",
        "step_timeout",
        "updates",
    }
)


class SearchRunSettings(RunSettings):
    """The settings of `perstep run --search`."""

    search: str
    judge: str | None = None


@dataclass(frozen=True)
class Config(Generic[S]):
    """The checked settings of a run, of its environment and of its method."""

    settings: S
    make_env: "partial[Any]"
    env: dict[str, Any]  # its name, and the settings that it was given, with credentials masked
    method: Pipeline | None
    method_settings: dict[str, Any]
    data: dict[str, Any]  # those of the environment's settings that say where its tasks are
    reading: dict[str, Any] = field(default_factory=dict)  # how to read a log to train on
    unmasked_env: dict[str, Any] = field(default_factory=dict, repr=False)

    def rows(self) -> tuple[list[Row], list[Row]]:
        """Return the rows of `env.data` and `env.eval_data`, once the environment accepts them."""
        rows, held_out = (
            read_rows(self.data[key], self.data.get("columns")) if key in self.data else []
            for key in ("data", "eval_data")
        )
        if hasattr(self.make_env.func, "preflight"):
            _preflight(self.make_env, [row.data for row in rows + held_out])
        return rows, held_out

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
        return flatten(_plain(values | {"env": self.unmasked_env}))

    def fingerprint(self) -> str:
        """Return a short name for what is being played, which keeps the ids of two runs apart."""
        values = self.flat() | flatten({"env": self.env})
        fixed = {
            key: value
            for key, value in values.items()
            if not _is_free(key) and (key, value) not in _LATER_DEFAULTS.items()
        }
        return hashlib.sha256(canonical(fixed).encode()).hexdigest()[:6]

    def toml(self) -> str:
        values = self.flat()
        if "env" in values:
            values["env"] = {"name": values.pop("env")} | _take(values, "env.")
        if compute := _take(values, "compute."):
            values["compute"] = compute
        return tomli_w.dumps(values).rstrip()

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the parts by name. An environment that has none goes whole."""
        given, make = self._unmasked(), self.make_env
        name = self.env.get("name", "")
        if make.func.__module__ == "__main__" or "<" in name or name == name_of(partial):
            given = {k: v for k, v in given.items() if k not in {f"env.{n}" for n in make.keywords}}
            given["env"] = make
        return _arrived, (type(self.settings), given, self.unmasked_env)


def _arrived(kind: type[S], given: dict[str, Any], env: dict[str, Any]) -> Config[S]:
    return replace(resolve(kind, given), env=masked_settings(env), unmasked_env=env)


def gather(file: str | Path | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config file's settings, overridden by the given ones."""
    return (flatten(read_toml(Path(file))) if file else {}) | flatten(given)


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Turn the tables `env` and `compute` into `env`, `env.key` and so on, and drop any None."""
    flat = dict(values)
    flat |= {key: _spelt(flat[key]) for key in ("method", "judge") if key in flat}
    if agent := flat.pop("agent", None):
        if flat.get("env"):
            raise InputError("give an agent or an environment, not both: an agent owns its loop")
        flat["env"] = {"name": "agent", "run": agent}
    if isinstance(env := flat.get("env"), partial) and not env.args:
        with suppress(ValueError):  # one that holds live objects stays as it is
            flat["env"] = {"name": env.func} | to_jsonable_python(env.keywords)
    for table in (name for name in ("env", "compute") if isinstance(flat.get(name), Mapping)):
        flat |= {f"{table}.{key}": value for key, value in flat.pop(table).items()}
    if "env.name" in flat:
        flat["env"] = flat.pop("env.name")
    return {key: value for key, value in flat.items() if value is not None}


def _spelt(parts: Any) -> Any:
    if isinstance(parts, list | tuple):
        return list(map(_spelt, parts))
    return part_name(parts) if callable(parts) else parts


def resolve(kind: type[S], given: Mapping[str, Any]) -> Config[S]:
    """Check flat settings. Behind them stand the environment's `defaults`, then the recipe's."""
    _require_credentials(given)
    values = dict(given)
    on_log = issubclass(kind, LogSettings)
    reading = _reading(take_reading(values)) if on_log else {}
    if compute := _take(values, "compute."):
        values["compute"] = Compute.checked(compute, "compute.")
    make_env: partial[Any]
    if on_log and not any(key.partition(".")[0] == "env" for key in values):
        env, make_env = dict[str, Any](), partial(_no_environment)
    else:
        env, make_env = _environment(values.pop("env", None), _take(values, "env."))
    defaults = getattr(make_env.func, "defaults", {})
    method, offered = None, dict[str, Setting]()
    if issubclass(kind, TrainSettings):
        method, names = _method(kind, values if on_log else defaults | values)
        for table in (key for key in method.recipe.models if isinstance(values.get(key), Mapping)):
            values = {f"{table}.{k}": v for k, v in values.pop(table).items()} | values
        offered, defaults, values = method.offered, method.run_defaults | defaults, values | names
    elif issubclass(kind, SearchRunSettings):
        method, names = _search(values.get("search"), values.get("judge"))
        offered, defaults, values = method.offered, method.run_defaults | defaults, values | names
    if clash := offered.keys() & kind.model_fields.keys() - {DEVICE}:
        raise InputError(f"the method has a setting {min(clash)!r}, a name that perstep uses")
    known = {*kind.model_fields, *offered}
    if (
        kind in (RunSettings, SearchRunSettings) and "data" in env
    ):  # every row is played, whatever an update would take
        defaults = {key: value for key, value in defaults.items() if key != "tasks"}
    trained = as_trained(values.get("model"), kind, values, env.get("name"), defaults)
    if "entropy" in values and "explore" in offered:  # a bonus that is asked for is for all tokens
        values.setdefault("explore", "all")
    values = _applicable(defaults, known) | trained | values
    if misspelt := values.keys() - known:
        of_env = [f"env.{key}" for key in _DATA | settings_of(make_env)]
        of_compute = [f"compute.{key}" for key in Compute.model_fields]
        raise unknown("setting", min(misspelt), [*known, *of_env, *of_compute])
    chosen = choose(offered, {key: values[key] for key in offered if key in values})
    values = {key: value for key, value in values.items() if key in kind.model_fields}
    data = {key: env[key] for key in _DATA if key in env and key not in make_env.keywords}
    try:
        settings = kind(**_with_full_paths(values))
        return Config(settings, make_env, masked_settings(env), method, chosen, data, reading, env)
    except ValidationError as error:
        raise InputError(f"setting {explain(error)}") from error


def _require_credentials(given: Mapping[str, Any]) -> None:
    if lacking := [key for key, value in given.items() if MASK in repr(value)]:
        flags = " ".join(f"--set {key}=..." for key in lacking)
        raise InputError(f"credentials are never saved, so give them again: {flags}")


def trained_with(model: object) -> dict[str, Any]:
    """Return the settings of the run that made a model, given its folder or one within."""
    if not isinstance(model, str | Path) or not os.path.isdir(model):  # noqa: PTH112 (never raises)
        return {}
    path = Path(model).resolve()
    for run in map(RunFolder, (path, path.parent, path.parent.parent)):
        if path in (run.path, run.adapter, run.model, run.best) and run.metrics.is_file():
            learned = {"guidance": run.path / GUIDANCE} if (run.path / GUIDANCE).is_file() else {}
            return gather(run.config if run.config.is_file() else None, learned)
    return {}


def as_trained(
    model: object,
    kind: type[Settings],
    given: Container[str],
    env: str | None = None,
    env_defaults: Container[str] = (),
) -> dict[str, Any]:
    """Return the settings under which a trained model plays as it did in training, and say so.

    Another environment than the one that it was trained in keeps its own defaults.
    """
    saved = trained_with(model)
    names = {*_OF_THE_MODEL, *(_OF_PLAY if "env" in saved else ())}
    if saved.get("env") != env:
        names = {name for name in names if name not in env_defaults}
    taken = {
        name: saved[name]
        for name, field in kind.model_fields.items()
        if name in names and name in saved and name not in given
        if saved[name] != to_jsonable_python(field.default) or name in env_defaults
    }
    if taken:
        told = ", ".join(f"{name} = {value!r:.200}" for name, value in taken.items())
        stderr.print(f"Playing as the model was trained: {told}")
    return taken


def require_same(saved: Mapping[str, Any], now: Mapping[str, Any], given: Iterable[str]) -> None:
    """Refuse to resume a run with given settings that would make it another run."""
    saved = masked_settings(saved)
    for key in sorted(filterfalse(_is_free, given)):
        if saved.get(key) != now.get(key):
            raise InputError(
                f"cannot resume with {key} = {now.get(key)!r}: the run has {saved.get(key)!r}"
            )


def require_same_method(
    kind: type[TrainSettings], saved: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    """Refuse another method or judge first, since the saved settings would be unknown to it."""
    names = _method(kind, {**saved, **given})[1]
    require_same(saved, names, names.keys() & given.keys())


def _is_free(key: str) -> bool:
    return key.partition(".")[0] in FREE_ON_RESUME


def _method(kind: type[TrainSettings], given: Mapping[str, Any]) -> tuple[Pipeline, dict[str, Any]]:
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
    ReadSettings.checked(given)
    is_file = isinstance(given.get("fields"), str | Path)
    return given | {"fields": located(given["fields"])} if is_file else given


def _no_environment() -> NoReturn:
    raise InputError("name an environment: --env frozen-lake, or --env file.py:Name")


def _environment(
    env: str | Part | None, given: dict[str, Any]
) -> tuple[dict[str, Any], "partial[Env]"]:
    if env is None:
        _no_environment()
    if not isinstance(env, str) and not callable(env):
        raise InputError(f"env must be a name or a class, not an instance such as {env!r:.60}")
    make = load(env, "environment", ENVIRONMENTS) if isinstance(env, str) else env
    for needed in ("reset", "step"):
        if inspect.isclass(make) and not hasattr(make, needed):
            raise InputError(f"the environment {make.__name__} has no {needed} method")
    if not isinstance(getattr(make, "defaults", {}), dict):
        raise InputError("the environment's `defaults` must be a dict of perstep's settings")
    own = settings_of(make)
    if misplaced := (given.keys() & TrainSettings.model_fields) - {*own, *_DATA}:
        raise InputError(
            f"unknown setting 'env.{min(misplaced)}'. {min(misplaced)} is a setting of the run, "
            "which in a file goes above [env]."
        )
    values = choose(_DATA | own, given, "env.")
    chosen = {name: values[name] for name in given}
    passed = {name: value for name, value in chosen.items() if name in own}
    return {"name": name_of(env)} | _plain(chosen), partial(make, **passed)


def _preflight(make_env: Callable[[], Any], tasks: list[Any]) -> None:
    try:
        with needs_extras():
            make_env().preflight(tasks)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"the environment cannot start: {describe(error)}") from error


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    """Return settings as they are saved. A function is saved by its name."""

    def named(value: Any) -> str:
        if not callable(value):
            raise ValueError(f"{value!r:.60} is not")
        return name_of(value)

    try:
        return dict(to_jsonable_python(values, fallback=named))
    except ValueError as error:
        raise InputError(f"settings must be plain data, so they can be saved: {error}") from error


def _take(values: dict[str, Any], prefix: str) -> dict[str, Any]:
    keys = [key for key in values if key.startswith(prefix)]
    return {key.removeprefix(prefix): values.pop(key) for key in keys}


def _with_full_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Make paths absolute, so that the saved config works from any folder."""
    full = {}
    if isinstance(model := values.get("model"), str | Path):
        full["model"] = located(model)
    for key in ("data", "eval_data"):
        if isinstance(value := values.get(key), str | Path):
            full[key] = str(value if value == "-" else Path(value).absolute())
    return values | full
