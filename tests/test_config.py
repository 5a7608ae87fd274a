from functools import partial

import pytest

from perstep import InputError
from perstep.config.flat import gather
from perstep.config.resolve import resolve
from perstep.core.settings import RunSettings, TrainSettings

from games import Echo


def config(kind=TrainSettings, defaults=None, **given):
    env = type("Env", (Echo,), {"defaults": defaults or {}})
    return resolve(kind, gather(None, {"env": env} | given))


def test_given_settings_beat_the_environments_defaults_which_beat_ours():
    settings = config(defaults={"history": 0, "max_steps": 3}, max_steps=5).settings
    assert (settings.history, settings.max_steps) == (0, 5)


def test_a_recipe_changes_the_runs_defaults_but_gives_way_to_the_environment_and_the_user():
    chosen = [{}, {"defaults": {"samples": 3}}, {"defaults": {"samples": 3}, "samples": 5}]
    assert [config(method="at2po", **given).settings.samples for given in chosen] == [10, 3, 5]


def test_a_method_is_saved_under_one_spelling():
    assert config(method="TL_GRPO").settings.method == "tl-grpo"


def test_an_environment_can_choose_the_method():
    defaults = {"method": "gigpo", "step_weight": 2}
    assert config(defaults=defaults).method_settings["step_weight"] == 2
    assert "step_weight" not in config(defaults=defaults, method="grpo").method_settings
    assert config(RunSettings, defaults).method is None


def test_a_misspelt_default_is_an_error():
    with pytest.raises(InputError, match="Did you mean 'max_steps'"):
        config(defaults={"max_step": 3})


def test_a_partial_is_saved_as_a_name_and_settings():
    assert config(env=partial(Echo, free=True)).env == {"name": "games:Echo", "free": True}
    assert config(env=partial(Echo, free=object())).make_env().choices is None


def test_different_runs_have_different_ids_and_a_longer_run_the_same():
    plain, longer, other = (
        config(**given).fingerprint() for given in ({}, {"updates": 999}, {"seed": 1})
    )
    assert plain == longer != other
