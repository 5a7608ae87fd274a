"""A type checker knows the settings of the Python functions."""

import re

import pytest
from mypy import api

from helpers import ROOT

pytestmark = pytest.mark.slow

PROGRAM = """\
from pathlib import Path

import perstep
from perstep.credit import Batch, normalise

summary = perstep.train(env="frozen-lake", updates=3, model=Path("m"), stop="x", gamma=0.9, mine=1)
episodes: list[perstep.Episode] = perstep.run(env="frozen-lake", history="full", temperature=0)
perstep.train(updates="many")
perstep.run(dtype="float8")
perstep.read("log.jsonl", skip_bad="yes")
normalise(Batch(episodes).score, "group")
"""


def test_mypy_rejects_just_the_wrong_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # for the project's own configuration, and its cache
    (program := tmp_path / "program.py").write_text(PROGRAM)
    report = api.run([str(program)])[0]
    assert re.findall(r"program.py:(\d+): error", report) == ["8", "9", "10", "11"], report
