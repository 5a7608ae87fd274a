"""Dotted keys that reach into a table among an environment's settings."""

import pytest

from perstep.config.environment import environment_of
from perstep.core.errors import InputError


def test_a_dotted_key_changes_one_value_of_a_table():
    args = {"taskset": {"split": "test", "size": 3}}
    given = {"id": "x", "args.taskset.split": "train", "args": args, "args.agent.max_turns": 2}
    saved, make = environment_of("verifiers", given)
    expected = {"taskset": {"split": "train", "size": 3}, "agent": {"max_turns": 2}}
    assert saved["args"] == make.keywords["args"] == expected
    assert args["taskset"]["split"] == "test"


@pytest.mark.parametrize(
    ("key", "cause"), [("id.a", "not a table"), ("limit.a", "env.limit"), ("arg.a", "unknown")]
)
def test_a_dotted_key_outside_any_table_is_refused(key, cause):
    with pytest.raises(InputError, match=cause):
        environment_of("verifiers", {"id": "x", key: 1})
