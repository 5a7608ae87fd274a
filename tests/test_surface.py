"""What was offered stays offered, and nothing is offered by accident."""

import json
import re

import pytest
import surface

from helpers import ROOT


def entries(things):
    named = {(name,) for name in things}
    return named | {(n, key, json.dumps(v)) for n, own in things.items() for key, v in own.items()}


@pytest.fixture(scope="module")
def now():
    return entries(dict(surface.offered()))


@pytest.fixture(scope="module")
def pinned():
    return entries(json.loads(surface.PINNED.read_text()))


@pytest.mark.slow  # it imports every adapter's package
def test_nothing_is_taken_away_or_changed(now, pinned):
    assert sorted(pinned - now) == []


@pytest.mark.slow  # it imports every adapter's package
def test_what_is_new_is_pinned(now, pinned):
    assert sorted(now - pinned) == [], "if it is worth keeping for good, run tests/surface.py"


def test_the_docs_name_no_private_module():
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    text = "".join(page.read_text() for page in pages)
    named = set(re.findall(r"from (perstep[\w.]*) import", text))
    named |= set(re.findall(r"\b(perstep\.[\w.]+)[.:]\w", text))
    integrations = {"perstep.integrations" + end for end in ("", ".trl", ".verl")}
    assert named == {
        "perstep",
        "perstep.core",
        "perstep.credit",
        "perstep.rendering",
        *integrations,
    }
