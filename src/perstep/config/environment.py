"""From the name and the settings of an environment to what makes it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, TypeAlias

from perstep.config.flat import as_plain, nested
from perstep.core.arguments import Setting, choose, settings_of
from perstep.core.errors import InputError, needs_extras
from perstep.core.loading import describe, load, name_of
from perstep.core.protocols import Env, Part
from perstep.core.registry import ENVIRONMENTS
from perstep.core.settings import TrainSettings
from perstep.rollout.data import TaskSource
from perstep.rollout.environment import EnvError

EnvGiven: TypeAlias = str | Callable[..., Env] | Mapping[str, Any] | None
TASK_SETTINGS = {
    "data": Setting(TaskSource, None),
    "eval_data": Setting(TaskSource, None),
    "columns": Setting(dict[str, str], None),
}


def no_environment() -> NoReturn:
    """Refuse a command that needs an environment and was given none."""
    raise InputError("name an environment: --env frozen-lake, or --env file.py:Name")


def environment_of(
    env: str | Part | None, given: dict[str, Any]
) -> tuple[dict[str, Any], "partial[Env]"]:
    """Return an environment's name and checked settings as they are saved, and what makes it."""
    if env is None:
        no_environment()
    if not isinstance(env, str) and not callable(env):
        raise InputError(f"env must be a name or a class, not an instance such as {env!r:.60}")
    make = load(env, "environment", ENVIRONMENTS) if isinstance(env, str) else env
    for needed in ("reset", "step"):
        if inspect.isclass(make) and not hasattr(make, needed):
            raise InputError(
                f"the environment {make.__name__} has no {needed} method. A class that was "
                "written for TRL goes in env.environment_factory, with --env prompts."
            )
    if not isinstance(getattr(make, "defaults", {}), dict):
        raise InputError("the environment's `defaults` must be a dict of perstep's settings")
    own = settings_of(make)
    given = nested(given, TASK_SETTINGS | own)
    if misplaced := (given.keys() & TrainSettings.model_fields) - {*own, *TASK_SETTINGS}:
        raise InputError(
            f"unknown setting 'env.{min(misplaced)}'. {min(misplaced)} is a setting of the run, "
            "which in a file goes above [env]."
        )
    values = choose(TASK_SETTINGS | own, given, "env.")
    chosen = {name: values[name] for name in given}
    passed = {name: value for name, value in chosen.items() if name in own}
    return {"name": name_of(env)} | as_plain(chosen), partial(make, **passed)


def defaults_of(make_env: "partial[Any]") -> dict[str, Any]:
    """Return the run's defaults in an environment. Some may depend on its own settings."""
    make = make_env.func
    further = make.defaults_with(**make_env.keywords) if hasattr(make, "defaults_with") else {}
    return {**getattr(make, "defaults", {}), **further}


@contextmanager
def starting() -> Iterator[None]:
    """Tell in one line why an environment cannot list or check its tasks."""
    try:
        with needs_extras():
            yield
    except InputError:
        raise
    except EnvError as error:
        raise InputError(f"the environment cannot start: {error}") from error
    except Exception as error:
        raise InputError(f"the environment cannot start: {describe(error)}") from error
