"""No recipe has moved from what `tests/recorded.py` recorded of it."""

import json

import pytest

from perstep.pipeline.recipe_files import builtin, find

import recorded

RECORD = json.loads(recorded.RECORD.read_text())
RUNS = [name for name, entry in RECORD.items() if "did" in entry]


def test_every_recipe_is_recorded():
    assert RECORD.keys() == {recipe.name for recipe in builtin()}


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_it_does_what_was_recorded(name, model_folder, tmp_path):
    recipe, entry = find(name), RECORD[name]
    given = recorded.inputs(recipe, tmp_path)[entry["on"]]
    did = recorded.behaviour(recipe, given, model_folder, tmp_path)
    expected = [
        pytest.approx(leaf, rel=2e-3, abs=2e-4) if isinstance(leaf, float) else leaf
        for leaf in recorded.flat(entry["did"])
    ]
    assert recorded.flat(did) == expected
