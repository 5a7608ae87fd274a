"""Advice by the kind of error."""

import pytest

import perstep


def causes(*observations, **settings):
    episode = perstep.Episode(steps=[{"action": "go", "observation": o} for o in observations])
    [judged] = perstep.judge([episode], "remedies", **settings)
    return [[entry.meta["cause"] for entry in step.feedback] for step in judged.steps]


def test_each_error_gets_its_kind_and_other_steps_get_nothing():
    assert causes(
        "Error: unknown tool 'fly'",
        "Error: bad arguments for find: id: field required",
        "Error: not found: 'A7'",
        "Error: the disk is on fire",
        "The lost dog was not found.",
    ) == [["unknown tool"], ["bad arguments"], ["not found"], ["tool error"], []]


def test_a_users_kinds_come_first_and_need_no_error(tmp_path):
    (file := tmp_path / "kinds.toml").write_text(
        "[[remedies]]\nkind = 'empty'\npattern = '^\\[\\]$|not found'\nadvice = 'Ask for more.'"
    )
    found = causes("[]", "Error: not found", "[1]", "Error: timed out", remedy_file=file)
    assert found == [["empty"], ["empty"], [], ["timeout"]]


def test_a_bad_pattern_is_named(tmp_path):
    (file := tmp_path / "kinds.toml").write_text("[[remedies]]\nkind='a'\npattern='('\nadvice='b'")
    with pytest.raises(perstep.InputError, match=r"kinds.toml: remedies\[0\].pattern"):
        causes("fine", remedy_file=file)
